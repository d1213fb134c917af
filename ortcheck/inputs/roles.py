"""Works out what each input means from how the graph uses it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from onnx import NodeProto, inliner

from ortcheck.graph import shapes, walk, weights
from ortcheck.graph.model import Model


class Kind(Enum):
    DATA = auto()
    IDS = auto()
    POSITIONS = auto()
    MASK = auto()
    LENGTH = auto()
    CHOICE = auto()
    SHAPE = auto()
    SETTING = auto()


@dataclass(frozen=True)
class Role:
    kind: Kind
    limit: int | None = None
    """Ids and positions stay below it."""
    choices: tuple[object, ...] = ()


REARRANGING = frozenset(
    "Cast Concat Expand Flatten Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze Gather Pad".split()
)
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
_SMALL = 1 << 12
COUNTS = (3, 2, 1, 5)


class Usage:
    """Who reads each tensor, in every scope and function."""

    def __init__(self, model: Model) -> None:
        self.model = model.derive(inliner.inline_local_functions(model.proto)) if model.proto.functions else model
        self._constants = walk.constants(self.model.proto)
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._producer: dict[str, NodeProto] = {}
        self._reached: dict[frozenset[str] | None, dict[str, set[str]]] = {}
        for node in walk.all_nodes(self.model.proto):
            self._producer |= dict.fromkeys(node.output, node)
            for slot, name in enumerate(node.input):
                self._readers[name].append((node, slot))

    def uses(self, name: str, through: Collection[str] = REARRANGING) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that read `name`, directly or after operators in `through`, and at which input."""
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                yield node, slot
                passes = node.op_type in through and (slot == 0 or node.op_type not in REARRANGING - {"Concat"})
                onward = list(node.output) if passes else []
                if node.op_type in ("Loop", "Scan"):
                    onward += [value.name for body in walk.subgraphs(node) for value in body.input[slot : slot + 1]]
                pending += [later for later in onward if later not in seen]
                seen.update(onward)

    def producer(self, name: str) -> NodeProto | None:
        return self._producer.get(name)

    def sources(self, name: str, through: Collection[str] | None = None) -> list[str]:
        """The numeric inputs whose values, and not just shapes, go into a tensor; by these operators, or by any."""
        key = None if through is None else frozenset(through)
        if key not in self._reached:
            self._reached[key] = {source: self._flow(source, through) for source in self._numeric_inputs()}
        return [source for source, reached in self._reached[key].items() if name in reached]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that is computed from them."""
        pending = list(names)
        found = set(pending)
        while pending:
            for node, _ in self._readers.get(pending.pop(), ()):
                pending += [later for later in node.output if later and later not in found]
                found.update(node.output)
        return found

    def _numeric_inputs(self) -> list[str]:
        types = {name: value.type for name, value in self.model.index.inputs.items()}
        tensors = [name for name in types if types[name].tensor_type.elem_type]
        return [name for name in tensors if shapes.dtype(types[name]).kind in "iubf"]

    def _flow(self, name: str, through: Collection[str] | None) -> set[str]:
        """The tensors that the values of `name` go into."""
        pending, found = [name], {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                if through is None:
                    passes = node.op_type not in ("Shape", "Size")
                else:
                    passes = node.op_type in through and (slot == 0 or node.op_type == "Concat")
                if passes:
                    pending += [later for later in node.output if later and later not in found]
                    found.update(filter(None, node.output))
        return found

    def dims(self, name: str) -> shapes.Dims:
        if name in self._constants:
            return list(self._constants[name].dims)
        return shapes.dims(self.model.types.get(name)) or []

    def value(self, name: str) -> walk.Array | None:
        """The tensor's value, if it is a small constant."""
        if (tensor := self._constants.get(name)) is not None:
            return weights.array(tensor, self.model.folder) if math.prod(tensor.dims) <= _SMALL else None
        node = self._producer.get(name)
        return self.value(node.input[0]) if node and node.op_type in ("Cast", "Identity", "Unsqueeze") else None

    def role(self, name: str) -> Role:
        declared = self.model.index.inputs[name].type
        dims = shapes.dims(declared)
        if not declared.HasField("tensor_type"):
            return Role(Kind.DATA)
        kind, rank = shapes.dtype(declared).kind, 2 if dims is None else len(dims)
        size = math.prod(d if isinstance(d, int) else _SMALL for d in dims) if dims is not None else _SMALL
        if kind == "O":
            return Role(Kind.DATA, choices=self._vocabulary(name))
        if size == 1 and (choices := (True, False) if kind == "b" else self._choices(name, kind)):
            return Role(Kind.CHOICE, choices=choices)
        if rank and "mask" in name.lower():
            return Role(Kind.MASK)
        if kind in "iu":
            return self._integer_role(name, rank, size)
        if kind == "b":
            return Role(Kind.MASK if rank >= 2 else Kind.DATA)
        return Role(Kind.SETTING if size <= 4 and self._is_setting(name, size) else Kind.DATA)

    def _integer_role(self, name: str, rank: int, size: int) -> Role:
        uses = [(node.op_type, slot) for node, slot in self.uses(name)]
        limit = min(self._limits(name), default=None)
        if re.search(r"position|^pos(_|$)", name.lower()):
            return Role(Kind.POSITIONS, limit)
        if limit:
            return Role(Kind.IDS, limit)
        if ("Reshape", 1) in uses:
            return Role(Kind.SHAPE)
        recurrent = any(op in ("LSTM", "GRU", "RNN") and slot == 4 for op, slot in uses)
        if rank <= 1 and (recurrent or "len" in name.lower() or self._bounds_a_range(name)):
            return Role(Kind.LENGTH)
        if rank >= 2 and any(node.op_type == "Softmax" for node, _ in self.uses(name, _MASKING)):
            return Role(Kind.MASK)
        if size == 1:  # a count, such as the trips of a Loop
            return Role(Kind.CHOICE, choices=COUNTS)
        return Role(Kind.DATA, choices=self._vocabulary(name))

    def _limits(self, name: str) -> Iterator[int]:
        for node, slot in self.uses(name):
            if slot in _LOOKUPS.get(node.op_type, ()):
                dims = self.dims(node.input[_LOOKUPS[node.op_type][slot]])
                axis = walk.attribute(node, "gather_axis", walk.attribute(node, "axis", 0))
                rows = dims[axis] if -len(dims) <= axis < len(dims) else None
                yield rows if isinstance(rows, int) else 2
            elif (
                node.op_type in ("OneHot", "Equal") and (other := self.value(node.input[1 - min(slot, 1)])) is not None
            ):
                if node.op_type == "OneHot" and slot == 0:
                    yield int(other.flat[0])
                elif other.size > 2 and np.array_equal(other.ravel(), np.arange(other.size)):
                    yield other.size

    def _choices(self, name: str, kind: str) -> tuple[object, ...]:
        """Values on each side of the comparisons that a scalar goes into."""
        found: list[object] = []
        for node, slot in self.uses(name):
            other = self.value(node.input[1 - slot]) if node.op_type in _COMPARING else None
            if other is not None and other.size == 1 and other.dtype.kind in "iuf":
                pivot = other.item()
                # Half, because such a switch is mostly a sample rate.
                unequal = pivot // 2 if pivot >= 2 else 1 - pivot
                found += [pivot, unequal] if node.op_type == "Equal" else [pivot + 1, pivot, pivot - 1, pivot + 3]
        return tuple(dict.fromkeys(value for value in found if kind != "u" or float(str(value)) >= 0))

    def _vocabulary(self, name: str) -> tuple[object, ...]:
        """The keys that label encoders look the input up in."""
        lists = ("keys_strings", "cats_strings", "keys_int64s")
        keys = [key for node, _ in self.uses(name) for field in lists for key in walk.attribute(node, field, [])]
        return tuple(key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys)

    def _bounds_a_range(self, name: str) -> bool:
        for node, slot in self.uses(name):
            other = self._producer.get(node.input[1 - slot]) if node.op_type in _COMPARING else None
            while other and other.op_type in REARRANGING:
                other = self._producer.get(other.input[0])
            if other and other.op_type == "Range":
                return True
        return False

    def _is_setting(self, name: str, size: int) -> bool:
        uses = {(node.op_type, slot) for node, slot in self.uses(name)}
        if uses & {("Resize", 2), ("Upsample", 1), ("Range", 2), ("QuantizeLinear", 1)}:
            return True
        named = re.search(r"speed|scale|temperature|rate|noise|thresh|alpha|sigma", name.lower())
        return bool(named) or (size == 1 and bool(uses & {("Div", 1), ("Pow", 1), ("Dropout", 1)}))
