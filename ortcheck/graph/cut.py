"""Makes a model of some of another's nodes."""

from collections.abc import Collection, Iterable

from onnx import ModelProto, ValueInfoProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model


def boundary(model: Model, nodes: Collection[int]) -> tuple[list[str], list[str]]:
    """What `nodes` read from the rest of the graph, constants aside, and the results that they end in."""
    index, order = model.index, sorted(nodes)
    read = dict.fromkeys(name for i in order for name in index.reads[i])
    made = dict.fromkeys(name for i in order for name in index.nodes[i].output if name)
    inputs = [name for name in read if name not in made and name not in index.constant]
    # A result that the whole graph ignores stays ignored: an optimizer may depend on that.
    ends = [name for name in made if name in index.outputs or (name not in read and index.consumers.get(name))]
    return inputs, ends


def extract(
    model: Model, nodes: Collection[int], inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto]
) -> ModelProto:
    """`nodes` with the constants that they need, their annotations, and the given inputs and outputs."""
    index, old = model.index, model.proto
    new = ModelProto(ir_version=old.ir_version, opset_import=old.opset_import)
    graph = new.graph
    graph.name = old.graph.name
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    declared = {value.name for value in (*graph.input, *graph.output)}
    needed = {value.name for value in graph.output} | {name for i in nodes for name in index.reads[i]}
    kept = sorted({*nodes, *index.ancestors(needed & index.constant)})
    needed.update(name for i in kept for name in (*index.reads[i], *index.nodes[i].output))
    graph.node.extend(index.nodes[i] for i in kept)
    graph.initializer.extend(tensor for tensor in old.graph.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(tensor for tensor in old.graph.sparse_initializer if tensor.values.name in needed)
    stored = {tensor.name for tensor in walk.named_initializers(graph)}
    graph.input.extend(value for value in old.graph.input if value.name in stored)
    inner = needed - declared
    graph.value_info.extend(value for value in old.graph.value_info if value.name in inner)
    called = {walk.callee(node) for node in index.contents(kept)} if old.functions else set()
    new.functions.extend(function for function in old.functions if walk.key(function) in called)
    return new


def exposing(model: Model, names: Collection[str]) -> Model:
    """The part of `model` that computes `names`, with those as its outputs. The runtime works out their types."""
    index = model.index
    outputs = [ValueInfoProto(name=name) for name in names]
    return model.derive(extract(model, index.ancestors(names), index.inputs.values(), outputs))
