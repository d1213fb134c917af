"""ReverseSequence. Some kernels leave a row of length 0 unwritten, where they should copy it.

ReverseSequence(x, lengths)  ->  GatherElements(x, t < length ? length - 1 - t : t), along the time axis
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NotCoveredError, Use, attribute

OPERATORS = ("ReverseSequence",)


def covers(node: NodeProto) -> bool:
    axes = {attribute(node, "batch_axis", 1), attribute(node, "time_axis", 0)}
    return axes == {0, 1} and len(node.input) == 2 and all(node.input)


def lower(use: Use, x: Tensor, lengths: Tensor) -> Tensor:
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


def independent_result(use: Use) -> Array | None:
    result = use.x.copy()
    rows = np.moveaxis(result, use.attribute("batch_axis", 1), 0)
    for row, length in zip(rows, np.asarray(use.operands[1]), strict=True):
        row[:length] = row[:length][::-1].copy()
    return result
