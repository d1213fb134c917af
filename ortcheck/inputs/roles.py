"""Infers what each model input is for, such as token ids or a mask, from how the graph uses it.

The role decides which values are generated for the input. The input's name is used as a further hint.
"""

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
    """The kind of information that a model input holds, which decides the values that suit it."""

    DATA = auto()
    IDS = auto()
    """Indices into a table, such as token ids."""
    POSITIONS = auto()
    MASK = auto()
    LENGTH = auto()
    """The unpadded length of each row of another input."""
    CHOICE = auto()
    """A switch or a count, for which only a few values matter."""
    SHAPE = auto()
    """The target shape of a Reshape."""
    SETTING = auto()
    """A scale factor near 1, such as a speed or a temperature."""


@dataclass(frozen=True)
class Role:
    """The purpose of one input, and the values that the graph allows in it."""

    purpose: Purpose
    limit: int | None = None
    """The exclusive upper bound on ids or positions, if it is known."""
    choices: tuple[object, ...] = ()
    """The values to try for a switch, or the keys of the label encoders that consume the input."""

    @property
    def is_vocabulary(self) -> bool:
        """Whether the input holds ids into a table of fixed size with more than two rows, as token ids do."""
        return self.purpose is Purpose.IDS and (self.limit or 0) > _ROWS_OF_UNKNOWN_TABLE

    def __str__(self) -> str:
        text = self.purpose.name.lower()
        if self.limit:
            text += f" below {self.limit}"
        if self.purpose is Purpose.CHOICE:
            text += f" among {self.choices}"
        return text


# The operators that typically lie between an attention mask and its Softmax.
_MASKING = REARRANGING | {"Add", "And", "Equal", "Mul", "Not", "Sub", "Where"}
_COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# For each lookup operator, a map from the index of an input with ids to the index of the input with their table.
_LOOKUPS = {
    "Gather": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "GatherElements": {1: 0},
    "ScatterElements": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4},
}
_ROWS_OF_UNKNOWN_TABLE = 2  # a table of unknown size gets only the ids 0 and 1
_MAX_ELEMENTS_OF_SETTING = 4  # enough for the scales of a 4-D Resize
_MASKING_FACTOR = -1000  # a factor at or below this marks an additive mask, as in (1 - mask) * -10000
READ_AS_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}  # operator and input index
COUNTS = (3, 2, 1, 5)
"""The values to try for an integer scalar with no other role, such as the trip count of a Loop."""


def role_of(usage: Usage, name: str) -> Role:
    """Infer the role of a model input from its type, its name and the nodes that consume it."""
    declared = usage.model.index.inputs[name].type
    if not declared.HasField("tensor_type"):
        return Role(Purpose.DATA)
    dtype_kind = shapes.dtype(declared).kind
    if dtype_kind == "O":
        return Role(Purpose.DATA, choices=_vocabulary(usage, name))

    # An input of unknown rank is treated as a matrix, and a dynamic axis as a long one.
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
    """Return True if the model input is a mask, judging by how the graph uses it and otherwise by its name.

    The name is needed where the graph treats both alike, as when an image and its mask go into one Concat.
    """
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
    """Return True if input `slot` of the node is the data input of a Conv, Gemm or MatMul with constant weights.

    A Conv with one input channel does not count, because it may just smooth or downsample a mask.
    """
    if slot or node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in usage.model.index.constant:
        return False
    return node.op_type != "Conv" or usage.dims(node.input[1])[1:2] != [1]


def _integer_role(usage: Usage, name: str, rank: int, size: int) -> Role:
    """Infer the role of an integer input that has the given rank and number of elements."""
    uses = {(node.op_type, slot) for node, slot in usage.uses(name)}
    limit = min(_table_sizes(usage, name), default=None)
    if re.search(r"position|^pos(_|$)", name.lower()):
        return Role(Purpose.POSITIONS, limit)
    if limit:
        return Role(Purpose.IDS, limit)
    if ("Reshape", 1) in uses:
        return Role(Purpose.SHAPE)
    if rank <= 1 and (uses & READ_AS_LENGTHS or "len" in name.lower() or _is_compared_with_range(usage, name)):
        return Role(Purpose.LENGTH)
    if rank >= 2 and any(node.op_type == "Softmax" for node, _ in usage.uses(name, _MASKING)):
        return Role(Purpose.MASK)
    if size == 1:  # a count, such as the trip count of a Loop
        return Role(Purpose.CHOICE, choices=COUNTS)
    return Role(Purpose.DATA, choices=_vocabulary(usage, name))


def _table_sizes(usage: Usage, name: str) -> Iterator[int]:
    """Yield the number of rows of each table that the input indexes, and the depth of each one-hot encoding of it."""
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
    """Yield the operator type and the other operand's name for each comparison node that consumes the input."""
    for node, slot in usage.uses(name):
        if node.op_type in _COMPARING:
            yield node.op_type, node.input[1 - slot]


def _choices(usage: Usage, name: str, dtype_kind: str) -> tuple[object, ...]:
    """Return values for a scalar input that make each of its comparisons with a constant both true and false.

    A boolean input gets True and False. For other types, the result is empty if there is no such comparison.
    """
    if dtype_kind == "b":
        return True, False
    found: list[float] = []
    for operator, operand in _comparisons(usage, name):
        other = usage.value(operand)
        if other is None or other.size != 1 or other.dtype.kind not in "iuf":
            continue
        threshold = other.item()
        if operator == "Equal":
            # Such a switch is usually a sample rate, so half the value is a plausible alternative.
            unequal = threshold // 2 if threshold >= 2 else 1 - threshold
            found += [threshold, unequal]
        else:
            found += [threshold + 1, threshold, threshold - 1, threshold + 3]
    if dtype_kind == "u":
        found = [value for value in found if value >= 0]
    return tuple(dict.fromkeys(found))


def _vocabulary(usage: Usage, name: str) -> tuple[object, ...]:
    """Return the keys of the LabelEncoder and similar nodes that consume the input, or an empty tuple."""
    keys = []
    for node, _ in usage.uses(name):
        for attribute in ("keys_strings", "cats_strings", "keys_int64s"):
            keys += walk.attribute(node, attribute, [])
    return tuple(key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys)


def _is_compared_with_range(usage: Usage, name: str) -> bool:
    """Return True if the input is compared with the output of a Range, which is how lengths become a mask."""
    for _, operand in _comparisons(usage, name):
        producer = usage.producer(operand)
        while producer and producer.op_type in REARRANGING:
            producer = usage.producer(producer.input[0])
        if producer and producer.op_type == "Range":
            return True
    return False


def _is_setting(usage: Usage, name: str, size: int) -> bool:
    """Return True if a small float input is a scale factor or similar, judging by its consumers or its name."""
    uses = {(node.op_type, slot) for node, slot in usage.uses(name)}
    if uses & {("Resize", 2), ("Upsample", 1), ("Range", 2), ("QuantizeLinear", 1)}:
        return True
    if re.search(r"speed|scale|temperature|rate|noise|thresh|alpha|sigma", name.lower()):
        return True
    return size == 1 and bool(uses & {("Div", 1), ("Pow", 1), ("Dropout", 1)})
