"""Build short sequences of new ONNX nodes with automatically generated names."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

_FIRST_WITH_AXES_AS_INPUT = 13  # from this opset, Squeeze and Unsqueeze take `axes` as an input
_FIRST_WITH_REDUCED_AXES_AS_INPUT = 18  # from this opset, so do all Reduce operators


class Builder:
    """A list of the new nodes for one edit. Each node is named from `prefix`, its position and its operator.

    Constants are Constant nodes rather than initializers, so that the nodes can also go into a function body.
    """

    def __init__(self, prefix: str, opset: int) -> None:
        self.prefix = prefix
        self.opset = opset
        self.nodes: list[NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Append a node and return its name, which is also the name of its output."""
        name = f"{self.prefix}/{len(self.nodes)}_{op}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def ints(self, value: int | list[int]) -> str:
        """Append an int64 constant, and return its name."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def floats(self, value: Any, dtype: np.dtype[Any]) -> str:
        """Append a constant of the given dtype, and return its name."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def mean(self, source: str, axes: list[int]) -> str:
        """Append a ReduceMean over `axes` with keepdims=1, and return its output name."""
        return self.reduce("ReduceMean", source, axes)

    def reduce(self, op: str, source: str, axes: list[int]) -> str:
        """Append the reduction `op` over `axes` with keepdims=1, and return its output name.

        `axes` becomes an input or an attribute, as the opset requires. Do not use this for ReduceSum, which made that
        change at an earlier opset.
        """
        if self.opset >= _FIRST_WITH_REDUCED_AXES_AS_INPUT:
            return self.add(op, source, self.ints(axes))
        return self.add(op, source, axes=axes)

    def on_first_axis(self, op: str, source: str) -> str:
        """Append a Squeeze or Unsqueeze of axis 0 in the form that the opset requires, and return its output name."""
        if self.opset >= _FIRST_WITH_AXES_AS_INPUT:
            return self.add(op, source, self.ints([0]))
        return self.add(op, source, axes=[0])

    def ending_in(self, result: str) -> list[NodeProto]:
        """Rename the last node's output to `result`, and return all the nodes."""
        self.nodes[-1].output[0] = result
        return self.nodes
