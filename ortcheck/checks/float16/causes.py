"""Explains why the nodes that must stay in float32 cannot run in float16.

The nodes are split into groups that float tensors connect. Each group is diagnosed from the magnitudes that its tensors
have in the float32 run, and groups with the same diagnosis are reported as one cause.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from onnx import NodeProto

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import PRODUCTS, NodeKey
from ortcheck.graph import float16_limits

# One cause, such as a cancellation, involves at most this many kinds of node (see `Network.role`). Beyond that, the
# error is reported as rounding that adds up.
_MAX_ROLES = 12
_MIN_CANCELLATION = 8  # a sum that is this many times smaller than its inputs has lost three of float16's 11 bits
_COARSE_MAGNITUDE = 64  # from this size on, neighbouring float16 values are at least 1/16 apart
_UPPER_LIMIT_TEXT = f"the largest float16 value is {float16_limits.LARGEST:.0f}"
_LOWER_LIMIT_TEXT = "float16 loses precision below 6.1e-5 and cannot represent values below 6e-8"


class Trouble(StrEnum):
    """The way in which float16 makes a group of nodes compute wrong values."""

    OVERFLOW = "overflow"
    CLAMPED_CONSTANT = "a clamped constant"
    UNDERFLOW = "underflow"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    NO_HEADROOM = "little headroom"


@dataclass(frozen=True)
class Cause:
    """One kind of float16 problem, and the sites (groups of connected nodes) at which it occurs."""

    trouble: Trouble
    sites: list[list[str]]
    """The node names of each site, worst site first. Each list begins with the node where the problem starts."""
    tensors: list[str]
    """The tensor that float16 cannot represent well, for each site. Empty if the error is spread over many nodes."""
    reason: str
    """The clause that explains the problem to the user, with the numbers of the worst site."""


@dataclass(frozen=True)
class _Clue:
    """A possible explanation of a site's float16 error. A higher `severity` marks a worse site of the same kind."""

    trouble: Trouble
    start: NodeKey
    tensor: str
    reason: str
    severity: float = 0


def explain(conversion: Float16Conversion, nodes: Sequence[NodeKey]) -> list[Cause]:
    """Return the reasons why `nodes`, which the search had to keep in float32, cannot run in float16."""
    network = conversion.network
    in_range = [key for key in nodes if key not in conversion.out_of_range]
    if len(set(map(network.role, in_range))) <= _MAX_ROLES:
        return _causes_by_group(conversion, nodes or _rounded_in_between(conversion))
    reason = f"No single node causes the error, but the rounding errors of {len(in_range)} nodes add up"
    accumulated = Cause(Trouble.ROUNDING, [list(map(network.label, in_range))], [], reason)
    return [*_causes_by_group(conversion, conversion.out_of_range.intersection(nodes)), accumulated]


def _causes_by_group(conversion: Float16Conversion, nodes: Collection[NodeKey]) -> list[Cause]:
    """Diagnose each group of connected nodes, and merge groups with the same problem and operator into one cause.

    A cause that is only a lack of headroom is left out, unless there is no other cause.
    """
    network = conversion.network
    sites_by_kind: dict[object, list[tuple[_Clue, list[str]]]] = {}
    for group in network.connected_groups(nodes):
        clue = next(_clues(conversion, group))
        kind = clue.trouble, network.nodes[clue.start].op_type
        labels = [network.label(key) for key in dict.fromkeys([clue.start, *group])]
        sites_by_kind.setdefault(kind, []).append((clue, labels))
    causes = []
    for sites in sites_by_kind.values():
        sites.sort(key=lambda site: -site[0].severity)
        worst, _ = sites[0]
        tensors = [clue.tensor for clue, _ in sites]
        causes.append(Cause(worst.trouble, [labels for _, labels in sites], tensors, worst.reason))
    return [cause for cause in causes if cause.trouble is not Trouble.NO_HEADROOM] or causes


def _rounded_in_between(conversion: Float16Conversion) -> list[NodeKey]:
    """Return the nodes around tensors that are too large for float16 although only float32 nodes use them.

    ONNX Runtime's converter casts down and up again between two float32 nodes. If no node needs to change its type,
    those casts may be what overflows.
    """
    nodes = []
    for name, measured in conversion.ranges.items():
        if measured.peak > float16_limits.LARGEST and not measured.is_mask:
            neighbours = conversion.network.touching(name)
            if conversion.half.isdisjoint(neighbours):
                nodes += neighbours
    return nodes


def _clues(conversion: Float16Conversion, group: list[NodeKey]) -> Iterator[_Clue]:
    """Yield the possible explanations for a group of nodes, most convincing first. At least one is yielded."""
    finder = _ClueFinder(conversion)
    for test in (finder.too_large, finder.too_small, finder.cancelling, finder.near_the_limit, finder.tiny_operand):
        for key in group:
            yield from test(key)
    yield max(map(finder.rounding, group), key=lambda clue: clue.severity)


@dataclass(frozen=True)
class _ClueFinder:
    """Tests that look for each kind of float16 problem in the magnitudes of a node's inputs and outputs."""

    conversion: Float16Conversion

    def too_large(self, key: NodeKey) -> Iterator[_Clue]:
        """Yield a clue for each finite input or output of the node that exceeds the largest float16 value."""
        for name in self._tensors(key):
            peak = self.conversion.ranges[name].peak
            if float16_limits.LARGEST < peak < float("inf") and self._is_constant(name):
                reason = f"the constant {name} reaches {_number(peak)}, but {_UPPER_LIMIT_TEXT}"
                yield _Clue(Trouble.CLAMPED_CONSTANT, key, name, reason, peak)
            elif float16_limits.LARGEST < peak < float("inf"):
                reason = f"{self._noun(name)} reach {_number(peak)}, but {_UPPER_LIMIT_TEXT}"
                yield _Clue(Trouble.OVERFLOW, key, name, reason, peak)

    def too_small(self, key: NodeKey) -> Iterator[_Clue]:
        """Yield a clue for each input or output of the node whose values are all too small for float16."""
        for name in self._tensors(key):
            measured = self.conversion.ranges[name]
            if self._is_constant(name):
                if measured.peak < float16_limits.SMALLEST:
                    reason = (
                        f"the constant {name} is {_number(measured.peak)}, but float16 conversion clamps it to 6e-8"
                    )
                    yield _Clue(Trouble.CLAMPED_CONSTANT, key, name, reason, -measured.peak)
                elif measured.peak < float16_limits.SMALLEST_NORMAL and self.conversion.network.holds_weights(key):
                    reason = f"the weight {name} stays under {_number(measured.peak)}, and {_LOWER_LIMIT_TEXT}"
                    yield _Clue(Trouble.UNDERFLOW, key, name, reason, -measured.peak)
            elif measured.peak < float16_limits.SMALLEST_NORMAL:
                reason = f"{self._noun(name)} stay under {_number(measured.peak)}, and {_LOWER_LIMIT_TEXT}"
                yield _Clue(Trouble.UNDERFLOW, key, name, reason, -measured.peak)

    def tiny_operand(self, key: NodeKey) -> Iterator[_Clue]:
        """Yield a clue if a divisor, or the input of Log, Reciprocal or Sqrt, has a value too small for float16."""
        for name in _sensitive_inputs(self._node(key)):
            measured = self.conversion.ranges.get(name)
            if measured and measured.least < float16_limits.SMALLEST_NORMAL:
                reason = f"its input gets as small as {_number(measured.least)}, and {_LOWER_LIMIT_TEXT}"
                yield _Clue(Trouble.UNDERFLOW, key, name, reason, -measured.least)

    def cancelling(self, key: NodeKey) -> Iterator[_Clue]:
        """Yield a clue if the node is a sum or difference whose result is far smaller than its largest input."""
        node = self._node(key)
        ranges = self.conversion.ranges
        operands = [name for name in node.input if name in ranges]
        if node.op_type in ("Add", "Sub", "Sum") and operands and key in ranges:
            name = max(operands, key=lambda operand: ranges[operand].peak)
            large, small = ranges[name].peak, ranges[key].peak
            if large > _MIN_CANCELLATION * small:
                reason = f"values near {_number(large)} cancel to {_number(small)} or less, but {_spacing_text(large)}"
                yield _Clue(Trouble.CANCELLATION, key, name, reason, large / small)

    def near_the_limit(self, key: NodeKey) -> Iterator[_Clue]:
        """Yield a clue for each output of the node that fits into float16, but is close to overflowing."""
        for name in self.conversion.near_the_limit.intersection(self._node(key).output):
            peak = self.conversion.ranges[name].peak
            reason = f"{self._noun(name)} reach {_number(peak)}, and larger inputs could overflow: {_UPPER_LIMIT_TEXT}"
            yield _Clue(Trouble.NO_HEADROOM, key, name, reason, peak)

    def rounding(self, key: NodeKey) -> _Clue:
        """Return the fallback clue, which attributes the error to the rounding of the node's largest tensor."""
        ranges = self.conversion.ranges
        names = [name for name in self._tensors(key) if not ranges[name].is_mask]
        name = max(names, key=lambda tensor: ranges[tensor].peak, default=key)
        peak = ranges[name].peak if names else 0
        reason = "float16 keeps only about three digits, and later nodes amplify the rounding error"
        if peak >= _COARSE_MAGNITUDE:
            reason = f"values reach {_number(peak)}, and {_spacing_text(peak)}"
        return _Clue(Trouble.ROUNDING, key, name, reason, peak)

    def _node(self, key: NodeKey) -> NodeProto:
        return self.conversion.network.nodes[key]

    def _tensors(self, key: NodeKey) -> list[str]:
        """Return the node's float inputs and outputs that have a measured range."""
        return [name for name in self.conversion.network.floats_at(key) if name in self.conversion.ranges]

    def _is_constant(self, name: str) -> bool:
        return name in self.conversion.network.constants

    def _noun(self, name: str) -> str:
        """Return a plural noun for a tensor's values in a message, such as "squares" or "sums"."""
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


def _sensitive_inputs(node: NodeProto) -> Sequence[str]:
    """Return the node's inputs in which an error in a tiny value has a large effect, such as a divisor."""
    if node.op_type == "Div":
        return node.input[1:]
    return node.input[:1] if node.op_type in ("Log", "Reciprocal", "Sqrt") else ()


def _spacing_text(magnitude: float) -> str:
    """Return a clause that says how far apart neighbouring float16 values are at this magnitude."""
    return f"float16 values of that size are {_number(float16_limits.ulp_at(magnitude))} apart"


def _number(value: float) -> str:
    """Format a positive number with two or three significant digits, as in `2.1e6`, `5010` or `0.25`."""
    if 0.001 <= value < 100_000:
        return f"{float(f'{value:.3g}'):g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"
