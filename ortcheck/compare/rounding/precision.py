"""Finds where a model computes in less than float32 precision.

The precision of a tensor depends only on the nodes that it is computed from, and not on the rest of the model.
"""

from enum import Enum, auto
from itertools import chain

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
    """The lowest precision that is used in computing a tensor."""

    SINGLE = auto()
    HALF = auto()
    QUANTIZED_WEIGHTS = auto()
    QUANTIZED = auto()


def of_output(model: Model, output: str) -> Precision:
    """Return the lowest precision that is used in computing an output.

    Both branches of an If count. To ignore the branch that is not taken, pass a model without it.
    """
    part = cut.exposing(model, [output])
    if part.operators & QUANTIZERS:
        return Precision.QUANTIZED
    if part.operators & _QUANTIZED_OPERANDS:
        return Precision.QUANTIZED_WEIGHTS
    read = set(chain.from_iterable(part.index.reads))
    input_types = (shapes.element(value.type) for name, value in part.index.inputs.items() if name in read)
    takes_halves = any(declared.tensor_type.elem_type == TensorProto.FLOAT16 for declared in input_types)
    if takes_halves or has_halves(part) or any(map(_is_cast_to_half, walk.all_nodes(part.proto))):
        return Precision.HALF
    return Precision.SINGLE


def has_halves(model: Model) -> bool:
    """Return True if the model stores any constant in float16."""
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in walk.all_tensors(model.proto))


def readers_of_cast_constants(model: Model) -> frozenset[int]:
    """Return the tags of the nodes that read a constant which the model casts to float16.

    ONNX Runtime skips such a cast when optimization is disabled, but constant folding carries it out. So the cast must
    be looked for in the model file, and not in a saved graph.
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
    """Return True if a region has a float16 input or result in either graph, or reads a constant cast to float16."""
    for side in (regions.baseline, regions.candidate):
        ends = [target, *regions.sources(side, [target])]
        if any(getattr(values.get(name), "dtype", None) == np.float16 for name in ends):
            return True
        if cast_readers & tags.within(side.index.contents(regions.nodes(side, [target]))):
            return True
    return False


def casts_to_half(runtime: Runtime, regions: Regions, side: Model, target: str, values: Values) -> bool:
    """Return True if the region of `target` in the graph `side` casts a non-constant tensor to float16 on `values`."""
    nodes = side.index.contents(regions.nodes(side, [target]))
    casts = {node.output[0] for node in nodes if _is_cast_to_half(node) and node.output[0] not in side.index.constant}
    if not casts or not any(node.op_type in ("Loop", "Scan") for node in nodes):
        return bool(casts)
    # A Cast inside a loop may be in a branch that never runs. To find out, negate the Cast's input and see whether
    # the region's result changes.
    region = regions.apart(side, [target], values)
    sample = Sample("", feeds(region, values))
    want, got = (runtime.run_uncached(one, [sample]).outputs(sample) for one in (region, _negating(region, casts)))
    return want is None or got is None or bool(worst_output(want, got)[1])


def _negating(model: Model, casts: set[str]) -> Model:
    """Return a copy of the model with a Neg inserted before each Cast to float16 whose output is named in `casts`."""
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
