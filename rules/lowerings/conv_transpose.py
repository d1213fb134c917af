"""Rewrites a ConvTranspose that has dilations, `output_padding`, `output_shape` or SAME padding.

ConvTranspose<...>(x, w, b)  ->  Slice(Pad(ConvTranspose<strides>(x, w dilated with zeros))) + b
"""

from collections.abc import Hashable
from itertools import product

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import FIRST_OPSET, NodeWithInputs, NotCoveredError, _windows, attribute
from ortcheck.rules.lowerings._windows import Amount, WindowAxis

OPERATORS = ("ConvTranspose",)

covers = _windows.is_valid


def is_risky(node: NodeProto) -> bool:
    """Return True if the node has `output_padding`, `output_shape`, SAME padding or dilations."""
    is_resized = any(attribute(node, "output_padding", [])) or bool(attribute(node, "output_shape"))
    return is_resized or _windows.is_same_or_dilated(node)


def grouping_key(use: NodeWithInputs) -> Hashable:
    """Return the sliding-window key for grouping uses, plus the input's spatial sizes if `output_shape` is set."""
    return _windows.grouping_key(use), use.x.shape[2:] if use.attribute("output_shape") else ()


def generated_inputs(use: NodeWithInputs) -> list[Array]:
    """Generate at most one random input, and none if `output_shape` ties the node to a particular input size."""
    return [] if use.attribute("output_shape") else _windows.generated_inputs(use)[:1]


def lower(use: NodeWithInputs, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Build a ConvTranspose's result from an unpadded, undilated ConvTranspose that is then padded and cropped."""
    axes = _windows.window(use)
    for axis in axes:
        if axis.dilation > 1:
            # Append one zero to the weight, at the index `axis.kernel`, and gather that zero into the gaps.
            places = [at // axis.dilation if at % axis.dilation == 0 else axis.kernel for at in range(axis.span)]
            with_a_zero = weight.padded([0] * len(axes), [int(other is axis) for other in axes])
            weight = with_a_zero.op("Gather", places, axis=axis.number)
    whole = x.op("ConvTranspose", weight, group=use.attribute("group", 1), strides=[axis.stride for axis in axes])

    starts, lengths = zip(*(_output_range(use, axis, x.size(axis.number)) for axis in axes), strict=True)
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    missing = [(end - whole.size(axis.number)).op("Max", 0) for end, axis in zip(ends, axes, strict=True)]
    extended = whole.padded([0] * len(axes), missing)
    result = extended.op("Slice", x.vector(starts), x.vector(ends), [axis.number for axis in axes])
    return result + bias.op("Reshape", [-1] + [1] * len(axes)) if bias else result


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the ConvTranspose in numpy, by adding a scaled copy of the kernel for each input element."""
    x, weight, axes = use.x.astype(np.float64), np.asarray(use.operands[1], np.float64), _windows.window(use)
    groups, sizes = use.attribute("group", 1), x.shape[2:]
    kept = []
    for axis, size in zip(axes, sizes, strict=True):
        kept.append(tuple(map(int, _output_range(use, axis, size))))  # type: ignore[arg-type]
    room = [axis.stride * size + axis.span + sum(part) for axis, size, part in zip(axes, sizes, kept, strict=True)]
    result = np.zeros((len(x), groups, weight.shape[1], *room))
    x = x.reshape(len(x), groups, -1, *sizes)
    for number, place in enumerate(product(*(range(axis.kernel) for axis in axes))):
        element = weight.reshape(*weight.shape[:2], -1)[..., number].reshape(groups, -1, weight.shape[1])
        reached = []
        for at, axis, size in zip(place, axes, sizes, strict=True):
            offset = at * axis.dilation
            reached.append(slice(offset, offset + size * axis.stride, axis.stride))
        result[:, :, :, *reached] += np.einsum("ngc...,gcm->ngm...", x, element)
    result = result.reshape(len(x), -1, *room)[:, :, *(slice(start, start + length) for start, length in kept)]
    bias = use.operand(2)
    return result if bias is None else np.asarray(result + bias.reshape(-1, *[1] * len(axes)))


def _output_range(use: NodeWithInputs, axis: WindowAxis, size: Amount) -> tuple[Amount, Amount]:
    """Return the start and the length of the node's output within the unpadded ConvTranspose result, on one axis.

    `size` is the input's size on that axis. Raises `NotCoveredError` if the ONNX specification does not settle the
    range.
    """
    rank = use.x.ndim - 2
    place = axis.number - 2
    extra = (use.attribute("output_padding") or [0] * rank)[place] + axis.span - axis.stride
    whole = size * axis.stride + extra
    if not (axis.is_same or use.attribute("output_shape")):
        return axis.before, whole - (axis.before + axis.after)

    seen = use.x.shape[axis.number]
    wanted = use.attribute("output_shape", [])[-rank:]
    is_too_long = (wanted[place] if wanted else seen * axis.stride) > seen * axis.stride + extra
    # Opset 11 changed which side gets the odd padding element. A longer output would need negative pads, which the
    # specification does not define.
    if use.opset < FIRST_OPSET or is_too_long:
        raise NotCoveredError
    if wanted:
        return axis.split(whole - wanted[place])[0], wanted[place]
    return axis.split(extra)[0], size * axis.stride
