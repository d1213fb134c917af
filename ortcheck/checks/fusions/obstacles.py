"""What can keep any pattern from fusing, each as a change that takes it away."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, numpy_helper

from ortcheck.graph import walk, weights
from ortcheck.patterns import editing
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite, Turn

OVERRIDABLE = "overridable"
"""The key of the one change that alters a model's inputs."""
_OLDEST_OPSET = 11
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def in_the_graph(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Weights that are inputs too, inner tensors that are read elsewhere, and a result that is an output."""
    if overridable := _overridable(graph, site):
        name, reader = next(iter(overridable.items()))
        reason = f"{name}, which {walk.label(reader)} reads, is also an input of the graph, so it is no constant."
        edit = partial(editing.drop_inputs, names=list(overridable))
        yield Change(OVERRIDABLE, reason, edit, f"took {', '.join(overridable)} out of the graph's inputs")

    inner = set(walk.outputs_of(site.nodes))
    for node in site.nodes[:-1]:
        name = node.output[0]
        others = [reader for reader in graph.readers(name) if inner.isdisjoint(reader.output)]
        if others or name in graph.outputs:
            use = f"read by {walk.label(others[0])}" if others else "an output of the graph"
            reason = f"The result of {walk.label(node)} is also {use}, so a fusion may not remove it."
            edit = partial(editing.detach, site=site, name=name, dtype=graph.dtype(name) or np.dtype(np.float32))
            yield Change(f"reader of {node.op_type}", reason, edit)

    if site.result in graph.outputs:
        last = site.labels[-1]
        reason = f"The result of {last} is an output of the graph, and this fusion leaves such a node alone."
        edit = partial(editing.fence_result, site=site)
        yield Change("output", reason, edit, f"put a no-op fence after {last}", Turn.FENCE)


def _overridable(graph: Graph, site: PatternSite) -> dict[str, NodeProto]:
    """The overridable initializers that the site's constants are made from, each with the node that needs it."""
    found: dict[str, NodeProto] = {}
    if not graph.overridable:
        return found
    for node in site.nodes:
        pending = [name for name in node.input if name in graph.constants]
        while pending:
            name = pending.pop(0)
            if name in graph.overridable:
                found.setdefault(name, node)
            elif maker := graph.producer(name):
                pending += filter(None, maker.input)
    return found


def optimizer_first(graph: Graph, site: PatternSite, optimizer: str) -> Change:
    """Another optimizer takes a part of the site. Fences on the site's inputs may keep it off."""
    first = site.labels[0]
    made = set(walk.outputs_of(site.nodes))
    inputs = dict.fromkeys(name for node in site.nodes for name in graph.variables(node) if name not in made)

    def edit(proto: ModelProto) -> None:
        for name in inputs:
            editing.fence_input(proto, site, name)

    reason = f"{optimizer} gets to the site at {first} first; without that optimizer it fuses."
    done = f"put a no-op fence before {first} against {optimizer}"
    return Change(f"optimizer {optimizer}", reason, edit, done, Turn.FENCE)


def element_type(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Most fused operators have a kernel for float32 only."""
    dtype = graph.dtype(site.result)
    if dtype in (np.float16, np.float64):
        reason = f"{site.labels[0]} computes in {dtype}, and this release fuses it only in float32."
        yield Change(f"type {dtype}", reason, partial(_to_float32, graph=graph), turn=Turn.TYPE)


def _to_float32(proto: ModelProto, graph: Graph) -> None:
    for tensor in walk.dense_tensors(proto):
        if tensor.data_type in _OTHER_FLOATS:
            values = weights.array(tensor, graph.model.folder).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for body in walk.graphs(proto):
        for value in (*body.input, *body.value_info, *body.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in walk.all_attributes(proto):
        if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT


def older_opsets(graph: Graph, site: PatternSite, version: str) -> Iterator[Change]:
    """A fusion lists the versions of each operator that it knows. So try the opsets before the two latest changes."""
    opset = walk.opset(graph.model.proto)
    since = {schema.since_version: node for node in site.nodes[::-1] if (schema := _schema(node, opset))}
    own = set(walk.outputs_of(site.nodes))
    # The site's own nodes may be written anew for the older opset. So may the other sites that are spelt with them.
    rewritable = {"Gelu", "ReduceMean"} & {node.op_type for node in site.nodes}
    rest = [node for node in graph.nodes if node.op_type not in rewritable and own.isdisjoint(node.output)]
    for newer in sorted(since, reverse=True)[:2]:
        older = newer - 1
        if older >= _OLDEST_OPSET:
            label = walk.label(since[newer])
            reason = f"onnxruntime {version} does not match {label} at opset {opset}; at opset {older} it does."
            done = f"lowered the opset from {opset} to {older}" if _mean_the_same(rest, opset, older) else None
            yield Change(f"opset {older}", reason, partial(_set_opset, opset=older), done, Turn.OPSET)


def _schema(node: NodeProto, opset: int) -> defs.OpSchema | None:
    if node.domain in walk.STANDARD_DOMAINS and defs.has(node.op_type, opset):
        return defs.get_schema(node.op_type, opset)
    return None


def _mean_the_same(nodes: Iterable[NodeProto], opset: int, older: int) -> bool:
    """Whether the older opset has each operator with the inputs and attributes in use, and the same defaults."""
    for node in nodes:
        new, old = _schema(node, opset), _schema(node, older)
        if new is None:
            continue
        if old is None or len(node.input) > old.max_input:
            return False
        if any(attribute.name not in old.attributes for attribute in node.attribute):
            return False
        shared = set(new.attributes) & set(old.attributes)
        if any(new.attributes[name].default_value != old.attributes[name].default_value for name in shared):
            return False
    return True


def _set_opset(proto: ModelProto, opset: int) -> None:
    for entry in proto.opset_import:
        if entry.domain in walk.STANDARD_DOMAINS:
            entry.version = min(entry.version, opset)
