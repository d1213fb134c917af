"""Writes a few new nodes, each named after its place."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper


class Builder:
    """Constants are nodes, not initializers, so that the result may go into a function as well."""

    def __init__(self, prefix: str, opset: int) -> None:
        self.prefix, self.opset = prefix, opset
        self.nodes: list[NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """The name of the new node, which is also that of its output."""
        name = f"{self.prefix}/{len(self.nodes)}_{op}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def ints(self, value: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def on_first_axis(self, op: str, source: str) -> str:
        """Squeeze or Unsqueeze, whose axes became an input in opset 13."""
        return self.add(op, source, self.ints([0])) if self.opset >= 13 else self.add(op, source, axes=[0])

    def ending_in(self, result: str) -> list[NodeProto]:
        self.nodes[-1].output[0] = result
        return self.nodes
