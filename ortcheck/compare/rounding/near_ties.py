"""Finds the labels that rounding may flip, because the ArgMax or the threshold that picks them is a near tie.

A mask of a million pixels usually has a few, so two correct implementations rarely give the same mask.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.compare.rounding import propagation
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_MAX_GAP = 1e-4  # of the largest score; float32 scores of two correct implementations are closer than this
_PICKING = frozenset({"ArgMax", "ArgMin"})
_COMPARING = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def movable(runtime: Runtime, model: Model, sample: Sample, output: str) -> walk.Array | None:
    """Return a mask of the elements of `output` that change if every near tie is decided the other way.

    The result is None if the output depends on no such decision, or if the mask cannot be computed.
    """
    index = model.index
    nodes = (index.nodes[i] for i in sorted(index.ancestors([output])))
    decisions = [node for node in nodes if node.op_type in _PICKING | _COMPARING]
    decisions = [node for node in decisions if node.output[0] in index.value_dependent]
    names = {output}.union(*([*node.input, *node.output] for node in decisions))
    values = runtime.probe(model, [sample], sorted(names)).get(sample) if decisions else None
    if values is None or not names <= values.keys():
        return None

    others = {node.output[0]: _decided_otherwise(node, values) for node in decisions}
    changed = {name: other for name, other in others.items() if not np.array_equal(other, values[name])}
    fed = Sample("", {**sample.values, **changed})
    outputs = runtime.run_uncached(propagation.with_values(model, changed), [fed]).outputs(fed)
    if outputs is None or outputs[output].shape != values[output].shape:
        return None
    return np.asarray(outputs[output] != values[output])


def _decided_otherwise(node: NodeProto, values: Values) -> walk.Array:
    """Return the node's result with each near tie between floats decided the other way."""
    operands = [values[name] for name in node.input]
    result: walk.Array = values[node.output[0]]
    if operands[0].dtype.kind != "f" or not result.size:
        return result
    limit = _MAX_GAP * max(np.abs(operand[np.isfinite(operand)]).max(initial=0) for operand in operands)

    with np.errstate(invalid="ignore"):  # a gap between two infinities is NaN, and so no near tie
        if node.op_type in _COMPARING:
            return np.asarray(result ^ (np.abs(operands[0] - operands[1]) <= limit))
        axis = walk.attribute(node, "axis", 0)
        scores = operands[0].copy() if node.op_type == "ArgMax" else -operands[0]
        best = scores.max(axis, keepdims=True)
        np.put_along_axis(scores, result.reshape(best.shape), -np.inf, axis)
        is_near = (best - scores.max(axis, keepdims=True) <= limit).reshape(result.shape)
        return np.where(is_near, scores.argmax(axis).reshape(result.shape), result)
