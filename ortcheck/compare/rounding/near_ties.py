"""Explains differences by near ties: an ArgMax, a threshold or a rounding to whole numbers that could go either way.

A mask or an image of a million pixels usually has a few, so two correct implementations rarely give the same one.
"""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from ortcheck.compare.metrics.difference import SENTINEL
from ortcheck.compare.rounding import propagation
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_MAX_GAP = 1e-4  # relative; float32 scores of two correct implementations are closer than this
_PICKING = frozenset({"ArgMax", "ArgMin"})
_COMPARING = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_ROUNDING: dict[str, Callable[[walk.Array], walk.Array]] = {
    "Cast": np.trunc,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.round,
}


def explain(runtime: Runtime, model: Model, sample: Sample, output: str, want: walk.Array, got: walk.Array) -> bool:
    """Return True if `want` and `got` differ only where they are the two results of a near tie in the main graph."""
    index = model.index
    nodes = (index.nodes[i] for i in sorted(index.ancestors([output])))
    decisions = [node for node in nodes if _decides(model, node)]
    names = {output}.union(*([*node.input, *node.output] for node in decisions))
    values = runtime.probe(model, [sample], sorted(names)).get(sample) if decisions else None
    if values is None or not names <= values.keys():
        return False

    others = {node.output[0]: _decided_otherwise(node, values) for node in decisions}
    changed = {name: other for name, other in others.items() if not np.array_equal(other, values[name])}
    fed = Sample("", {**sample.values, **changed})
    outputs = runtime.run_uncached(propagation.with_values(model, changed), [fed]).outputs(fed)
    if outputs is None or not outputs[output].shape == values[output].shape == got.shape:
        return False
    differs = want != got
    one_way, other_way = values[output][differs], outputs[output][differs]
    return all(((side == one_way) | (side == other_way)).all() for side in (want[differs], got[differs]))


def _decides(model: Model, node: NodeProto) -> bool:
    """Return True if the node may turn floats that depend on the inputs into a discrete result."""
    is_of_kind = node.op_type in _PICKING or node.op_type in _COMPARING or node.op_type in _ROUNDING
    return is_of_kind and node.output[0] in model.index.value_dependent


def _decided_otherwise(node: NodeProto, values: Values) -> walk.Array:
    """Return the node's result with each near tie decided the other way."""
    operands = [values[name] for name in node.input]
    result: walk.Array = values[node.output[0]]
    # Whole numbers are exact, so a tie between them is no matter of rounding.
    if all(operand.dtype.kind != "f" or np.array_equal(operand, operand.round()) for operand in operands):
        return result

    with np.errstate(invalid="ignore"):  # a gap between two infinities is NaN, and so no near tie
        if node.op_type in _PICKING:
            return _runner_up_at_near_ties(node, operands[0], result)
        if node.op_type in _COMPARING:
            larger = np.maximum(np.abs(operands[0]), np.abs(operands[1]))
            return np.asarray(result ^ (np.abs(operands[0] - operands[1]) < _allowed_gap(larger)))
        if node.op_type == "Cast" and result.dtype.kind not in "iu":
            return result
        gap = _allowed_gap(operands[0])
        below, above = (_ROUNDING[node.op_type](operands[0] + step).astype(result.dtype) for step in (-gap, gap))
        return np.where(below != result, below, above)


def _runner_up_at_near_ties(node: NodeProto, operand: walk.Array, result: walk.Array) -> walk.Array:
    """Return the `result` of an ArgMax or ArgMin, with the second best index wherever that is nearly as good."""
    axis = walk.attribute(node, "axis", 0)
    scores = operand.copy() if node.op_type == "ArgMax" else -operand
    best = scores.max(axis, keepdims=True)
    np.put_along_axis(scores, result.reshape(best.shape), -np.inf, axis)
    is_near = best - scores.max(axis, keepdims=True) < _allowed_gap(best)
    return np.where(is_near.reshape(result.shape), scores.argmax(axis).reshape(result.shape), result)


def _allowed_gap(values: walk.Array) -> walk.Array:
    """Return how far rounding may move each element, from its own size or, if that is larger, the typical size.

    The typical size is the median, as one outlier or mask value would make every decision a near tie.
    """
    sizes = np.abs(values.astype(np.float64))
    ordinary = sizes[sizes < SENTINEL]
    return np.asarray(_MAX_GAP * np.maximum(sizes, np.median(ordinary) if ordinary.size else 0))
