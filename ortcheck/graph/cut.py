"""Extract a subset of a model's nodes as a standalone model.

Nodes are given by their position in `Model.index.nodes`.
"""

from collections.abc import Collection, Iterable

from onnx import ModelProto, ValueInfoProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model


def boundary(model: Model, nodes: Collection[int]) -> tuple[list[str], list[str]]:
    """Return the input names and the output names that `nodes` would have as a standalone model.

    The inputs are the non-constant tensors that the nodes read from outside. The outputs are their results that are
    graph outputs, or that only nodes outside the set read.
    """
    index = model.index
    # These dictionaries serve as sets that keep the graph's order.
    read: dict[str, None] = {}
    made: dict[str, None] = {}
    for i in sorted(nodes):
        read |= dict.fromkeys(index.reads[i])
        made |= dict.fromkeys(filter(None, index.nodes[i].output))
    inputs = [name for name in read if name not in made and name not in index.constant]
    ends = []
    for name in made:
        # An output that the full graph never reads must stay unused, because that can decide whether a fusion applies.
        is_read_only_outside = name not in read and bool(index.consumers.get(name))
        if name in index.outputs or is_read_only_outside:
            ends.append(name)
    return inputs, ends


def extract(
    model: Model, nodes: Collection[int], inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto]
) -> ModelProto:
    """Build a model from `nodes`, with the given inputs and outputs.

    The constants, type annotations and local functions that the nodes need are copied too.
    """
    index = model.index
    old = model.proto
    new = ModelProto(ir_version=old.ir_version, opset_import=old.opset_import)
    graph = new.graph
    graph.name = old.graph.name
    graph.input.extend(inputs)
    graph.output.extend(outputs)

    needed = {value.name for value in graph.output}
    for i in nodes:
        needed.update(index.reads[i])
    constant_nodes = index.ancestors(needed & index.constant)
    kept = sorted({*nodes, *constant_nodes})
    for i in kept:
        needed.update(index.reads[i], index.nodes[i].output)
    declared = {value.name for value in (*graph.input, *graph.output)}

    graph.node.extend(index.nodes[i] for i in kept)
    graph.initializer.extend(tensor for tensor in old.graph.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(tensor for tensor in old.graph.sparse_initializer if tensor.values.name in needed)
    stored = {tensor.name for tensor in walk.named_initializers(graph)}
    # An initializer that is also a graph input must stay an input, because optimizers do not treat it as constant.
    graph.input.extend(value for value in old.graph.input if value.name in stored)
    inner = needed - declared
    graph.value_info.extend(value for value in old.graph.value_info if value.name in inner)
    if old.functions:
        called = {walk.callee(node) for node in index.contents(kept)}
        new.functions.extend(function for function in old.functions if walk.key(function) in called)
    return new


def exposing(model: Model, names: Collection[str]) -> Model:
    """Return the part of `model` that computes the tensors `names`, with those tensors as its outputs.

    The outputs have no declared type. ONNX Runtime infers it.
    """
    index = model.index
    outputs = [ValueInfoProto(name=name) for name in names]
    return model.derive(extract(model, index.ancestors(names), index.inputs.values(), outputs))


def without_unused(model: Model) -> Model:
    """Return a topologically sorted copy of the model without the nodes and initializers that no output needs."""
    index = model.index
    live = sorted(index.ancestors(index.outputs))
    read = set(index.outputs)
    for i in live:
        read.update(index.reads[i])
    proto = walk.copy(model.proto)
    graph, old = proto.graph, model.proto.graph
    for field in ("node", "initializer", "input"):
        graph.ClearField(field)
    graph.node.extend(index.nodes[i] for i in live)
    graph.initializer.extend(tensor for tensor in old.initializer if tensor.name in read)
    graph.input.extend(value for value in old.input if value.name in read or value.name not in index.initializers)
    return model.derive(proto)
