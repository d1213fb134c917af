"""MaxPool, AveragePool and LpPool with `ceil_mode`, dilations or SAME padding.

MaxPool<...>(x)      ->  MaxPool<kernel_shape, strides>(Pad(x, -inf))
AveragePool<...>(x)  ->  the same mean of Pad(x, 0), over that of a map which is 1 wherever an element counts

With `ceil_mode`, a window that would start in the padding at the end is left out, as in PyTorch and from opset 22 on.
"""

import math

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NotCoveredError, Use, _windows, attribute
from ortcheck.rules.lowerings._windows import Amount, WindowAxis

OPERATORS = ("AveragePool", "LpPool", "MaxPool")

variety = _windows.variety
trial_inputs = _windows.trial_inputs


def covers(node: NodeProto) -> bool:
    has_indices = any(node.output[1:])
    return bool(attribute(node, "kernel_shape")) and _windows.is_valid(node) and not has_indices


def is_risky(node: NodeProto) -> bool:
    return bool(attribute(node, "ceil_mode", 0)) or _windows.is_same_or_dilated(node)


def lower(use: Use, x: Tensor) -> Tensor:
    axes = _windows.window(use)
    if use.x.dtype.kind != "f" or not all(_windows_along(use, axis) for axis in axes):
        raise NotCoveredError
    if use.attribute("ceil_mode", 0) and axes[0].auto_pad == "VALID":  # the specification and onnx's inference differ
        raise NotCoveredError
    before, after = zip(*(axis.pads(x) for axis in axes), strict=True)
    overhang = [_overhang(use, axis, x) for axis in axes]
    to_the_end = [pad + more for pad, more in zip(after, overhang, strict=True)]
    if use.node.op_type == "MaxPool":
        return _pooled("Max", x.padded(before, to_the_end, -math.inf), axes)

    if use.node.op_type == "LpPool":
        p = use.attribute("p", 2)
        mean = _pooled("Mean", abs(x).op("Pow", p).padded(before, to_the_end), axes)
        return (mean * math.prod(axis.kernel for axis in axes)).op("Pow", 1 / p)
    ones = x.constant(1).op("Expand", x.vector([1, 1, *(x.size(axis.number) for axis in axes)]))
    if use.attribute("count_include_pad", 0):
        counted = ones.padded(before, after, 1).padded([0] * len(axes), overhang)
    else:
        counted = ones.padded(before, to_the_end)
    return _pooled("Mean", x.padded(before, to_the_end), axes) / _pooled("Mean", counted, axes)


def independent_result(use: Use) -> Array | None:
    """Window by window, one axis after the other."""
    operator, p = use.node.op_type, use.attribute("p", 2)
    values = np.abs(use.x.astype(np.float64)) ** p if operator == "LpPool" else use.x.astype(np.float64)
    for axis in _windows.window(use):
        size = values.shape[axis.number]
        results = []
        for places in _windows_along(use, axis):
            inside = values.take([at for at in places if 0 <= at < size], axis.number)
            if operator == "MaxPool":
                results.append(inside.max(axis.number, initial=-math.inf))
            else:
                count = len(places) if use.attribute("count_include_pad", 0) else inside.shape[axis.number]
                results.append(inside.sum(axis.number) / (1 if operator == "LpPool" else count))
        values = np.stack(results, axis.number)
    return values ** (1 / p) if operator == "LpPool" else values


def _windows_along(use: Use, axis: WindowAxis) -> list[range]:
    """The places in each window that lie in the input or its pads. Empty if one has no element of the input."""
    size = use.x.shape[axis.number]
    before, after = axis.before, axis.after
    if axis.is_same:
        total = max((math.ceil(size / axis.stride) - 1) * axis.stride + axis.span - size, 0)
        before = total // 2 if axis.auto_pad == "SAME_UPPER" else total - total // 2
        after = total - before
    last_start = size + after - axis.span
    if _rounds_up(use, axis):
        last_start = min(last_start + axis.stride, size) - 1
    starts = range(-before, last_start + 1, axis.stride)
    found = [range(start, min(start + axis.span, size + after), axis.dilation) for start in starts]
    return found if all(any(0 <= at < size for at in places) for places in found) else []


def _rounds_up(use: Use, axis: WindowAxis) -> bool:
    """With SAME padding, there are as many windows either way."""
    return bool(use.attribute("ceil_mode", 0)) and axis.auto_pad == "NOTSET" and axis.stride > 1


def _overhang(use: Use, axis: WindowAxis, x: Tensor) -> Amount:
    """How far a last, partial window reaches past the pads."""
    if not _rounds_up(use, axis):
        return 0
    size = x.size(axis.number)
    missing = (axis.span - axis.before - axis.after - size) % axis.stride
    return missing * (missing + (axis.after - axis.span)).is_below(0)  # only if it starts in the input


def _pooled(reduction: str, x: Tensor, axes: list[WindowAxis]) -> Tensor:
    """`reduction` is Max or Mean. There are no pads, and every window is whole."""
    if all(axis.dilation == 1 for axis in axes):
        operator = "MaxPool" if reduction == "Max" else "AveragePool"
        return x.op(operator, kernel_shape=[axis.kernel for axis in axes], strides=[axis.stride for axis in axes])
    for axis in axes:
        skipped = range(0, axis.span, axis.dilation)
        first, *others = (x.cropped([axis.number], [at], [axis.span - 1 - at], [axis.stride]) for at in skipped)
        x = first.op(reduction, *others)
    return x
