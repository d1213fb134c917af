"""Rewrites a ScatterND that has a reduction as a ScatterElements on the flattened data.

    ScatterND(x, indices, updates)  ->  Reshape(ScatterElements(x as [places, rest], place numbers, updates), Shape(x))

ScatterND divides its updates among threads, which collide where indices repeat. ScatterElements does not.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = ("ScatterND",)


def covers(node: NodeProto) -> bool:
    """Return True if the node has a reduction. Without one, ONNX forbids repeated indices."""
    return len(node.input) == 3 and attribute(node, "reduction", "none") != "none"


def is_risky(node: NodeProto) -> bool:
    """Return False: the kernel is correct on one thread, so this lowering only repairs a race."""
    return False


def lower(use: NodeWithInputs, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Build a ScatterND's result by numbering the indexed places, and scattering whole rows to those numbers."""
    seen = np.asarray(use.operands[1])
    if not seen.ndim or not 0 < seen.shape[-1] <= use.x.ndim:
        raise NotCoveredError
    depth = seen.shape[-1]
    shape = x.op("Shape")
    coordinates = indices.op("Flatten", axis=seen.ndim - 1)

    place = None
    for axis in range(depth):
        size = shape.op("Slice", [axis], [axis + 1])
        # Gather turns a negative index into its positive equivalent, and rejects one that is out of range.
        valid = x.scalar(0).op("Range", shape.op("Gather", x.scalar(axis)), x.scalar(1))
        coordinate = valid.op("Gather", coordinates.op("Slice", [axis], [axis + 1], [1]))
        place = coordinate if place is None else place * size + coordinate
    assert place is not None

    rows = updates.op("Flatten", axis=seen.ndim - 1)
    places = place.op("Expand", rows.op("Shape"))
    result = x.op("Flatten", axis=depth).op("ScatterElements", places, rows, reduction=use.attribute("reduction"))
    return result.op("Reshape", shape, allowzero=1)
