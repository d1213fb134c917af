"""Shrink a large model to one copy of each repeated block, to test the transformer optimizer quickly.

Models repeat the same layer, and exporters write nodes in execution order. So a block is a run of consecutive nodes
around an "anchor": an operator that every form of a normalization, an activation or attention contains, such as Sqrt,
Erf or Softmax. Two blocks are the same if their nodes have the same operators, attributes, small constants and weight
shapes. A fault that depends on one layer's particular weights can therefore be missed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortcheck.graph import cut, walk, weights
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.isolate.pieces import Cutter
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_SMALL_NODES, _SMALL_BYTES = 200, 20_000_000  # a model within both limits is quick to test whole
# Constants up to this size, such as an epsilon, are compared by value. Larger ones are compared by shape and type.
_MAX_ELEMENTS_COMPARED = 8
_MIN_WEIGHT = 1024  # elements; a constant of this size or more counts as a learned weight
_MIN_VOCABULARY = 16_384  # a weight axis of this length or more is taken to be the vocabulary
_ROWS_KEPT = 512  # rows that remain of a token embedding table
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class _Reach:
    """The extent of a block around its anchor node, as pairs of (nodes before, nodes after)."""

    compared: tuple[int, int]
    """The nodes that must match for two blocks to count as the same."""
    kept: tuple[int, int]
    """The nodes that are copied. This range is wider, so that it includes the whole fusion pattern."""


# Attention is a much longer pattern than a normalization or an activation, so Softmax gets a wider range.
_SHORT = _Reach(compared=(8, 4), kept=(14, 8))
_ANCHORS = {
    "Softmax": _Reach(compared=(24, 8), kept=(90, 40)),
    **dict.fromkeys(("Erf", "Gelu", "LayerNormalization", "Sigmoid", "Sqrt", "Tanh"), _SHORT),
}


@dataclass(frozen=True)
class DistinctBlocks:
    """A model with one copy of each repeated block, and samples with the real values of the inputs at each cut."""

    model: Model
    samples: list[Sample]


def distinct_blocks_of(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> DistinctBlocks | None:
    """Shrink a model to one copy of each repeated block, and build matching samples.

    Returns None if the model is small enough to test whole, if there are no samples, or if it cannot be cut.
    """
    if not samples or (len(model.index.working) <= _SMALL_NODES and model.weight_bytes <= _SMALL_BYTES):
        return None
    blocks = with_real_inputs(runtime, model, samples, _distinct_sites(model))
    return blocks and _with_no_ops_at_cuts(_with_short_tables(blocks), model)


def with_real_inputs(
    runtime: Runtime, model: Model, samples: Sequence[Sample], nodes: set[int]
) -> DistinctBlocks | None:
    """Cut the nodes out of a model, with the values that their inputs have on each sample, or return None."""
    inputs, _ = cut.boundary(model, nodes)
    inner_inputs = [name for name in inputs if name not in model.index.inputs]
    probed = runtime.probe(model, samples, inner_inputs)
    if not nodes or not probed:
        return None
    with_values = [Sample(sample.name, values, sample.origin) for sample, values in probed.items()]
    piece = Cutter(runtime, Case(model, tuple(with_values))).piece_for_all(nodes)
    if piece is None:
        return None
    taken = {value.name for value in piece.proto.graph.input}
    fed = []
    for sample in with_values:
        values = {name: value for name, value in sample.values.items() if name in taken}
        fed.append(Sample(sample.name, values, sample.origin))
    return DistinctBlocks(piece, fed)


def _distinct_sites(model: Model) -> set[int]:
    """Return the positions of the nodes to keep: the first copy of each block, and the nodes its fusions need."""
    index = model.index
    order = index.working
    kinds = _kinds(model)
    seen = set()
    nodes: set[int] = set()
    for place, i in enumerate(order):
        if reach := _ANCHORS.get(index.nodes[i].op_type):
            site = tuple(kinds[_around(place, reach.compared)])
            if site not in seen:
                seen.add(site)
                nodes.update(order[_around(place, reach.kept)])

    # Keep everything before the first attention, because its fusions match as far back as the embeddings and inputs.
    first = next((i for i in order if index.nodes[i].op_type == "Softmax"), None)
    if first is not None and first < len(index.nodes) // 2:
        nodes |= index.ancestors(index.nodes[first].output)
    nodes |= _weightless_ancestors(model, nodes)

    # Vocabulary-sized weights are expensive. Keep them only in embedding lookups, whose tables are shortened later.
    kept = set()
    for i in nodes.intersection(order):
        if _is_lookup(model, index.nodes[i]) or not _reads_vocabulary(model, i):
            kept.add(i)
    return kept


def _around(place: int, reach: tuple[int, int]) -> slice:
    before, after = reach
    return slice(max(place - before, 0), place + after + 1)


def _kinds(model: Model) -> list[int]:
    """Return a class number for each non-constant node. Nodes that differ only in names and weights share one."""
    index = model.index
    constants = walk.constants(model.proto)

    def operand(name: str) -> Hashable:
        tensor = constants.get(name)
        if tensor is None:
            return name in index.constant
        is_setting = np.prod(tensor.dims) <= _MAX_ELEMENTS_COMPARED
        if is_setting:
            return tuple(tensor.dims), weights.array(tensor, model.folder).tobytes()
        return tuple(tensor.dims), tensor.data_type

    numbers: dict[Hashable, int] = {}
    kinds = []
    for i in index.working:
        node = index.nodes[i]
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        signature = (node.op_type, attributes, *map(operand, node.input))
        kinds.append(numbers.setdefault(signature, len(numbers)))
    return kinds


def _weightless_ancestors(model: Model, nodes: set[int]) -> set[int]:
    """Return the nodes that compute inputs of `nodes` without using any weights, such as masks and position ids.

    Fusions trace these tensors back to the model's inputs, so the nodes on the way must be kept.
    """
    index = model.index
    weighted = {name for name, tensor in walk.constants(model.proto).items() if np.prod(tensor.dims) >= _MIN_WEIGHT}
    for node, reads in zip(index.nodes, index.reads, strict=True):
        if not weighted.isdisjoint(reads):
            weighted.update(node.output)
    weightless = []
    for i in nodes:
        weightless += [name for name in index.reads[i] if name not in weighted]
    return index.ancestors(weightless)


def _reads_vocabulary(model: Model, position: int) -> bool:
    """Return True if the node reads a weight with a vocabulary-sized axis, directly or through constant nodes."""
    index = model.index
    constants = [name for name in index.reads[position] if name in index.constant]
    names = list(constants)
    for i in index.ancestors(constants):
        names += index.reads[i]
    for name in names:
        if name in index.initializers and max(index.initializers[name].dims, default=0) >= _MIN_VOCABULARY:
            return True
    return False


def _is_lookup(model: Model, node: NodeProto) -> bool:
    """Return True if the node is an embedding lookup: a Gather of initializer rows, indexed by a model input."""
    is_of_rows = node.op_type == "Gather" and walk.attribute(node, "axis", 0) == 0
    return is_of_rows and node.input[0] in model.index.initializers and node.input[1] in model.index.inputs


def _with_short_tables(blocks: DistinctBlocks) -> DistinctBlocks:
    """Truncate each token embedding table, and wrap the samples' token ids around to fit.

    The table can be most of the model's weights, and the optimizer does not look at its values.
    """
    model = blocks.model
    tables = set()
    ids = set()
    for i, node in enumerate(model.index.nodes):
        if _is_lookup(model, node) and _reads_vocabulary(model, i):
            tables.add(node.input[0])
            ids.add(node.input[1])
    proto = walk.copy(model.proto)
    for tensor in proto.graph.initializer:
        if tensor.name in tables:
            tensor.CopyFrom(numpy_helper.from_array(weights.array(tensor, model.folder)[:_ROWS_KEPT], tensor.name))
    for position in reversed(range(len(proto.graph.value_info))):
        if proto.graph.value_info[position].name in tables:
            del proto.graph.value_info[position]
    samples = []
    for sample in blocks.samples:
        wrapped = {name: sample.values[name] % _ROWS_KEPT for name in ids}
        samples.append(Sample(sample.name, {**sample.values, **wrapped}, sample.origin))
    return DistinctBlocks(model.derive(proto), samples)


def _with_no_ops_at_cuts(blocks: DistinctBlocks, whole: Model) -> DistinctBlocks:
    """Insert a no-op, single-input Sum at each float input and output that cutting the model created.

    The optimizer's fusions crash if a partly cut pattern has no node before or after it.
    """
    proto = walk.copy(blocks.model.proto)
    graph = proto.graph
    own = {*whole.index.inputs, *whole.index.outputs, *whole.index.initializers}

    def is_cut_float(value: ValueInfoProto) -> bool:
        return value.name not in own and value.type.tensor_type.elem_type in _FLOATS

    starts = list(filter(is_cut_float, graph.input))
    ends = list(filter(is_cut_float, graph.output))
    fed_as = {value.name: f"{value.name}#cut" for value in starts}
    for value in starts:
        walk.insert(graph, 0, [helper.make_node("Sum", [fed_as[value.name]], [value.name])])
        value.name = fed_as[value.name]
    for value in ends:
        inner = f"{value.name}#cut"
        for node in graph.node:
            node.output[:] = [inner if name == value.name else name for name in node.output]
        graph.node.append(helper.make_node("Sum", [inner], [value.name]))

    samples = []
    for sample in blocks.samples:
        values = {fed_as.get(name, name): value for name, value in sample.values.items()}
        samples.append(Sample(sample.name, values, sample.origin))
    return DistinctBlocks(blocks.model.derive(proto), samples)
