"""Rewrites GridSample with simpler operators, in every interpolation mode and padding mode.

GridSample(x, grid)  ->  the sum, over the neighbours n of each point, of GatherElements(x, n) * weight(n)
"""

from collections.abc import Hashable
from itertools import product

from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute
from ortcheck.rules.lowerings._interpolation import cubic_weights, is_inside, linear_weights

OPERATORS = ("GridSample",)
_CUBIC_COEFFICIENT = -0.75  # the value that PyTorch and ONNX use for GridSample


def covers(node: NodeProto) -> bool:
    """Return True if the GridSample has both inputs, a known `mode` and a known `padding_mode`."""
    has_mode = attribute(node, "mode", "linear") in ("nearest", "linear", "bilinear", "cubic", "bicubic")
    has_padding = attribute(node, "padding_mode", "zeros") in ("zeros", "border", "reflection")
    return len(node.input) == 2 and all(node.input) and has_mode and has_padding


def grouping_key(use: NodeWithInputs) -> Hashable:
    """Return whether any grid point lies outside the input, as the key for grouping similar uses."""
    grid = use.operand(1)
    return grid is not None and bool(abs(grid).max() > 1)


def lower(use: NodeWithInputs, x: Tensor, grid: Tensor) -> Tensor:
    """Build a GridSample's result as a weighted sum of the input elements around each grid point."""
    rank = use.x.ndim - 2
    if use.x.dtype.kind != "f":
        raise NotCoveredError
    sizes = [x.size(2 + axis) for axis in range(rank)]
    points = grid.op("Reshape", [0, 1, -1, rank])
    neighbours = []
    for axis, size in enumerate(sizes):  # a grid lists its coordinates in reverse axis order: x, y, z
        along = points.op("Gather", Tensor(x.build, x.build.ints(rank - 1 - axis)), axis=3)
        neighbours.append(_neighbours(use, along, size))

    flat = x.op("Reshape", [0, 0, -1])
    every_channel = x.vector([1, x.size(1), 1])
    terms = []
    for corner in product(*neighbours):
        (index, weight), *others = corner
        for (place, factor), size in zip(others, sizes[1:], strict=True):
            index, weight = index * size + place, weight * factor
        terms.append(flat.op("GatherElements", index.ints().op("Expand", every_channel), axis=2) * weight)
    shape = x.vector([x.size(0), x.size(1), *(grid.size(1 + axis) for axis in range(rank))])
    return terms[0].op("Sum", *terms[1:]).op("Reshape", shape)


def _neighbours(use: NodeWithInputs, along: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return (index, weight) pairs for the input elements that each grid point is interpolated from, on one axis.

    `along` holds the grid's normalized coordinates for that axis, and `size` is the input's size on that axis.
    """
    mode = use.attribute("mode", "linear").removeprefix("bi")
    if use.attribute("align_corners", 0):
        points = (along + 1) / 2 * (size - 1)
    else:
        points = ((along + 1) * size - 1) / 2
    if mode != "cubic":  # cubic mode applies the padding to each neighbour only, not to the point itself
        points = _padded(use, points, size)
    if mode == "nearest":
        found = [((points + use.nudge).op("Round"), points.constant(1))]
    else:
        offsets = (-1, 0, 1, 2) if mode == "cubic" else (0, 1)
        places = [points.op("Floor") + offset for offset in offsets]
        distances = [abs(place - points) for place in places]
        if mode == "cubic":
            weights = [cubic_weights(distance, _CUBIC_COEFFICIENT) for distance in distances]
        else:
            weights = [linear_weights(distance) for distance in distances]
        found = [(_padded(use, place, size), weight) for place, weight in zip(places, weights, strict=True)]
    return [(place.clip(0, size - 1), weight * is_inside(place, size)) for place, weight in found]


def _padded(use: NodeWithInputs, points: Tensor, size: Tensor) -> Tensor:
    """Move out-of-range coordinates into the input as `padding_mode` specifies. Mode "zeros" leaves them unchanged."""
    mode = use.attribute("padding_mode", "zeros")
    if mode == "reflection":  # reflect at the border elements' centres with align_corners, else at their edges
        start = 0 if use.attribute("align_corners", 0) else -0.5
        length = size - (1 + 2 * start)
        points = length - abs((points - start) % (2 * length).op("Max", 1) - length) + start
    return points if mode == "zeros" else points.clip(0, size - 1)
