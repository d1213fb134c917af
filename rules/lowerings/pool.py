"""Rewrites MaxPool, AveragePool and LpPool nodes that have `ceil_mode`, dilations or SAME padding.

    MaxPool<...>(x)      ->  MaxPool<kernel_shape, strides>(Pad(x, -inf))
    AveragePool<...>(x)  ->  AveragePool(Pad(x, 0)) / AveragePool(mask), where mask is 1 at each element that counts
    LpPool<p, ...>(x)    ->  (AveragePool(Pad(abs(x) ** p, 0)) * the number of kernel elements) ** (1 / p)

With `ceil_mode`, a window that would start in the end padding is left out, as in PyTorch and in ONNX from opset 22 on.
"""

import math

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, _windows, attribute
from ortcheck.rules.lowerings._windows import Amount, WindowAxis

OPERATORS = ("AveragePool", "LpPool", "MaxPool")

grouping_key = _windows.grouping_key
generated_inputs = _windows.generated_inputs


def covers(node: NodeProto) -> bool:
    """Return True if the pooling node has valid window attributes and no Indices output."""
    has_indices = any(node.output[1:])
    return bool(attribute(node, "kernel_shape")) and _windows.is_valid(node) and not has_indices


def is_risky(node: NodeProto) -> bool:
    """Return True if the pooling node has `ceil_mode`, SAME padding or dilations."""
    return bool(attribute(node, "ceil_mode", 0)) or _windows.is_same_or_dilated(node)


def lower(use: NodeWithInputs, x: Tensor) -> Tensor:
    """Build a pooling node's result by padding the input explicitly, and then pooling over whole windows only."""
    axes = _windows.window(use)
    if use.x.dtype.kind != "f" or not all(_windows_along(use, axis) for axis in axes):
        raise NotCoveredError
    # The ONNX specification and onnx's shape inference disagree on the output size of this combination.
    if use.attribute("ceil_mode", 0) and axes[0].auto_pad == "VALID":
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


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the pooling in numpy, window by window and one axis at a time."""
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


def _windows_along(use: NodeWithInputs, axis: WindowAxis) -> list[range]:
    """Return the indices that each window covers on one axis, limited to the input and its padding.

    The list is empty if no window fits, or if some window contains no element of the input.
    """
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
    for places in found:
        if not any(0 <= at < size for at in places):
            return []
    return found


def _rounds_up(use: NodeWithInputs, axis: WindowAxis) -> bool:
    """Return True if `ceil_mode` can add a partial window at the end of the axis.

    With SAME padding or a stride of 1, `ceil_mode` does not change the number of windows.
    """
    return bool(use.attribute("ceil_mode", 0)) and axis.auto_pad == "NOTSET" and axis.stride > 1


def _overhang(use: NodeWithInputs, axis: WindowAxis, x: Tensor) -> Amount:
    """Return how many elements the last, partial window of `ceil_mode` extends past the end padding."""
    if not _rounds_up(use, axis):
        return 0
    size = x.size(axis.number)
    missing = (axis.span - axis.before - axis.after - size) % axis.stride
    return missing * (missing + (axis.after - axis.span)).is_below(0)  # 0 unless that window starts in the input


def _pooled(reduction: str, x: Tensor, axes: list[WindowAxis]) -> Tensor:
    """Build an unpadded pooling of `x` in which every window is complete. `reduction` is "Max" or "Mean".

    A dilated window is built from strided slices, so that no pooling kernel has to handle dilations.
    """
    if all(axis.dilation == 1 for axis in axes):
        operator = "MaxPool" if reduction == "Max" else "AveragePool"
        return x.op(operator, kernel_shape=[axis.kernel for axis in axes], strides=[axis.stride for axis in axes])
    for axis in axes:
        skipped = range(0, axis.span, axis.dilation)
        first, *others = (x.cropped([axis.number], [at], [axis.span - 1 - at], [axis.stride]) for at in skipped)
        x = first.op(reduction, *others)
    return x
