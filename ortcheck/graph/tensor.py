"""Writes new nodes as arithmetic: `(x - mean) / spread` appends a Sub and a Div."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from ortcheck.graph.build import Builder

_FIRST_WITH_SUMMED_AXES_AS_INPUT = 13  # the opset
_TO_THE_END = 2**62


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of the graph that `build` adds to. A number that meets one becomes a float32 constant.

    Sizes and indices are float32 too, until `ints`: only for floats has every release Floor, Min and Max.
    """

    build: Builder
    name: str

    def op(self, operator: str, *others: "Tensor | float | list[int] | None", **attributes: Any) -> "Tensor":
        """A node with this as its first operand. A list is an int64 constant, and None is left out."""
        operands = [self._name_of(other) for other in others if other is not None]
        return Tensor(self.build, self.build.add(operator, self.name, *operands, **attributes))

    def constant(self, value: "Tensor | float | Sequence[float]") -> "Tensor":
        """In the same graph."""
        if isinstance(value, Tensor):
            return value
        return Tensor(self.build, self.build.floats(value, np.dtype(np.float32)))

    def to(self, dtype: type) -> "Tensor":
        """Cast."""
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ints(self) -> "Tensor":
        """For use as indices or sizes."""
        return self.to(np.int64)

    def item(self, position: int) -> "Tensor":
        """One element of a vector, as a float scalar."""
        return self.op("Gather", Tensor(self.build, self.build.ints(position))).to(np.float32)

    def size(self, axis: int) -> "Tensor":
        """The length of an axis, as a float scalar."""
        return self.op("Shape").item(axis)

    def range(self) -> "Tensor":
        """From 0 up to this scalar."""
        return self.constant(0).op("Range", self, 1)

    def clip(self, low: "Tensor | float", high: "Tensor | float") -> "Tensor":
        """The bounds may be computed."""
        return self.op("Max", low).op("Min", high)

    def is_below(self, other: "Tensor | float") -> "Tensor":
        """1 where it is, and else 0."""
        return self.op("Less", other).to(np.float32)

    def sum(self, axis: int) -> "Tensor":
        """Without that axis."""
        if self.build.opset >= _FIRST_WITH_SUMMED_AXES_AS_INPUT:
            return self.op("ReduceSum", [axis], keepdims=0)
        return self.op("ReduceSum", axes=[axis], keepdims=0)

    def mean(self, axes: list[int]) -> "Tensor":
        """It keeps its axes."""
        return Tensor(self.build, self.build.mean(self.name, axes))

    def padded(self, before: Sequence["Tensor | int"], after: Sequence["Tensor | int"], value: float = 0) -> "Tensor":
        """On the axes after the batch and the channels."""
        amounts = [0, 0, *before, 0, 0, *after]
        if all(amount == 0 for amount in amounts):
            return self
        return self.op("Pad", self.vector(amounts), value)

    def cropped(self, axes: list[int], before: list[int], after: list[int], steps: list[int]) -> "Tensor":
        """Without so many elements at the start and at the end of each axis."""
        return self.op("Slice", before, [-amount or _TO_THE_END for amount in after], axes, steps)

    def vector(self, items: Sequence["Tensor | int"]) -> "Tensor":
        """These scalars as one int64 vector."""
        fixed = [item for item in items if isinstance(item, int)]
        if len(fixed) == len(items):
            return Tensor(self.build, self.build.ints(fixed))
        first, *others = (self.constant(item).op("Reshape", [1]) for item in items)
        return first.op("Concat", *others, axis=0).ints()

    def _name_of(self, other: "Tensor | float | list[int]") -> str:
        return self.build.ints(other) if isinstance(other, list) else self.constant(other).name

    def __add__(self, other: "Tensor | float") -> "Tensor":
        return self if other == 0 else self.op("Add", other)

    def __sub__(self, other: "Tensor | float") -> "Tensor":
        return self if other == 0 else self.op("Sub", other)

    def __rsub__(self, other: float) -> "Tensor":
        return self.constant(other) - self

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: "Tensor | float") -> "Tensor":
        return self if other == 1 else self.op("Div", other)

    def __floordiv__(self, other: "Tensor | float") -> "Tensor":
        return (self / other).op("Floor")

    def __mod__(self, other: "Tensor | float") -> "Tensor":
        return self - (self // other) * other

    def __abs__(self) -> "Tensor":
        return self.op("Abs")

    def __radd__(self, other: float) -> "Tensor":
        return self + other

    def __rmul__(self, other: float) -> "Tensor":
        return self * other
