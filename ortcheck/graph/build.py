"""Writes a few new nodes, each named after its place."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

_FIRST_WITH_AXES_AS_INPUT = 13  # the opset
_FIRST_WITH_REDUCED_AXES_AS_INPUT = 18


class Builder:
    """Collects the new nodes of one edit.

    Constants are nodes, not initializers, so that the result may go into a function as well.
    """

    def __init__(self, prefix: str, opset: int) -> None:
        self.prefix = prefix
        self.opset = opset
        self.nodes: list[NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Append a node. Returns its name, which is also that of its output."""
        name = f"{self.prefix}/{len(self.nodes)}_{op}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def ints(self, value: int | list[int]) -> str:
        """Append an int64 constant, and return its name."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def floats(self, value: Any, dtype: np.dtype[Any]) -> str:
        """Append a constant of this type, and return its name."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def mean(self, source: str, axes: list[int]) -> str:
        """Append a ReduceMean that keeps its axes."""
        return self.reduce("ReduceMean", source, axes)

    def reduce(self, op: str, source: str, axes: list[int]) -> str:
        """Append a reduction other than ReduceSum that keeps its axes, in the form that the opset wants."""
        if self.opset >= _FIRST_WITH_REDUCED_AXES_AS_INPUT:
            return self.add(op, source, self.ints(axes))
        return self.add(op, source, axes=axes)

    def on_first_axis(self, op: str, source: str) -> str:
        """Append a Squeeze or an Unsqueeze of axis 0, in the form that the opset wants."""
        if self.opset >= _FIRST_WITH_AXES_AS_INPUT:
            return self.add(op, source, self.ints([0]))
        return self.add(op, source, axes=[0])

    def ending_in(self, result: str) -> list[NodeProto]:
        """All the nodes, with the last one's output renamed to `result`."""
        self.nodes[-1].output[0] = result
        return self.nodes
