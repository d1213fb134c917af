"""What each operator demands of the sizes of its inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.graph.walk import Array

Shape = Sequence[int | None]
"""None stands for a size that is not known."""
OperandAxis = tuple[int, int]
"""One of a node's inputs, and one of its axes."""

_BROADCASTING = frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual LayerNormalization Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu RMSNormalization Sub Sum Where Xor".split()
)


class Relation(Enum):
    """How the two sizes of a demand must relate."""

    EQUAL = auto()
    BROADCAST = auto()
    """Equal, or one of the two is 1."""
    LOOKUP = auto()
    """The first counts the rows that are read, and the second those that there are."""
    SLICE = auto()
    """Like a lookup, but too long a slice is cut short and only fails later."""


@dataclass(frozen=True)
class Demand:
    """Two sizes that must fit each other."""

    relation: Relation
    left: int | None
    right: int | None
    place: OperandAxis | None = None
    """Where the right one is, if it is the size of an axis."""

    @property
    def is_bound(self) -> bool:
        """Whether the right size is only an upper bound on the left one."""
        return self.relation in (Relation.LOOKUP, Relation.SLICE)

    @property
    def is_met(self) -> bool:
        """Whether the sizes fit. A size that is not known fits any other."""
        if self.left is None or self.right is None:
            return True
        if self.is_bound:
            return self.left <= self.right
        if self.relation is Relation.BROADCAST and 1 in (self.left, self.right):
            return True
        return self.left == self.right


@dataclass(frozen=True)
class Operands:
    """A node, with what is known of each of its inputs."""

    node: NodeProto
    shapes: Sequence[Shape | None]
    values: Sequence[Array | None]

    def shape(self, slot: int) -> Shape:
        """The shape of an input. Empty if its rank is not known."""
        if slot >= len(self.shapes):
            return ()
        return self.shapes[slot] or ()

    def size(self, slot: int, axis: int) -> int | None:
        """The size of an axis of an input, if it is known."""
        shape = self.shape(slot)
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def value(self, slot: int) -> Array | None:
        """The value of an input, if it is known."""
        return self.values[slot] if slot < len(self.values) else None

    def integers(self, slot: int) -> list[int]:
        """The value of an input as a flat list. Empty if it is not known."""
        value = self.value(slot)
        return [] if value is None else [int(number) for number in value.flat]

    def pair(self, left: OperandAxis, right: OperandAxis, relation: Relation = Relation.EQUAL) -> Demand:
        """The demand that two axes fit each other."""
        return Demand(relation, self.size(*left), self.size(*right), right)


def of(operands: Operands) -> Iterator[Demand]:
    """What a node demands of its inputs.

    The order depends on ranks alone, so that the demands of two samples can be held side by side.
    """
    operator = operands.node.op_type
    if operator in _BROADCASTING:
        yield from _broadcast(operands)
    elif operator in _BY_OPERATOR:
        yield from _BY_OPERATOR[operator](operands)


def _broadcast(operands: Operands, skipped: int = 0) -> Iterator[Demand]:
    """Every two inputs must broadcast, except on the last `skipped` axes."""
    for right in range(len(operands.shapes)):
        for left in range(right):
            rank = min(len(operands.shape(left)), len(operands.shape(right)))
            for axis in range(-rank, -skipped):
                yield operands.pair((left, axis), (right, axis), Relation.BROADCAST)


def _concat(operands: Operands) -> Iterator[Demand]:
    rank = len(operands.shape(0))
    joined = walk.attribute(operands.node, "axis", 0)
    for slot in range(1, len(operands.shapes)):
        for axis in range(rank):
            if joined not in (axis, axis - rank):
                yield operands.pair((0, axis), (slot, axis))


def _matmul(operands: Operands) -> Iterator[Demand]:
    inner = -2 if len(operands.shape(1)) > 1 else -1
    yield operands.pair((0, -1), (1, inner))
    yield from _broadcast(operands, skipped=2)


def _gemm(operands: Operands) -> Iterator[Demand]:
    rows = walk.attribute(operands.node, "transA", 0)
    inner = walk.attribute(operands.node, "transB", 0)
    yield operands.pair((0, 1 - rows), (1, inner))
    yield operands.pair((0, rows), (2, -2), Relation.BROADCAST)
    yield operands.pair((1, 1 - inner), (2, -1), Relation.BROADCAST)


def _einsum(operands: Operands) -> Iterator[Demand]:
    equation = walk.attribute(operands.node, "equation", b"").decode(errors="replace")
    terms = equation.replace(" ", "").split("->")[0].split(",")
    first: dict[str, OperandAxis] = {}
    for slot, term in enumerate(terms):
        front, _, back = term.partition("...")
        for axis, letter in (*enumerate(front), *enumerate(back, -len(back))):
            if letter in first:
                yield operands.pair(first[letter], (slot, axis), Relation.BROADCAST)
            first.setdefault(letter, (slot, axis))


def _conv(operands: Operands) -> Iterator[Demand]:
    if (channels := operands.size(1, 1)) is not None:
        groups = walk.attribute(operands.node, "group", 1)
        yield Demand(Relation.EQUAL, channels * groups, operands.size(0, 1), (0, 1))


def _per_channel(operands: Operands) -> Iterator[Demand]:
    yield operands.pair((1, 0), (0, 1))


def _recurrent(operands: Operands) -> Iterator[Demand]:
    batch = 1 - walk.attribute(operands.node, "layout", 0)
    yield operands.pair((1, 2), (0, 2))
    for place in ((4, 0), (5, batch), (6, batch)):  # the lengths and the two states
        yield operands.pair((0, batch), place)
    for state in (5, 6):
        yield operands.pair((1, 0), (state, 1 - batch))  # the directions
        yield operands.pair((2, 2), (state, 2))


def _same_batch(operands: Operands) -> Iterator[Demand]:
    yield operands.pair((0, 0), (1, 0))


def _expand(operands: Operands) -> Iterator[Demand]:
    target = operands.integers(1)
    for axis in range(-min(len(target), len(operands.shape(0))), 0):
        yield Demand(Relation.BROADCAST, target[axis], operands.size(0, axis), (0, axis))


def _reshape(operands: Operands) -> Iterator[Demand]:
    target: list[int | None] = list(operands.integers(1))
    if not walk.attribute(operands.node, "allowzero", 0):
        target = [operands.size(0, axis) if size == 0 else size for axis, size in enumerate(target)]
    if target and -1 not in target and operands.shapes[0] is not None:
        yield Demand(Relation.EQUAL, elements(target), elements(operands.shape(0)))


def _gather(operands: Operands) -> Iterator[Demand]:
    if (ids := operands.value(1)) is not None and ids.size:
        needed = max(int(ids.max()) + 1, -int(ids.min()))
        yield Demand(Relation.LOOKUP, needed, operands.size(0, walk.attribute(operands.node, "axis", 0)))


def _scatter_elements(operands: Operands) -> Iterator[Demand]:
    for axis in range(len(operands.shape(1))):
        yield operands.pair((1, axis), (2, axis))


def _scatter_nd(operands: Operands) -> Iterator[Demand]:
    leading = len(operands.shape(1)) - 1
    for axis in range(leading):
        yield operands.pair((1, axis), (2, axis))
    for axis in range(leading - len(operands.shape(2)), 0):
        yield operands.pair((0, axis), (2, axis))


def _gather_nd(operands: Operands) -> Iterator[Demand]:
    for axis in range(walk.attribute(operands.node, "batch_dims", 0)):
        yield operands.pair((0, axis), (1, axis))


def _slice(operands: Operands) -> Iterator[Demand]:
    starts = operands.integers(1)
    ends = operands.integers(2)
    axes = operands.integers(3) or range(len(starts))
    for start, end, axis in zip(starts, ends, axes, strict=False):
        reach = -start if start < 0 else end
        yield Demand(Relation.SLICE, reach, operands.size(0, axis))


def elements(shape: Shape) -> int | None:
    """How many a tensor of this shape has, if that is known."""
    known = [size for size in shape if size is not None]
    return math.prod(known) if len(known) == len(shape) else None


_BY_OPERATOR: dict[str, Callable[[Operands], Iterator[Demand]]] = {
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
