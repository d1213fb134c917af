"""Lists the obstacles that can keep any pattern from fusing.

Each obstacle is a `Change`: an explanation for the user, and an edit that removes the obstacle. Some edits alter the
model's results, and serve only to test whether the obstacle is the cause.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, numpy_helper

from ortcheck.graph import walk, weights
from ortcheck.patterns import editing
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, EditOrder, PatternSite

OVERRIDABLE = "overridable"
"""The key of the change that removes initializers from the graph's inputs."""
_OLDEST_OPSET = 11  # the lowest opset that is tried as a way to make a site fuse
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def in_the_graph(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield a change for each obstacle to fusing the site that can be seen in the graph.

    These are initializers that are also graph inputs, intermediate tensors that are used outside the site, and a result
    that is a graph output.
    """
    if overridable := _overridable(graph, site):
        name, reader = next(iter(overridable.items()))
        reason = (
            f"The initializer {name}, which {walk.label(reader)} reads, is also an input of the graph, "
            "so ONNX Runtime does not treat it as a constant."
        )
        edit = partial(editing.drop_inputs, names=list(overridable))
        yield Change(OVERRIDABLE, reason, edit, f"removed {', '.join(overridable)} from the graph's inputs")

    inner = set(walk.outputs_of(site.nodes))
    for node in site.nodes[:-1]:
        name = node.output[0]
        others = [reader for reader in graph.readers(name) if inner.isdisjoint(reader.output)]
        if others or name in graph.outputs:
            use = f"read by {walk.label(others[0])}" if others else "an output of the graph"
            reason = f"The result of {walk.label(node)} is also {use}, so a fusion cannot remove that node."
            edit = partial(editing.detach, site=site, name=name, dtype=graph.dtype(name) or np.dtype(np.float32))
            yield Change(f"reader of {node.op_type}", reason, edit)

    if site.result in graph.outputs:
        last = site.labels[-1]
        reason = f"The result of {last} is an output of the graph, and this fusion skips such nodes."
        edit = partial(editing.fence_result, site=site)
        yield Change("output", reason, edit, f"inserted a no-op between {last} and the graph's output", EditOrder.FENCE)


def _overridable(graph: Graph, site: PatternSite) -> dict[str, NodeProto]:
    """Find the initializers that are also graph inputs and feed the site. Map each to the site's node that uses it."""
    found: dict[str, NodeProto] = {}
    if not graph.overridable:
        return found
    for node in site.nodes:
        pending = [name for name in node.input if name in graph.constants]
        while pending:
            name = pending.pop(0)
            if name in graph.overridable:
                found.setdefault(name, node)
            elif producer := graph.producer(name):
                pending += filter(None, producer.input)
    return found


def optimizers_first(graph: Graph, site: PatternSite, names: Sequence[str]) -> Change:
    """Return the change for a site whose nodes the named optimizers rewrite before they can be fused.

    The edit inserts no-op nodes at the site's inputs, which may make those optimizers skip the site.
    """
    first = site.labels[0]
    produced = set(walk.outputs_of(site.nodes))
    inputs: dict[str, None] = {}  # an ordered set
    for node in site.nodes:
        inputs |= dict.fromkeys(name for name in graph.variables(node) if name not in produced)

    def edit(proto: ModelProto) -> None:
        for name in inputs:
            editing.fence_input(proto, site, name)

    optimizer, disabled = names[0], "that optimizer" if len(names) == 1 else f"both {' and '.join(names)}"
    reason = f"{optimizer} rewrites the nodes around {first} first. With {disabled} disabled, they are fused."
    done = f"inserted a no-op before {first} so that {optimizer} skips it"
    return Change(f"optimizer {' '.join(names)}", reason, edit, done, EditOrder.FENCE)


def element_type(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield a change that converts the model to float32 if the site computes in float16 or float64.

    Most fused operators have a kernel for float32 only.
    """
    dtype = graph.dtype(site.result)
    if dtype in (np.float16, np.float64):
        reason = f"{site.labels[0]} computes in {dtype}, and this release fuses the pattern only in float32."
        yield Change(f"type {dtype}", reason, partial(_to_float32, graph=graph), turn=EditOrder.TYPE)


def _to_float32(proto: ModelProto, graph: Graph) -> None:
    """Convert all float16 and float64 tensors, declared types and Cast targets in `proto` to float32, in place."""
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
    """Yield changes that lower the model's opset to just before the latest versions of the site's operators.

    A fusion matches only the operator versions that it lists, so it may not know a new one. The two latest version
    changes are tried. `version` is the ONNX Runtime release, for the message.
    """
    opset = walk.opset(graph.model.proto)
    since: dict[int, NodeProto] = {}  # for each opset that changed one of the site's operators, the first such node
    for node in reversed(site.nodes):
        if schema := _schema(node, opset):
            since[schema.since_version] = node
    own = set(walk.outputs_of(site.nodes))
    # The site's own nodes can be rewritten for the older opset, and so can other sites that use the same operators.
    # All remaining nodes must keep their meaning, or the change cannot be offered as a fix.
    rewritable = {"Gelu", "ReduceMean"} & {node.op_type for node in site.nodes}
    rest = [node for node in graph.nodes if node.op_type not in rewritable and own.isdisjoint(node.output)]
    for newer in sorted(since, reverse=True)[:2]:
        older = newer - 1
        if older >= _OLDEST_OPSET:
            label = walk.label(since[newer])
            reason = f"onnxruntime {version} does not fuse {label} at opset {opset}, but does at opset {older}."
            done = f"lowered the opset from {opset} to {older}" if _mean_the_same(rest, opset, older) else None
            yield Change(f"opset {older}", reason, partial(_set_opset, opset=older), done, EditOrder.OPSET)


def _schema(node: NodeProto, opset: int) -> defs.OpSchema | None:
    """Return the schema of a standard operator at an opset, or None if the node is not a standard operator there."""
    if node.domain in walk.STANDARD_DOMAINS and defs.has(node.op_type, opset):
        return defs.get_schema(node.op_type, opset)
    return None


def _mean_the_same(nodes: Iterable[NodeProto], opset: int, older: int) -> bool:
    """Return True if opset `older` has each node's operator, with the inputs and attributes used and equal defaults."""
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
