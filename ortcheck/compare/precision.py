"""Tells where a model computes in less than float32. Only what a tensor is computed from counts for it."""

from collections.abc import Iterable
from enum import Enum, auto

import numpy as np
from onnx import NodeProto, TensorProto

from ortcheck.compare.difference import QUANTIZERS
from ortcheck.compare.regions import Regions
from ortcheck.graph import cut, shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Values

_QUANTIZED_OPERANDS = frozenset({"DequantizeLinear", "MatMulNBits", "MatMulInteger"})


class Precision(Enum):
    """The narrowest arithmetic on the way to a tensor."""

    SINGLE = auto()
    HALF = auto()
    QUANTIZED_WEIGHTS = auto()
    QUANTIZED = auto()


def of_output(model: Model, output: str) -> Precision:
    """To leave out a branch that is not taken, pass a model without it."""
    part = cut.exposing(model, [output])
    if part.operators & QUANTIZERS:
        return Precision.QUANTIZED
    if part.operators & _QUANTIZED_OPERANDS:
        return Precision.QUANTIZED_WEIGHTS
    read = {name for names in part.index.reads for name in names}
    input_types = (shapes.element(value.type) for name, value in part.index.inputs.items() if name in read)
    takes_halves = any(declared.tensor_type.elem_type == TensorProto.FLOAT16 for declared in input_types)
    if takes_halves or has_halves(part) or any(map(_is_cast_to_half, walk.all_nodes(part.proto))):
        return Precision.HALF
    return Precision.SINGLE


def has_halves(model: Model) -> bool:
    """Whether the model stores any constant in float16."""
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in walk.all_tensors(model.proto))


def readers_of_cast_constants(model: Model) -> frozenset[int]:
    """The tags of the nodes that read a constant which was cast to float16.

    Unoptimized, ONNX Runtime skips such a cast, and constant folding then carries it out. So only the file shows it.
    """
    if not any(map(_is_cast_to_half, walk.all_nodes(model.proto))):
        return frozenset()
    proto = model.scopes.proto
    constants = {*model.index.constant, *walk.constants(proto)}
    cast: set[str] = set()
    readers = set()
    for node in walk.with_inner(model.derive(proto).index.nodes):
        reads_cast = not cast.isdisjoint(node.input)
        if constants.issuperset(walk.reads(node)):
            constants.update(node.output)
            if reads_cast or _is_cast_to_half(node):
                cast.update(node.output)
        elif reads_cast and (tag := tags.of(node)) is not None:
            readers.add(tag)
    return frozenset(readers)


def rounds_to_half(regions: Regions, target: str, values: Values, cast_readers: frozenset[int]) -> bool:
    """Whether either form of a region holds a tensor in float16 that the other may hold in float32."""
    for side in (regions.reference, regions.candidate):
        ends = [target, *regions.sources(side, [target])]
        if any(getattr(values.get(name), "dtype", None) == np.float16 for name in ends):
            return True
        nodes = side.index.contents(regions.nodes(side, [target]))
        if cast_readers & tags.within(nodes) or _casts_computed_tensor(side, nodes):
            return True
    return False


def _casts_computed_tensor(model: Model, nodes: Iterable[NodeProto]) -> bool:
    return any(_is_cast_to_half(node) and node.output[0] not in model.index.constant for node in nodes)


def _is_cast_to_half(node: NodeProto) -> bool:
    return node.op_type == "Cast" and bool(walk.attribute(node, "to") == TensorProto.FLOAT16)
