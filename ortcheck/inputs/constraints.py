"""Lists the constraints that each operator puts on the sizes of its inputs.

A constraint relates two sizes. For example, MatMul requires that the last axis of its first input equal the inner axis
of its second input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.graph.walk import Array

Shape = Sequence[int | None]
"""The shape of a tensor, with None for each size that is not known."""
OperandAxis = tuple[int, int]
"""The index of one of a node's inputs, and an axis of that input."""

_BROADCASTING = frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual LayerNormalization Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu RMSNormalization Sub Sum Where Xor".split()
)


class Relation(Enum):
    """The way in which the two sizes of a constraint must be related."""

    EQUAL = auto()
    BROADCAST = auto()
    """The sizes are equal, or one of them is 1."""
    LOOKUP = auto()
    """The left size (the rows that the indices need) is at most the right size (the rows of the table)."""
    SLICE = auto()
    """The same bound as `LOOKUP`, but for a Slice, which truncates its result so that only a later node fails."""


@dataclass(frozen=True)
class SizeConstraint:
    """Two sizes that an operator requires to be compatible."""

    relation: Relation
    left: int | None
    right: int | None
    place: OperandAxis | None = None
    """The node input and axis that the right size comes from, or None if that is not recorded."""

    @property
    def is_bound(self) -> bool:
        """Whether the right size is only an upper bound on the left size."""
        return self.relation in (Relation.LOOKUP, Relation.SLICE)

    @property
    def is_met(self) -> bool:
        """Whether the two sizes are compatible. An unknown size is compatible with any other size."""
        if self.left is None or self.right is None:
            return True
        if self.is_bound:
            return self.left <= self.right
        if self.relation is Relation.BROADCAST and 1 in (self.left, self.right):
            return True
        return self.left == self.right


@dataclass(frozen=True)
class Operands:
    """A node, with the shape and value of each of its inputs where they are known."""

    node: NodeProto
    shapes: Sequence[Shape | None]
    values: Sequence[Array | None]

    def shape(self, slot: int) -> Shape:
        """Return the shape of the input at index `slot`. It is empty if the input is absent or its rank is unknown."""
        if slot >= len(self.shapes):
            return ()
        return self.shapes[slot] or ()

    def size(self, slot: int, axis: int) -> int | None:
        """Return the size of an axis of the input at index `slot`, or None if the size is unknown."""
        shape = self.shape(slot)
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def value(self, slot: int) -> Array | None:
        """Return the value of the input at index `slot`, or None if the value is unknown."""
        return self.values[slot] if slot < len(self.values) else None

    def integers(self, slot: int) -> list[int]:
        """Return the value of the input at index `slot` as a flat list of integers, which is empty if unknown."""
        value = self.value(slot)
        return [] if value is None else [int(number) for number in value.flat]

    def pair(self, left: OperandAxis, right: OperandAxis, relation: Relation = Relation.EQUAL) -> SizeConstraint:
        """Build the constraint that two axes of the node's inputs have the given relation."""
        return SizeConstraint(relation, self.size(*left), self.size(*right), right)


def of(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraints that a node puts on the sizes of its inputs.

    Their order depends only on the ranks of the inputs, so the constraints of two samples can be matched by position.
    """
    operator = operands.node.op_type
    if operator in _BROADCASTING:
        yield from _broadcast(operands)
    elif operator in _BY_OPERATOR:
        yield from _BY_OPERATOR[operator](operands)


def _broadcast(operands: Operands, skipped: int = 0) -> Iterator[SizeConstraint]:
    """Yield the constraints that every pair of inputs can be broadcast together, ignoring the last `skipped` axes."""
    for right in range(len(operands.shapes)):
        for left in range(right):
            rank = min(len(operands.shape(left)), len(operands.shape(right)))
            for axis in range(-rank, -skipped):
                yield operands.pair((left, axis), (right, axis), Relation.BROADCAST)


def _concat(operands: Operands) -> Iterator[SizeConstraint]:
    rank = len(operands.shape(0))
    joined = walk.attribute(operands.node, "axis", 0)
    for slot in range(1, len(operands.shapes)):
        for axis in range(rank):
            if joined not in (axis, axis - rank):
                yield operands.pair((0, axis), (slot, axis))


def _matmul(operands: Operands) -> Iterator[SizeConstraint]:
    inner = -2 if len(operands.shape(1)) > 1 else -1
    yield operands.pair((0, -1), (1, inner))
    yield from _broadcast(operands, skipped=2)


def _gemm(operands: Operands) -> Iterator[SizeConstraint]:
    rows = walk.attribute(operands.node, "transA", 0)
    inner = walk.attribute(operands.node, "transB", 0)
    yield operands.pair((0, 1 - rows), (1, inner))
    yield operands.pair((0, rows), (2, -2), Relation.BROADCAST)
    yield operands.pair((1, 1 - inner), (2, -1), Relation.BROADCAST)


def _einsum(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraints that all axes with the same letter in an Einsum equation can be broadcast together."""
    equation = walk.attribute(operands.node, "equation", b"").decode(errors="replace")
    terms = equation.replace(" ", "").split("->")[0].split(",")
    first: dict[str, OperandAxis] = {}
    for slot, term in enumerate(terms):
        front, _, back = term.partition("...")
        for axis, letter in (*enumerate(front), *enumerate(back, -len(back))):
            if letter in first:
                yield operands.pair(first[letter], (slot, axis), Relation.BROADCAST)
            first.setdefault(letter, (slot, axis))


def _conv(operands: Operands) -> Iterator[SizeConstraint]:
    if (channels := operands.size(1, 1)) is not None:
        groups = walk.attribute(operands.node, "group", 1)
        yield SizeConstraint(Relation.EQUAL, channels * groups, operands.size(0, 1), (0, 1))


def _per_channel(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraint that the first axis of input 1 (the weights or scale) equals the channels of input 0."""
    yield operands.pair((1, 0), (0, 1))


def _recurrent(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraints of an RNN, GRU or LSTM on its input size, batch size, directions and hidden size."""
    batch = 1 - walk.attribute(operands.node, "layout", 0)
    yield operands.pair((1, 2), (0, 2))
    for place in ((4, 0), (5, batch), (6, batch)):  # sequence_lens, initial_h and initial_c
        yield operands.pair((0, batch), place)
    for state in (5, 6):
        yield operands.pair((1, 0), (state, 1 - batch))  # the directions
        yield operands.pair((2, 2), (state, 2))  # the hidden size


def _same_batch(operands: Operands) -> Iterator[SizeConstraint]:
    yield operands.pair((0, 0), (1, 0))


def _expand(operands: Operands) -> Iterator[SizeConstraint]:
    target = operands.integers(1)
    for axis in range(-min(len(target), len(operands.shape(0))), 0):
        yield SizeConstraint(Relation.BROADCAST, target[axis], operands.size(0, axis), (0, axis))


def _reshape(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraint that a Reshape keeps the number of elements, if its target is known and has no -1."""
    target: list[int | None] = list(operands.integers(1))
    if not walk.attribute(operands.node, "allowzero", 0):
        target = [operands.size(0, axis) if size == 0 else size for axis, size in enumerate(target)]
    if target and -1 not in target and operands.shapes[0] is not None:
        yield SizeConstraint(Relation.EQUAL, elements(target), elements(operands.shape(0)))


def _gather(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraint that the gathered axis is long enough for every index, if the indices are known."""
    if (ids := operands.value(1)) is not None and ids.size:
        needed = max(int(ids.max()) + 1, -int(ids.min()))
        yield SizeConstraint(Relation.LOOKUP, needed, operands.size(0, walk.attribute(operands.node, "axis", 0)))


def _scatter_elements(operands: Operands) -> Iterator[SizeConstraint]:
    for axis in range(len(operands.shape(1))):
        yield operands.pair((1, axis), (2, axis))


def _scatter_nd(operands: Operands) -> Iterator[SizeConstraint]:
    leading = len(operands.shape(1)) - 1
    for axis in range(leading):
        yield operands.pair((1, axis), (2, axis))
    for axis in range(leading - len(operands.shape(2)), 0):
        yield operands.pair((0, axis), (2, axis))


def _gather_nd(operands: Operands) -> Iterator[SizeConstraint]:
    for axis in range(walk.attribute(operands.node, "batch_dims", 0)):
        yield operands.pair((0, axis), (1, axis))


def _slice(operands: Operands) -> Iterator[SizeConstraint]:
    """Yield the constraints that each sliced axis is long enough for the slice not to be truncated."""
    starts = operands.integers(1)
    ends = operands.integers(2)
    axes = operands.integers(3) or range(len(starts))
    for start, end, axis in zip(starts, ends, axes, strict=False):
        reach = -start if start < 0 else end
        yield SizeConstraint(Relation.SLICE, reach, operands.size(0, axis))


def elements(shape: Shape) -> int | None:
    """Return the number of elements in a tensor of this shape, or None if any size is unknown."""
    known = [size for size in shape if size is not None]
    return math.prod(known) if len(known) == len(shape) else None


_BY_OPERATOR: dict[str, Callable[[Operands], Iterator[SizeConstraint]]] = {
    "BatchNormalization": _per_channel,
    "Concat": _concat,
    "Conv": _conv,
    "ConvTranspose": _per_channel,
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _same_batch,
    "GRU": _recurrent,
    "InstanceNormalization": _per_channel,
    "LSTM": _recurrent,
    "MatMul": _matmul,
    "Reshape": _reshape,
    "RNN": _recurrent,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}
