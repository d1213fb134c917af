"""Rewrites ReverseSequence as a GatherElements along the time axis.

    ReverseSequence(x, lengths)  ->  GatherElements(x, t < length ? length - 1 - t : t), for each time step t

Some kernels leave the output for a sequence of length 0 unwritten, when they should copy the input.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = ("ReverseSequence",)


def covers(node: NodeProto) -> bool:
    """Return True if the node has both inputs, and its batch and time axes are 0 and 1 in either order."""
    axes = {attribute(node, "batch_axis", 1), attribute(node, "time_axis", 0)}
    return axes == {0, 1} and len(node.input) == 2 and all(node.input)


def lower(use: NodeWithInputs, x: Tensor, lengths: Tensor) -> Tensor:
    """Build a ReverseSequence's result by gathering each time step from its mirrored position.

    Raises `NotCoveredError` if the lengths do not fit the input's shape.
    """
    time_axis = use.attribute("time_axis", 0)
    seen = np.asarray(use.operands[1])
    if use.x.ndim < 2 or seen.shape != (use.x.shape[1 - time_axis],):
        raise NotCoveredError
    if seen.min() < 0 or seen.max() > use.x.shape[time_axis]:
        raise NotCoveredError

    def along(vector: Tensor, axis: int) -> Tensor:
        return vector.op("Reshape", [-1 if other == axis else 1 for other in range(use.x.ndim)])

    times = along(x.size(time_axis).range(), time_axis)
    ends = along(lengths.to(np.float32), 1 - time_axis)
    sources = times + times.is_below(ends) * (ends - 1 - 2 * times)
    return x.op("GatherElements", sources.ints().op("Expand", x.op("Shape")), axis=time_axis)


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the ReverseSequence in numpy, one sequence at a time."""
    result = use.x.copy()
    rows = np.moveaxis(result, use.attribute("batch_axis", 1), 0)
    for row, length in zip(rows, np.asarray(use.operands[1]), strict=True):
        row[:length] = row[:length][::-1].copy()
    return result
