"""Tells where a model computes in less than float32. Only what a tensor is computed from counts for it."""

from enum import Enum, auto

import numpy as np
from onnx import NodeProto, TensorProto

from ortcheck.compare.metrics.difference import QUANTIZERS, worst_output
from ortcheck.compare.regions.split import Regions, feeds
from ortcheck.graph import cut, shapes, tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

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


def has_half_operands(regions: Regions, target: str, values: Values, cast_readers: frozenset[int]) -> bool:
    """Whether either form of a region starts or ends in float16, or reads a constant that was cast to it."""
    for side in (regions.baseline, regions.candidate):
        ends = [target, *regions.sources(side, [target])]
        if any(getattr(values.get(name), "dtype", None) == np.float16 for name in ends):
            return True
        if cast_readers & tags.within(side.index.contents(regions.nodes(side, [target]))):
            return True
    return False


def casts_to_half(runtime: Runtime, regions: Regions, side: Model, target: str, values: Values) -> bool:
    """Whether one form of a region rounds a computed tensor to float16, on these values."""
    nodes = side.index.contents(regions.nodes(side, [target]))
    casts = {node.output[0] for node in nodes if _is_cast_to_half(node) and node.output[0] not in side.index.constant}
    if not casts or not any(node.op_type in ("Loop", "Scan") for node in nodes):
        return bool(casts)
    # The branches in a loop cannot be opened one by one. But a Cast that does not run can be spoilt to no effect.
    region = regions.apart(side, [target], values)
    sample = Sample("", feeds(region, values))
    want, got = (runtime.run_afresh(one, [sample]).outputs(sample) for one in (region, _negating(region, casts)))
    return want is None or got is None or bool(worst_output(want, got)[1])


def _negating(model: Model, casts: set[str]) -> Model:
    """With a Neg before each Cast that has one of these outputs."""
    proto = walk.copy(model.proto)
    for body in list(walk.bodies(proto)):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if _is_cast_to_half(node) and not casts.isdisjoint(node.output):
                build = Builder(f"{node.output[0]}#negated", 0)
                node.input[0] = build.add("Neg", build.add("Cast", node.input[0], to=TensorProto.FLOAT))
                walk.insert(body, position, build.nodes)
    return model.derive(proto)


def _is_cast_to_half(node: NodeProto) -> bool:
    return node.op_type == "Cast" and bool(walk.attribute(node, "to") == TensorProto.FLOAT16)
