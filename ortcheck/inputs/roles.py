"""Works out what each input means from how the graph uses it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.inputs.usage import REARRANGING, SMALL, Usage


class Purpose(Enum):
    """What an input is for, which decides the values that suit it."""

    DATA = auto()
    IDS = auto()
    """Rows of a table, such as tokens."""
    POSITIONS = auto()
    MASK = auto()
    LENGTH = auto()
    """The unpadded length of each row of another input."""
    CHOICE = auto()
    """A switch or a count, with a few values that matter."""
    SHAPE = auto()
    SETTING = auto()
    """A factor near 1, such as a speed or a temperature."""


@dataclass(frozen=True)
class Role:
    """The purpose of one input, and the values that the graph allows in it."""

    purpose: Purpose
    limit: int | None = None
    """Ids and positions stay below it."""
    choices: tuple[object, ...] = ()
    """The values of a switch, or the keys that the input is looked up in."""

    @property
    def is_vocabulary(self) -> bool:
        """Whether it holds ids into a table whose size the model fixes, as the tokens of a text are."""
        return self.purpose is Purpose.IDS and (self.limit or 0) > _ROWS_OF_UNKNOWN_TABLE

    def __str__(self) -> str:
        text = self.purpose.name.lower()
        if self.limit:
            text += f" below {self.limit}"
        if self.purpose is Purpose.CHOICE:
            text += f" among {self.choices}"
        return text


_MASKING = REARRANGING | {"Add", "And", "Equal", "Mul", "Not", "Sub", "Where"}
_COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# For each operator that looks rows up: which input holds the ids, and which their table.
_LOOKUPS = {
    "Gather": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "GatherElements": {1: 0},
    "ScatterElements": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4},
}
_ROWS_OF_UNKNOWN_TABLE = 2
_MAX_ELEMENTS_OF_SETTING = 4
_MASKING_FACTOR = -1000  # as in (1 - mask) * -10000
_READ_AS_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}
COUNTS = (3, 2, 1, 5)


def role_of(usage: Usage, name: str) -> Role:
    """What an input means, judged by its type, its name and the nodes that read it."""
    declared = usage.model.index.inputs[name].type
    if not declared.HasField("tensor_type"):
        return Role(Purpose.DATA)
    dtype_kind = shapes.dtype(declared).kind
    if dtype_kind == "O":
        return Role(Purpose.DATA, choices=_vocabulary(usage, name))

    # What is not declared counts as a matrix of many elements.
    dims = shapes.dims(declared)
    if dims is None:
        dims = [None, None]
    rank = len(dims)
    size = math.prod(dim if isinstance(dim, int) else SMALL for dim in dims)

    if size == 1:
        choices = _choices(usage, name, dtype_kind)
        if choices:
            return Role(Purpose.CHOICE, choices=choices)
    if rank and _is_mask(usage, name, dtype_kind, rank):
        return Role(Purpose.MASK)
    if dtype_kind in "iu":
        return _integer_role(usage, name, rank, size)
    if dtype_kind == "b":
        return Role(Purpose.MASK if rank >= 2 else Purpose.DATA)
    if size <= _MAX_ELEMENTS_OF_SETTING and _is_setting(usage, name, size):
        return Role(Purpose.SETTING)
    return Role(Purpose.DATA)


def _is_mask(usage: Usage, name: str, dtype_kind: str, rank: int) -> bool:
    """The name decides only where the graph does not, as for an image and its mask that go into one Concat."""
    if dtype_kind in "iu" and max(_table_sizes(usage, name), default=0) > _ROWS_OF_UNKNOWN_TABLE:
        return False
    if dtype_kind == "f":
        for node, slot in usage.uses(name, REARRANGING | {"Sub"}):
            factor = usage.value(node.input[1 - slot]) if node.op_type == "Mul" else None
            if rank >= 2 and factor is not None and factor.size == 1 and factor.item() <= _MASKING_FACTOR:
                return True
        if any(_mixes_features(usage, *use) for use in usage.uses(name, REARRANGING - {"Concat"})):
            return False
    return re.search("mask(?!ed)", name.lower()) is not None


def _mixes_features(usage: Usage, node: NodeProto, slot: int) -> bool:
    """Return True for a layer with stored weights. A Conv of one channel may just as well smooth or shrink a mask."""
    if slot or node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in usage.model.index.constant:
        return False
    return node.op_type != "Conv" or usage.dims(node.input[1])[1:2] != [1]


def _integer_role(usage: Usage, name: str, rank: int, size: int) -> Role:
    uses = {(node.op_type, slot) for node, slot in usage.uses(name)}
    limit = min(_table_sizes(usage, name), default=None)
    if re.search(r"position|^pos(_|$)", name.lower()):
        return Role(Purpose.POSITIONS, limit)
    if limit:
        return Role(Purpose.IDS, limit)
    if ("Reshape", 1) in uses:
        return Role(Purpose.SHAPE)
    if rank <= 1 and (uses & _READ_AS_LENGTHS or "len" in name.lower() or _bounds_a_range(usage, name)):
        return Role(Purpose.LENGTH)
    if rank >= 2 and any(node.op_type == "Softmax" for node, _ in usage.uses(name, _MASKING)):
        return Role(Purpose.MASK)
    if size == 1:  # a count, such as the trips of a Loop
        return Role(Purpose.CHOICE, choices=COUNTS)
    return Role(Purpose.DATA, choices=_vocabulary(usage, name))


def _table_sizes(usage: Usage, name: str) -> Iterator[int]:
    """The number of rows or classes in each table that the input indexes."""
    for node, slot in usage.uses(name):
        if slot in _LOOKUPS.get(node.op_type, ()):
            table = node.input[_LOOKUPS[node.op_type][slot]]
            dims = usage.dims(table)
            axis = walk.attribute(node, "gather_axis", walk.attribute(node, "axis", 0))
            rows = dims[axis] if -len(dims) <= axis < len(dims) else None
            yield rows if isinstance(rows, int) else _ROWS_OF_UNKNOWN_TABLE
        elif node.op_type in ("OneHot", "Equal"):
            other = usage.value(node.input[1 if slot == 0 else 0])
            if other is None:
                continue
            if node.op_type == "OneHot" and slot == 0:
                yield int(other.flat[0])
            elif other.size > 2 and np.array_equal(other.ravel(), np.arange(other.size)):
                yield other.size  # a one-hot that is written as a comparison with a range


def _comparisons(usage: Usage, name: str) -> Iterator[tuple[str, str]]:
    """The operator and the other operand of each comparison that the input goes into."""
    for node, slot in usage.uses(name):
        if node.op_type in _COMPARING:
            yield node.op_type, node.input[1 - slot]


def _choices(usage: Usage, name: str, dtype_kind: str) -> tuple[object, ...]:
    """Values on each side of the comparisons that a scalar goes into."""
    if dtype_kind == "b":
        return True, False
    found: list[float] = []
    for operator, operand in _comparisons(usage, name):
        other = usage.value(operand)
        if other is None or other.size != 1 or other.dtype.kind not in "iuf":
            continue
        pivot = other.item()
        if operator == "Equal":
            # Half, because such a switch is mostly a sample rate.
            unequal = pivot // 2 if pivot >= 2 else 1 - pivot
            found += [pivot, unequal]
        else:
            found += [pivot + 1, pivot, pivot - 1, pivot + 3]
    if dtype_kind == "u":
        found = [value for value in found if value >= 0]
    return tuple(dict.fromkeys(found))


def _vocabulary(usage: Usage, name: str) -> tuple[object, ...]:
    """The keys that label encoders look the input up in."""
    keys = []
    for node, _ in usage.uses(name):
        for attribute in ("keys_strings", "cats_strings", "keys_int64s"):
            keys += walk.attribute(node, attribute, [])
    return tuple(key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys)


def _bounds_a_range(usage: Usage, name: str) -> bool:
    """Whether the input is compared with a Range, which is how a mask is made of lengths."""
    for _, operand in _comparisons(usage, name):
        producer = usage.producer(operand)
        while producer and producer.op_type in REARRANGING:
            producer = usage.producer(producer.input[0])
        if producer and producer.op_type == "Range":
            return True
    return False


def _is_setting(usage: Usage, name: str, size: int) -> bool:
    uses = {(node.op_type, slot) for node, slot in usage.uses(name)}
    if uses & {("Resize", 2), ("Upsample", 1), ("Range", 2), ("QuantizeLinear", 1)}:
        return True
    if re.search(r"speed|scale|temperature|rate|noise|thresh|alpha|sigma", name.lower()):
        return True
    return size == 1 and bool(uses & {("Div", 1), ("Pow", 1), ("Dropout", 1)})
