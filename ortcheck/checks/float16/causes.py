"""Says why each stretch of nodes cannot be float16, with the numbers that show it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from onnx import NodeProto

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import PRODUCTS, NodeKey
from ortcheck.graph import half_limits

_MAX_ROLES = 12  # of nodes that one cause, such as a cancellation, can involve
_MIN_CANCELLATION = 8  # how many times smaller than its operands a difference is
_COARSE = 64  # from here on, float16's step is a sixteenth or more
_ENDS = f"float16 ends at {half_limits.LARGEST:.0f}"
_FADES = "float16 loses digits below 6.1e-5 and ends at 6e-8"


class Trouble(StrEnum):
    """What float16 does to a stretch of nodes."""

    OVERFLOW = "overflow"
    CLAMPED_CONSTANT = "a clamped constant"
    UNDERFLOW = "underflow"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    NO_HEADROOM = "little headroom"


@dataclass(frozen=True)
class Cause:
    """One kind of trouble, at one or more alike sites."""

    trouble: Trouble
    sites: list[list[str]]
    """The names of the nodes. The worst site is first, and in each the node at which it starts."""
    tensors: list[str]
    """For each site, the one that float16 does not hold. Empty if the trouble starts nowhere in particular."""
    reason: str
    """Of the worst site."""


@dataclass(frozen=True)
class _Clue:
    trouble: Trouble
    start: NodeKey
    tensor: str
    reason: str
    severity: float = 0


def explain(conversion: Float16Conversion, nodes: Sequence[NodeKey]) -> list[Cause]:
    """`nodes` are those that must be float32."""
    network = conversion.network
    in_range = [key for key in nodes if key not in conversion.out_of_range]
    if len(set(map(network.role, in_range))) <= _MAX_ROLES:
        return _by_stretch(conversion, nodes or _rounded_in_between(conversion))
    reason = f"No node alone is at fault, but the rounding of {len(in_range)} adds up"
    spread = Cause(Trouble.ROUNDING, [list(map(network.label, in_range))], [], reason)
    return [*_by_stretch(conversion, conversion.out_of_range.intersection(nodes)), spread]


def _by_stretch(conversion: Float16Conversion, nodes: Collection[NodeKey]) -> list[Cause]:
    """Stretches that only lack headroom are left out, unless all do."""
    network = conversion.network
    alike: dict[object, list[tuple[_Clue, list[str]]]] = {}
    for stretch in network.stretches(nodes):
        clue = next(_clues(conversion, stretch))
        kind = clue.trouble, network.nodes[clue.start].op_type
        labels = [network.label(key) for key in dict.fromkeys([clue.start, *stretch])]
        alike.setdefault(kind, []).append((clue, labels))
    causes = []
    for sites in alike.values():
        sites.sort(key=lambda site: -site[0].severity)
        worst, _ = sites[0]
        tensors = [clue.tensor for clue, _ in sites]
        causes.append(Cause(worst.trouble, [labels for _, labels in sites], tensors, worst.reason))
    return [cause for cause in causes if cause.trouble is not Trouble.NO_HEADROOM] or causes


def _rounded_in_between(conversion: Float16Conversion) -> list[NodeKey]:
    """If no node needs to change, the converter's own casts between two float32 nodes may be what overflows."""
    too_large = [
        name for name, found in conversion.ranges.items() if found.peak > half_limits.LARGEST and not found.is_mask
    ]
    touching = [conversion.network.touching(name) for name in too_large]
    return [key for keys in touching if conversion.half.isdisjoint(keys) for key in keys]


def _clues(conversion: Float16Conversion, stretch: list[NodeKey]) -> Iterator[_Clue]:
    """The most telling first. There is always one."""
    reader = _Reader(conversion)
    for test in (reader.too_large, reader.too_small, reader.cancelling, reader.near_the_limit, reader.faint_operand):
        yield from (clue for key in stretch for clue in test(key))
    yield max(map(reader.rounding, stretch), key=lambda clue: clue.severity)


@dataclass(frozen=True)
class _Reader:
    """Reads clues from the ranges of the tensors at a node."""

    conversion: Float16Conversion

    def too_large(self, key: NodeKey) -> Iterator[_Clue]:
        for name in self._tensors(key):
            peak = self.conversion.ranges[name].peak
            if half_limits.LARGEST < peak < float("inf") and self._is_constant(name):
                reason = f"the constant {name} reaches {_number(peak)}, and {_ENDS}"
                yield _Clue(Trouble.CLAMPED_CONSTANT, key, name, reason, peak)
            elif half_limits.LARGEST < peak < float("inf"):
                yield _Clue(Trouble.OVERFLOW, key, name, f"{self._noun(name)} reach {_number(peak)}, and {_ENDS}", peak)

    def too_small(self, key: NodeKey) -> Iterator[_Clue]:
        for name in self._tensors(key):
            found = self.conversion.ranges[name]
            if self._is_constant(name):
                if found.peak < half_limits.SMALLEST:
                    reason = f"the constant {name} is {_number(found.peak)}, and float16 raises it to 6e-8"
                    yield _Clue(Trouble.CLAMPED_CONSTANT, key, name, reason, -found.peak)
                elif found.peak < half_limits.SMALLEST_NORMAL and self.conversion.network.holds_weights(key):
                    reason = f"the weight {name} stays under {_number(found.peak)}, and {_FADES}"
                    yield _Clue(Trouble.UNDERFLOW, key, name, reason, -found.peak)
            elif found.peak < half_limits.SMALLEST_NORMAL:
                reason = f"{self._noun(name)} stay under {_number(found.peak)}, and {_FADES}"
                yield _Clue(Trouble.UNDERFLOW, key, name, reason, -found.peak)

    def faint_operand(self, key: NodeKey) -> Iterator[_Clue]:
        for name in _magnified(self._node(key)):
            found = self.conversion.ranges.get(name)
            if found and found.least < half_limits.SMALLEST_NORMAL:
                reason = f"its operand falls to {_number(found.least)}, and {_FADES}"
                yield _Clue(Trouble.UNDERFLOW, key, name, reason, -found.least)

    def cancelling(self, key: NodeKey) -> Iterator[_Clue]:
        node = self._node(key)
        ranges = self.conversion.ranges
        operands = [name for name in node.input if name in ranges]
        if node.op_type in ("Add", "Sub", "Sum") and operands and key in ranges:
            name = max(operands, key=lambda operand: ranges[operand].peak)
            large, small = ranges[name].peak, ranges[key].peak
            if large > _MIN_CANCELLATION * small:
                reason = (
                    f"values near {_number(large)} cancel to {_number(small)} or less, "
                    f"and float16 has a step of {_number(half_limits.step_at(large))} there"
                )
                yield _Clue(Trouble.CANCELLATION, key, name, reason, large / small)

    def near_the_limit(self, key: NodeKey) -> Iterator[_Clue]:
        for name in self.conversion.near_the_limit.intersection(self._node(key).output):
            peak = self.conversion.ranges[name].peak
            yield _Clue(Trouble.NO_HEADROOM, key, name, f"{self._noun(name)} reach {_number(peak)}, and {_ENDS}", peak)

    def rounding(self, key: NodeKey) -> _Clue:
        ranges = self.conversion.ranges
        names = [name for name in self._tensors(key) if not ranges[name].is_mask]
        name = max(names, key=lambda tensor: ranges[tensor].peak, default=key)
        peak = ranges[name].peak if names else 0
        reason = "what follows magnifies the rounding to float16's three digits"
        if peak >= _COARSE:
            reason = (
                f"values reach {_number(peak)}, and float16 has a step of {_number(half_limits.step_at(peak))} there"
            )
        return _Clue(Trouble.ROUNDING, key, name, reason, peak)

    def _node(self, key: NodeKey) -> NodeProto:
        return self.conversion.network.nodes[key]

    def _tensors(self, key: NodeKey) -> list[str]:
        return [name for name in self.conversion.network.floats_at(key) if name in self.conversion.ranges]

    def _is_constant(self, name: str) -> bool:
        return name in self.conversion.network.constants

    def _noun(self, name: str) -> str:
        """What the values of a tensor are, in the plural."""
        key = self.conversion.network.producer.get(name)
        if key is None:
            return f"the values of {name}"
        node = self._node(key)
        if _is_square(node, self.conversion):
            return "squares"
        if node.op_type in ("ReduceSum", "ReduceSumSquare", "CumSum", "Add", "Sum"):
            return "sums"
        if node.op_type in ("Mul", *PRODUCTS):
            return "products"
        return {"Pow": "powers", "Exp": "exponentials", "ReduceMean": "means"}.get(node.op_type, "values")


def _is_square(node: NodeProto, conversion: Float16Conversion) -> bool:
    if node.op_type == "Pow":
        exponent = conversion.ranges.get(node.input[1])
        return exponent is not None and exponent.peak == exponent.least == 2
    return node.op_type == "Mul" and node.input[0] == node.input[1]


def _magnified(node: NodeProto) -> Sequence[str]:
    """The operands whose smallest values weigh most in the result."""
    if node.op_type == "Div":
        return node.input[1:]
    return node.input[:1] if node.op_type in ("Log", "Reciprocal", "Sqrt") else ()


def _number(value: float) -> str:
    """As `2.1e6`, `5010` or `0.25`."""
    if 0.001 <= value < 100_000:
        return f"{float(f'{value:.3g}'):g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"
