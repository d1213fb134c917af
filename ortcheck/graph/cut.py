"""Makes a model of some of another's nodes."""

from collections.abc import Collection, Iterable

from onnx import ModelProto, ValueInfoProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model


def boundary(model: Model, nodes: Collection[int]) -> tuple[list[str], list[str]]:
    """What `nodes` read from the rest of the graph, constants aside, and the results that they end in."""
    index = model.index
    # Dictionaries, as sets that keep the graph's order.
    read: dict[str, None] = {}
    made: dict[str, None] = {}
    for i in sorted(nodes):
        read |= dict.fromkeys(index.reads[i])
        made |= dict.fromkeys(filter(None, index.nodes[i].output))
    inputs = [name for name in read if name not in made and name not in index.constant]
    ends = []
    for name in made:
        # A result that the whole graph ignores stays ignored: an optimizer may depend on that.
        is_read_only_outside = name not in read and bool(index.consumers.get(name))
        if name in index.outputs or is_read_only_outside:
            ends.append(name)
    return inputs, ends


def extract(
    model: Model, nodes: Collection[int], inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto]
) -> ModelProto:
    """`nodes` with the constants that they need, their annotations, and the given inputs and outputs."""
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
    # An initializer that was an input too stays one: optimizers treat it differently.
    graph.input.extend(value for value in old.graph.input if value.name in stored)
    inner = needed - declared
    graph.value_info.extend(value for value in old.graph.value_info if value.name in inner)
    if old.functions:
        called = {walk.callee(node) for node in index.contents(kept)}
        new.functions.extend(function for function in old.functions if walk.key(function) in called)
    return new


def exposing(model: Model, names: Collection[str]) -> Model:
    """The part of `model` that computes `names`, with those as its outputs. The runtime works out their types."""
    index = model.index
    outputs = [ValueInfoProto(name=name) for name in names]
    return model.derive(extract(model, index.ancestors(names), index.inputs.values(), outputs))


def without_unused(model: Model) -> Model:
    """With only the nodes and weights that the outputs need, in running order."""
    index = model.index
    live = sorted(index.ancestors(index.outputs))
    read = {name for i in live for name in index.reads[i]}.union(index.outputs)
    proto = walk.copy(model.proto)
    graph, old = proto.graph, model.proto.graph
    for field in ("node", "initializer", "input"):
        graph.ClearField(field)
    graph.node.extend(index.nodes[i] for i in live)
    graph.initializer.extend(tensor for tensor in old.initializer if tensor.name in read)
    graph.input.extend(value for value in old.input if value.name in read or value.name not in index.initializers)
    return model.derive(proto)
