"""Rewrites Resize with Gather and arithmetic, in nearest, linear and cubic mode.

    Resize(x, sizes)  ->  for each axis, the sum over the neighbours n of each point of Gather(x, n) * weight(n)

When the node has scales, the output size is computed in float32 and rounded down, as in ONNX Runtime's kernel.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import FIRST_OPSET, NodeWithInputs, NotCoveredError, attribute, by_onnx_reference
from ortcheck.rules.lowerings._interpolation import cubic_weights, is_inside, linear_weights

OPERATORS = ("Resize",)
_SCALES, _SIZES = 2, 3  # input positions
_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_MAX_ONNX_REFERENCE_ELEMENTS = 50_000  # `onnx.reference` computes the output one element at a time, which is slow


def covers(node: NodeProto) -> bool:
    """Return True if the Resize has known modes, and neither crops its input nor keeps the aspect ratio."""
    return (
        attribute(node, "mode", "nearest") in ("nearest", "linear", "cubic")
        and attribute(node, "nearest_mode", "floor") in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        and attribute(node, "coordinate_transformation_mode", "half_pixel") in _COORDINATES
        and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    )


def lower(use: NodeWithInputs, x: Tensor, *operands: Tensor | None) -> Tensor:
    """Build a Resize's result by interpolating along one axis at a time."""
    position = _SCALES if use.operand(_SCALES) is not None else _SIZES
    seen = use.operand(position)
    axes = [axis % use.x.ndim for axis in use.attribute("axes") or range(use.x.ndim)]
    if use.opset < FIRST_OPSET or use.x.dtype.kind != "f" or seen is None or seen.shape != (len(axes),):
        raise NotCoveredError
    if position == _SCALES and use.operand(_SIZES) is not None:  # ONNX allows only one of the two
        raise NotCoveredError
    given = operands[position - 1]
    assert given
    for place, axis in enumerate(axes):
        is_unchanged = seen[place] == (1 if position == _SCALES else use.x.shape[axis])
        # An unchanged batch or channel axis is assumed to stay unchanged. Other axes need a constant scale for that.
        if is_unchanged and (axis < 2 or (position == _SCALES and position in use.constants)):
            continue
        if position == _SCALES and not is_unchanged and int(seen[place] * use.x.shape[axis]) == use.x.shape[axis]:
            raise NotCoveredError  # rounding cancels the scale, and a kernel may then simply copy its input
        size = x.size(axis)
        if position == _SCALES:
            scale = given.item(place)
            new_size = (size * scale).op("Floor")
        else:
            new_size = given.item(place)
            scale = new_size / size
        points = _points(use, size, new_size, scale)
        if use.attribute("mode", "nearest") == "nearest":
            x = x.op("Gather", _nearest(use, points).clip(0, size - 1).ints(), axis=axis)
        else:
            x = _interpolated(use, x, axis, points, scale)
    return x


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the Resize with `onnx.reference`, or return None where that evaluator is too slow or unreliable.

    The evaluator is wrong for half_pixel_symmetric, and for a linear Resize that keeps the size.
    """
    if use.attribute("coordinate_transformation_mode") == "half_pixel_symmetric":
        return None
    scales, sizes = use.operand(_SCALES), use.operand(_SIZES)
    if scales is not None:
        elements = use.x.size * np.prod(scales)
    else:
        elements = np.prod(np.asarray(sizes)) * use.x.shape[0]
    result = by_onnx_reference(use) if elements <= _MAX_ONNX_REFERENCE_ELEMENTS else None
    return None if result is None or result.shape == use.x.shape else result


def _points(use: NodeWithInputs, size: Tensor, new_size: Tensor, scale: Tensor) -> Tensor:
    """Return the input coordinate of each output element on one axis, per `coordinate_transformation_mode`."""
    mode = use.attribute("coordinate_transformation_mode", "half_pixel")
    places = new_size.range()
    if mode == "asymmetric":
        return places / scale
    if mode == "align_corners":
        return places * (size - 1) / (new_size - 1).op("Max", 1)
    points = (places + 0.5) / scale - 0.5
    if mode == "half_pixel_symmetric":
        return points + size / 2 * (1 - new_size / (size * scale))
    return points * (1 - new_size.is_below(2)) if mode == "pytorch_half_pixel" else points


def _nearest(use: NodeWithInputs, points: Tensor) -> Tensor:
    """Round input coordinates to whole indices, as the node's `nearest_mode` specifies."""
    mode = use.attribute("nearest_mode", "round_prefer_floor")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return (points + use.nudge + shift).op("Ceil" if mode in ("ceil", "round_prefer_floor") else "Floor")


def _interpolated(use: NodeWithInputs, x: Tensor, axis: int, points: Tensor, scale: Tensor) -> Tensor:
    """Build the linear or cubic interpolation of `x` at the coordinates `points` along one axis.

    With `antialias`, the filter is widened by the factor by which the axis shrinks.
    """
    is_cubic = use.attribute("mode") == "cubic"
    size = x.size(axis)
    sharpness = scale.op("Min", 1) if use.attribute("antialias", 0) else x.constant(1)
    reach = (x.constant(2 if is_cubic else 1) / sharpness).op("Ceil")
    points = points.op("Reshape", [-1, 1])
    places = points.op("Floor") + 1 - reach + (2 * reach).range()  # a row for each point

    distance = abs(places - points) * sharpness
    weights = cubic_weights(distance, use.attribute("cubic_coeff_a", -0.75)) if is_cubic else linear_weights(distance)
    if use.attribute("exclude_outside", 0):
        weights = weights * is_inside(places, size)
    weights = weights / weights.sum(1).op("Reshape", [-1, 1])
    near = x.op("Gather", places.clip(0, size - 1).ints(), axis=axis)
    return (near * weights.op("Reshape", [0, 0] + [1] * (use.x.ndim - 1 - axis))).sum(axis + 1)
