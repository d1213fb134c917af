"""Build ONNX nodes with Python arithmetic: `(x - mean) / spread` appends a Sub and a Div."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from ortcheck.graph.build import Builder

_FIRST_WITH_SUMMED_AXES_AS_INPUT = 13  # from this opset, ReduceSum takes `axes` as an input
_TO_THE_END = 2**62  # a Slice end that is past the end of any axis


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic tensor whose methods and operators append nodes to the builder `build`.

    A Python number used as an operand becomes a float32 constant. Sizes and indices are also computed in float32 until
    `ints` casts them, because only floats have Floor, Min and Max kernels in every release.
    """

    build: Builder
    name: str

    def op(self, operator: str, *others: "Tensor | float | list[int] | None", **attributes: Any) -> "Tensor":
        """Append a node with this tensor as its first input and `others` as the rest, and return its output.

        A list becomes an int64 constant, a number becomes a float32 constant, and None is skipped.
        """
        operands = [self._name_of(other) for other in others if other is not None]
        return Tensor(self.build, self.build.add(operator, self.name, *operands, **attributes))

    def constant(self, value: "Tensor | float | Sequence[float]") -> "Tensor":
        """Return `value` as a float32 constant in the same graph, or unchanged if it is already a `Tensor`."""
        if isinstance(value, Tensor):
            return value
        return Tensor(self.build, self.build.floats(value, np.dtype(np.float32)))

    def scalar(self, value: int) -> "Tensor":
        """Return `value` as an int64 scalar in the same graph."""
        return Tensor(self.build, self.build.ints(value))

    def to(self, dtype: type) -> "Tensor":
        """Cast this tensor to a numpy dtype."""
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ints(self) -> "Tensor":
        """Cast this tensor to int64, for use as indices or sizes."""
        return self.to(np.int64)

    def item(self, position: int) -> "Tensor":
        """Return the element of this vector at `position`, as a float32 scalar."""
        return self.op("Gather", self.scalar(position)).to(np.float32)

    def size(self, axis: int) -> "Tensor":
        """Return the length of an axis, as a float32 scalar."""
        return self.op("Shape").item(axis)

    def range(self) -> "Tensor":
        """Return the vector 0, 1, 2, ... up to but excluding this scalar."""
        return self.constant(0).op("Range", self, 1)

    def clip(self, low: "Tensor | float", high: "Tensor | float") -> "Tensor":
        """Clamp this tensor between `low` and `high` using Max and Min, so the bounds may be computed tensors."""
        return self.op("Max", low).op("Min", high)

    def is_below(self, other: "Tensor | float") -> "Tensor":
        """Return a float32 tensor that is 1 where this tensor is less than `other`, and 0 elsewhere."""
        return self.op("Less", other).to(np.float32)

    def sum(self, axis: int) -> "Tensor":
        """Sum over `axis`, removing that axis from the result."""
        if self.build.opset >= _FIRST_WITH_SUMMED_AXES_AS_INPUT:
            return self.op("ReduceSum", [axis], keepdims=0)
        return self.op("ReduceSum", axes=[axis], keepdims=0)

    def mean(self, axes: list[int]) -> "Tensor":
        """Average over `axes`, keeping them in the result with length 1."""
        return Tensor(self.build, self.build.mean(self.name, axes))

    def largest(self, axes: list[int]) -> "Tensor":
        """Take the maximum over `axes`, keeping them in the result with length 1."""
        return Tensor(self.build, self.build.reduce("ReduceMax", self.name, axes))

    def with_first_axis(self) -> "Tensor":
        """Add an axis of length 1 in front."""
        return Tensor(self.build, self.build.on_first_axis("Unsqueeze", self.name))

    def padded(self, before: Sequence["Tensor | int"], after: Sequence["Tensor | int"], value: float = 0) -> "Tensor":
        """Pad the spatial axes (all but batch and channel) with `value`, by the amounts `before` and `after`."""
        amounts = [0, 0, *before, 0, 0, *after]
        if all(amount == 0 for amount in amounts):
            return self
        return self.op("Pad", self.vector(amounts), value)

    def cropped(self, axes: list[int], before: list[int], after: list[int], steps: list[int]) -> "Tensor":
        """Remove `before` elements from the start and `after` from the end of each axis, then stride by `steps`."""
        ends = [-amount or _TO_THE_END for amount in after]
        return self.op("Slice", before, ends, axes, steps)

    def vector(self, items: Sequence["Tensor | int"]) -> "Tensor":
        """Combine the scalars in `items` into one int64 vector in this tensor's graph."""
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
