"""ReduceLogSumExp. A kernel that does not take out the largest element first overflows from 89 on.

ReduceLogSumExp(x)  ->  max(x) + ReduceLogSum(Exp(x - max(x)))
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NotCoveredError, Use, attribute

OPERATORS = ("ReduceLogSumExp",)
_LARGEST = float(np.finfo(np.float32).max)


def covers(node: NodeProto) -> bool:
    return not attribute(node, "noop_with_empty_axes", 0)


def is_risky(node: NodeProto) -> bool:
    """The CPU's kernel is not known to go wrong, so this is only a repair for other providers."""
    return False


def lower(use: Use, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if use.x.dtype not in (np.float32, np.float16) or not use.x.ndim:
        raise NotCoveredError
    named_axes = {"axes": use.attribute("axes")} if use.attribute("axes") else {}
    keepdims, rank = use.attribute("keepdims", 1), use.x.ndim
    listed = use.operand(1)
    reduced = {int(axis) % rank for axis in (named_axes.get("axes", range(rank)) if listed is None else listed)}

    # WebGPU's ReduceMax refuses an empty tensor. So each axis gets one more element, which is cut off again.
    padded = x.op("Pad", [0] * rank + [1] * rank, -_LARGEST)
    largest = padded.op("ReduceMax", axes, **named_axes).op("Min", _LARGEST)  # infinity less itself would be NaN
    shift = largest.op("Slice", [0] * rank, [1 if axis in reduced else -1 for axis in range(rank)])
    rest = (x - shift).op("Exp").op("ReduceLogSum", axes, keepdims=keepdims, **named_axes)
    if keepdims:
        return rest + shift
    shift = largest.op("ReduceMax", axes, keepdims=0, **named_axes)
    kept = rank - len(reduced)
    return rest + (shift.op("Slice", [0] * kept, [-1] * kept) if kept else shift)
