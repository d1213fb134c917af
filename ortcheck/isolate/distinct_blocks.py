"""Cuts a large model down to one of each distinct site that a transformer optimizer may fuse.

Models repeat one block, and exporters write nodes in running order. So a site is a stretch of that order around a node
that every spelling of a norm, an activation or attention has, and two sites are alike if their stretches are.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortcheck.graph import cut, walk, weights
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.isolate.pieces import Cutter
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_SMALL_NODES, _SMALL_BYTES = 200, 20_000_000  # a model up to this is quick to try whole
_MAX_ELEMENTS_COMPARED = 8  # of a constant such as an epsilon; of a larger one only the shape counts
_MIN_WEIGHT = 1024  # elements
_VOCABULARY = 16_384  # no other axis of a weight is so long
_ROWS_KEPT = 512
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class _Reach:
    """How many nodes before and after an anchor are compared, and how many are kept."""

    compared: tuple[int, int]
    kept: tuple[int, int]


_SHORT = _Reach(compared=(8, 4), kept=(14, 8))
_ANCHORS = {
    "Softmax": _Reach(compared=(24, 8), kept=(90, 40)),
    **dict.fromkeys(("Erf", "Gelu", "LayerNormalization", "Sigmoid", "Sqrt", "Tanh"), _SHORT),
}


@dataclass(frozen=True)
class DistinctBlocks:
    """Some of a model's nodes, and samples that bring them the real values of the others."""

    model: Model
    samples: list[Sample]


def digest_of(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> DistinctBlocks | None:
    """None if the model is small, or cannot be cut so."""
    if not samples or (len(model.index.working) <= _SMALL_NODES and model.weight_bytes <= _SMALL_BYTES):
        return None
    nodes = _distinct_sites(model)
    inner_inputs = [name for name in cut.boundary(model, nodes)[0] if name not in model.index.inputs]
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
    return _with_capped_ends(_with_short_tables(DistinctBlocks(piece, fed)), model)


def _distinct_sites(model: Model) -> set[int]:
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

    # The first attention gets all that leads to it: its fusions look as far back as the embeddings and the inputs.
    first = next((i for i in order if index.nodes[i].op_type == "Softmax"), None)
    if first is not None and first < len(index.nodes) // 2:
        nodes |= index.ancestors(index.nodes[first].output)
    nodes |= _weightless_ancestors(model, nodes)
    return {
        i for i in nodes.intersection(order) if _is_lookup(model, index.nodes[i]) or not _reads_vocabulary(model, i)
    }


def _around(place: int, reach: tuple[int, int]) -> slice:
    before, after = reach
    return slice(max(place - before, 0), place + after + 1)


def _kinds(model: Model) -> list[int]:
    """For each working node, a number that nodes share if only their names and weights differ."""
    index = model.index
    constants = walk.constants(model.proto)

    def operand(name: str) -> Hashable:
        tensor = constants.get(name)
        if tensor is None:
            return name in index.constant
        is_setting = np.prod(tensor.dims) <= _MAX_ELEMENTS_COMPARED
        return tuple(tensor.dims), weights.array(tensor, model.folder).tobytes() if is_setting else tensor.data_type

    numbers: dict[Hashable, int] = {}
    kinds = []
    for i in index.working:
        node = index.nodes[i]
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        kinds.append(numbers.setdefault((node.op_type, attributes, *map(operand, node.input)), len(numbers)))
    return kinds


def _weightless_ancestors(model: Model, nodes: set[int]) -> set[int]:
    """Those that make masks and positions of the inputs. A fusion follows them back to there."""
    index = model.index
    weighted = {name for name, tensor in walk.constants(model.proto).items() if np.prod(tensor.dims) >= _MIN_WEIGHT}
    for node, reads in zip(index.nodes, index.reads, strict=True):
        if not weighted.isdisjoint(reads):
            weighted.update(node.output)
    return index.ancestors(name for i in nodes for name in index.reads[i] if name not in weighted)


def _reads_vocabulary(model: Model, position: int) -> bool:
    index = model.index
    constants = [name for name in index.reads[position] if name in index.constant]
    names = [*constants, *(name for i in index.ancestors(constants) for name in index.reads[i])]
    return any(
        max(index.initializers[name].dims, default=0) >= _VOCABULARY for name in names if name in index.initializers
    )


def _is_lookup(model: Model, node: NodeProto) -> bool:
    """Of an input's ids, in a stored table."""
    is_of_rows = node.op_type == "Gather" and walk.attribute(node, "axis", 0) == 0
    return is_of_rows and node.input[0] in model.index.initializers and node.input[1] in model.index.inputs


def _with_short_tables(digest: DistinctBlocks) -> DistinctBlocks:
    """A table of tokens can be most of the weights, and an optimizer reads none of it. The ids wrap around."""
    model = digest.model
    lookups = [
        node for i, node in enumerate(model.index.nodes) if _is_lookup(model, node) and _reads_vocabulary(model, i)
    ]
    tables, ids = ({node.input[slot] for node in lookups} for slot in (0, 1))
    proto = walk.copy(model.proto)
    for tensor in proto.graph.initializer:
        if tensor.name in tables:
            tensor.CopyFrom(numpy_helper.from_array(weights.array(tensor, model.folder)[:_ROWS_KEPT], tensor.name))
    for position in reversed(range(len(proto.graph.value_info))):
        if proto.graph.value_info[position].name in tables:
            del proto.graph.value_info[position]
    samples = []
    for sample in digest.samples:
        wrapped = {name: sample.values[name] % _ROWS_KEPT for name in ids}
        samples.append(Sample(sample.name, {**sample.values, **wrapped}, sample.origin))
    return DistinctBlocks(model.derive(proto), samples)


def _with_capped_ends(digest: DistinctBlocks, whole: Model) -> DistinctBlocks:
    """Each float where a cut was made gets a Sum of itself alone. Fusions crash if half a pattern has no neighbour."""
    proto = walk.copy(digest.model.proto)
    graph = proto.graph
    own = {*whole.index.inputs, *whole.index.outputs, *whole.index.initializers}
    starts, ends = (
        [value for value in values if value.name not in own and value.type.tensor_type.elem_type in _FLOATS]
        for values in (graph.input, graph.output)
    )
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
    for sample in digest.samples:
        values = {fed_as.get(name, name): value for name, value in sample.values.items()}
        samples.append(Sample(sample.name, values, sample.origin))
    return DistinctBlocks(digest.model.derive(proto), samples)
