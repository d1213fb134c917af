"""ReduceLogSumExp. A kernel that does not take out the largest element first overflows from 89 on.

ReduceLogSumExp(x)  ->  max(x) + ReduceLogSum(Exp(x - max(x)))
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NoOpinionError, Use

OPERATORS = ("ReduceLogSumExp",)
_LARGEST = float(np.finfo(np.float32).max)


def is_risky(node: NodeProto) -> bool:
    """The CPU's kernel is not known to go wrong, so this is only a repair for other providers."""
    return False


def lower(use: Use, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if use.x.dtype not in (np.float32, np.float16) or use.attribute("noop_with_empty_axes", 0):
        raise NoOpinionError
    named_axes = {"axes": use.attribute("axes")} if use.attribute("axes") else {}
    keepdims = use.attribute("keepdims", 1)
    largest = x.op("ReduceMax", axes, **named_axes).clip(-_LARGEST, _LARGEST)  # infinity less itself would be NaN
    rest = (x - largest).op("Exp").op("ReduceLogSum", axes, keepdims=keepdims, **named_axes)
    if not keepdims:
        largest = largest.op("ReduceMax", axes, keepdims=0, **named_axes)
    return rest + largest
