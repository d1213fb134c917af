"""Rewrites ReduceLogSumExp in a form that does not overflow.

    ReduceLogSumExp(x)  ->  max(x) + ReduceLogSum(Exp(x - max(x)))

A kernel that does not subtract the largest element first overflows float32 for inputs of 89 or more.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = ("ReduceLogSumExp",)
_LARGEST = float(np.finfo(np.float32).max)


def covers(node: NodeProto) -> bool:
    """Return True unless the node sets `noop_with_empty_axes`."""
    return not attribute(node, "noop_with_empty_axes", 0)


def is_risky(node: NodeProto) -> bool:
    """Return False: the CPU kernel has no known fault, so this lowering only repairs other execution providers."""
    return False


def lower(use: NodeWithInputs, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Build a ReduceLogSumExp's result by subtracting the maximum before Exp and adding it back afterwards."""
    if use.x.dtype not in (np.float32, np.float16) or not use.x.ndim:
        raise NotCoveredError
    named_axes = {"axes": use.attribute("axes")} if use.attribute("axes") else {}
    keepdims, rank = use.attribute("keepdims", 1), use.x.ndim
    listed = use.operand(1)
    given_axes = named_axes.get("axes", range(rank)) if listed is None else listed
    reduced = {int(axis) % rank for axis in given_axes}

    # WebGPU's ReduceMax refuses an empty tensor. So each axis gets one more element, which is cut off again.
    padded = x.op("Pad", [0] * rank + [1] * rank, -_LARGEST)
    largest = padded.op("ReduceMax", axes, **named_axes).op("Min", _LARGEST)  # keep it finite, as inf - inf is NaN
    shift = largest.op("Slice", [0] * rank, [1 if axis in reduced else -1 for axis in range(rank)])
    rest = (x - shift).op("Exp").op("ReduceLogSum", axes, keepdims=keepdims, **named_axes)
    if keepdims:
        return rest + shift
    shift = largest.op("ReduceMax", axes, keepdims=0, **named_axes)
    kept = rank - len(reduced)
    return rest + (shift.op("Slice", [0] * kept, [-1] * kept) if kept else shift)
