"""Searches for values of the inputs that carry an operator's arguments, such that the rest of the graph fits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.random import Generator
from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.graph.walk import Array
from ortcheck.inputs.demands import Demand, Relation, Shape
from ortcheck.inputs.forecast import Forecast, Forecaster
from ortcheck.inputs.generated import proposals
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import REARRANGING, Usage

Wishes = dict[str, dict[int, int]]
"""For the output of a node that takes arguments, the sizes that later nodes ask of its axes."""

_MARK = -(1 << 40)  # plus its number, it stands for an element of an input
_MAX_NUMBERS = 16  # an input with more holds data, whatever is computed from it
_MAX_ATTEMPTS = 150
_MIN_ATTEMPTS = 4
_SMALL_NUMBERS = range(9)
_CHANCE_TO_REDRAW_ALL = 0.5
_CHANCE_TO_KEEP_WISH = 0.9
_NODES_PER_SEARCH = 15_000
_FULL_FAILURES = 4  # after so many searches in vain, the others are short


@dataclass
class ArgumentValues:
    """Values for the inputs, and what is wrong with them."""

    values: dict[str, Array]
    wishes: Wishes = field(default_factory=dict)
    outputs: dict[str, Shape] = field(default_factory=dict)
    """The shapes that the nodes with arguments give."""
    violations: list[str] = field(default_factory=list)
    """What ONNX forbids, though a runtime may let it pass."""
    refusals: int = 0
    """How many nodes shape inference refuses."""
    clashes: list[Demand] = field(default_factory=list)
    """Sizes that do not fit each other."""
    misfits: list[Demand] = field(default_factory=list)
    """Sizes other than those that the file declares. Such a sample runs, but an optimizer may trust the file."""
    empties: int = 0
    """How many tensors have no elements, against their declaration."""

    @property
    def flaws(self) -> tuple[int, ...]:
        """A count of each sort of flaw, the gravest first, so that the lesser tuple is the better attempt."""
        return len(self.violations), self.refusals, len(self.clashes), len(self.misfits), self.empties

    @property
    def may_run(self) -> bool:
        """Whether nothing is known that would make a run fail."""
        return not (self.violations or self.refusals or self.clashes)


class Arguments:
    """The inputs that end up as a shape, an axis, a step or the like.

    A *carrier* is only rearranged on its way, so its elements can be set to what the operator needs.
    A *number* goes through arithmetic, so it can only be guessed.
    """

    def __init__(
        self, usage: Usage, forecaster: Forecaster, roles: Mapping[str, Role], open_vectors: Collection[str]
    ) -> None:
        """`open_vectors` names the inputs whose length is free to choose."""
        self._usage = usage
        self._forecaster = forecaster
        self._roles = roles
        self._open = open_vectors
        self._carriers: list[str] = []
        self._numbers: list[str] = []
        self.nodes: list[NodeProto] = []
        for node in walk.all_nodes(usage.model.proto):
            self._find_inputs(node)
        self.inputs = list(dict.fromkeys(self._carriers + self._numbers))
        results = chain.from_iterable(node.output for node in self.nodes)
        self._affected = usage.downstream(results)
        self._failures = 0

    def search(self, values: Mapping[str, Array], random: Generator) -> ArgumentValues:
        """The best values found. Those with a role of their own stay if they fit."""
        kept = [name for name in self.inputs if self._roles[name].purpose not in (Purpose.DATA, Purpose.SHAPE)]
        best = self._attempt(dict(values), kept, {}, random)
        for _ in range(self._budget()):
            if not any(best.flaws):
                return best
            kept = self.inputs[: random.integers(len(self.inputs))]
            if random.random() < _CHANCE_TO_REDRAW_ALL:
                kept = []
            start = best.values | self._guessed_numbers(best, kept, random)
            attempt = self._attempt(start, kept, _next_wishes(best, random), random)
            if attempt.flaws <= best.flaws:
                best = attempt
        self._failures += 1
        return best

    @cached_property
    def _annotations(self) -> shapes.Types:
        return shapes.annotations(self._usage.model.proto)

    def _budget(self) -> int:
        if self._failures >= _FULL_FAILURES:
            return _MIN_ATTEMPTS
        affordable = _NODES_PER_SEARCH // len(self._usage.model.index.nodes)
        return min(max(affordable, _MIN_ATTEMPTS), _MAX_ATTEMPTS)

    def _find_inputs(self, node: NodeProto) -> None:
        carriers: list[str] = []
        numbers: list[str] = []
        for slot in _argument_slots(node):
            argument = node.input[slot]
            carriers += [name for name in self._usage.sources(argument, REARRANGING) if self._dtype(name).kind != "b"]
            numbers += filter(self._is_number, self._usage.sources(argument))
        if node.op_type == "Range" and carriers:
            for end in node.input[:2]:
                numbers += filter(self._is_small, self._usage.sources(end))
        if carriers or numbers:
            self.nodes.append(node)
        self._carriers += carriers
        self._numbers += [name for name in numbers if name not in carriers]

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        return shapes.dtype(self._usage.model.index.inputs[name].type)

    def _is_number(self, name: str) -> bool:
        return self._is_small(name) and self._dtype(name).kind in "iu" and self._roles[name].purpose is not Purpose.IDS

    def _is_small(self, name: str) -> bool:
        dims = shapes.dims(self._usage.model.index.inputs[name].type)
        if dims is None or len(dims) > 1:
            return False
        return all(isinstance(size, int) and size <= _MAX_NUMBERS for size in dims)

    def _guessed_numbers(self, best: ArgumentValues, kept: Collection[str], random: Generator) -> dict[str, Array]:
        """Small ones, and factors of the sizes around."""
        sizes: set[int] = set()
        for value in best.values.values():
            sizes.update(np.shape(value))
        factors = []
        for size in sorted(sizes):
            factors += proposals.divisors(size)
        guessed = {}
        for name in self._numbers:
            if name not in kept:
                old = best.values[name]
                guessed[name] = np.asarray(random.choice([*_SMALL_NUMBERS, *factors], old.shape)).astype(old.dtype)
        return guessed

    def _attempt(
        self, values: dict[str, Array], kept: Collection[str], wishes: Wishes, random: Generator
    ) -> ArgumentValues:
        """Draw each argument as its node comes up, when the shape of the node's data is known."""
        forecast = self._forecast(values)
        settled = {name: np.ones(values[name].size, bool) for name in kept}
        for node in forecast.steps():
            if node in self.nodes:
                wanted = self._wanted(node, values, wishes)
                for slot in _argument_slots(node):
                    self._choose_length(forecast, node, slot, wanted, values, settled, random)
                    self._draw(forecast, node, slot, wanted, values, settled, random)
        return self.assess(values, wishes)

    def _forecast(self, values: Mapping[str, Array]) -> Forecast:
        sizes = {name: np.shape(value) for name, value in values.items()}
        return Forecast(self._forecaster, sizes, {name: values[name] for name in self.inputs})

    def _wanted(self, node: NodeProto, values: Mapping[str, Array], wishes: Wishes) -> Shape:
        """The shape that a node's output should have: as declared, unless a later node asks for another."""
        wanted = self._declared(node.output[0], values, self._usage.model.types) or []
        wished = wishes.get(node.output[0], {})
        if wished and len(wished) != len(wanted):
            wanted = [None] * len(wished)
        return [wished.get(axis) or size for axis, size in enumerate(wanted)]

    def _declared(self, name: str, values: Mapping[str, Array], types: shapes.Types) -> Shape | None:
        dims = shapes.dims(types.get(name))
        if dims is None:
            return None
        named = shapes.named_sizes(self._usage.model.index.inputs, values)
        return [named.get(dim) if isinstance(dim, str) else dim for dim in dims]

    def _choose_length(
        self,
        forecast: Forecast,
        node: NodeProto,
        slot: int,
        wanted: Shape,
        values: dict[str, Array],
        settled: Mapping[str, Array],
        random: Generator,
    ) -> None:
        """Give an argument of open length the one that its operator usually takes."""
        for name in self._usage.sources(node.input[slot], {"Cast", "Identity"}):
            if name in self._open and name not in settled:
                length = proposals.usual_length(forecast.operands(node), slot, wanted, random)
                values[name] = np.ones(length, values[name].dtype)

    def _draw(
        self,
        forecast: Forecast,
        node: NodeProto,
        slot: int,
        wanted: Shape,
        values: dict[str, Array],
        settled: dict[str, Array],
        random: Generator,
    ) -> None:
        """Mark the elements of the carriers, see where in the argument they land, and set them."""
        argument = node.input[slot]
        names = [name for name in self._usage.sources(argument, REARRANGING) if name in self._carriers]
        marked = {}
        elements: list[tuple[str, int]] = []
        for name in names:
            size = values[name].size
            marks = _MARK + len(elements) + np.arange(size)
            is_set = settled.setdefault(name, np.zeros(size, bool))
            marked[name] = np.where(is_set, values[name].ravel(), marks).reshape(values[name].shape)
            elements += [(name, place) for place in range(size)]
        if not names:
            return
        landed = self._rearranged(argument, marked, forecast)
        if landed is None:
            return
        # An entry of the argument is either the mark of an element, which is still open, or a fixed value.
        numbers = [int(entry) - _MARK for entry in landed.flat]
        entries = [None if 0 <= number < len(elements) else number + _MARK for number in numbers]
        if None in entries:
            request = proposals.Request(forecast.operands(node), entries, wanted, random)
            proposed = proposals.arguments(node.op_type)[slot](request)
            values |= {name: values[name].copy() for name in names}
            for number, entry, value in zip(numbers, entries, proposed, strict=False):
                if entry is None:
                    name, place = elements[number]
                    values[name].flat[place] = np.array(value).astype(values[name].dtype)
                    settled[name][place] = True
        for name in names:
            forecast.assign(name, values[name])
        result = self._rearranged(argument, {name: values[name] for name in names}, forecast)
        if result is not None:
            forecast.assign(argument, result.astype(forecast.values.get(argument, result).dtype))

    def _rearranged(self, name: str, carriers: Mapping[str, Array], forecast: Forecast) -> Array | None:
        """The value of a tensor, if the carriers had these."""
        if name in carriers:
            return carriers[name]
        node = self._usage.producer(name)
        if node is None or not self._usage.sources(name, REARRANGING):
            return forecast.values.get(name)
        if node.op_type == "Cast":  # a mark would not survive it
            return self._rearranged(node.input[0], carriers, forecast)
        feeds = {}
        for source in filter(None, node.input):
            if (value := self._rearranged(source, carriers, forecast)) is None:
                return None
            feeds[source] = value
        return self._forecaster.evaluate(node, feeds).get(name)

    def assess(self, values: dict[str, Array], wishes: Wishes) -> ArgumentValues:
        """What is wrong with these values, from the nodes with arguments on."""
        attempt = ArgumentValues(values, wishes)
        forecast = self._forecast(values)
        for node in forecast.steps():
            if node in self.nodes and (violation := proposals.violation(forecast.operands(node))):
                attempt.violations.append(f"{violation} for {node.op_type} {walk.label(node)!r}")
        attempt.refusals = sum(node.output[0] in self._affected for node in forecast.refused)
        for (output, _), demand in forecast.demands.items():
            if output in self._affected and not demand.is_met and demand.relation is not Relation.SLICE:
                attempt.clashes.append(demand)
        results = chain.from_iterable(node.output for node in forecast.visited)
        for name in results:
            shape = forecast.shape(name)
            if name not in self._affected or shape is None:
                continue
            declared = self._declared(name, values, self._annotations)
            if declared is not None:
                attempt.misfits += _misfits(shape, declared)
            if 0 in shape and 0 not in (declared or ()):
                attempt.empties += 1
        attempt.outputs = {node.output[0]: forecast.shape(node.output[0]) or () for node in self.nodes}
        return attempt


def _argument_slots(node: NodeProto) -> list[int]:
    return [slot for slot in proposals.arguments(node.op_type) if slot < len(node.input)]


def _misfits(shape: Shape, declared: Shape) -> list[Demand]:
    if len(shape) != len(declared):
        # A wrong rank counts for more than a wrong size on every axis.
        return [Demand(Relation.EQUAL, None, None)] * (len(declared) + 1)
    pairs = (Demand(Relation.EQUAL, size, wanted) for size, wanted in zip(shape, declared, strict=True))
    return [demand for demand in pairs if not demand.is_met]


def _next_wishes(best: ArgumentValues, random: Generator) -> Wishes:
    """Take two sizes that clash, and ask a node that gave one of them for the other. 0 stands for no wish."""
    wishes = {}
    for name, sizes in best.wishes.items():
        if random.random() < _CHANCE_TO_KEEP_WISH:
            wishes[name] = dict(sizes)
    options = []
    for demand in (best.clashes or best.misfits)[:1]:
        for have, want in ((demand.left, demand.right), (demand.right, demand.left)):
            for name, shape in best.outputs.items():
                options += [(name, axis, want) for axis, size in enumerate(shape) if size == have and want]
    if options:
        name, axis, want = options[random.integers(len(options))]
        blank = dict.fromkeys(range(len(best.outputs[name])), 0)
        wishes[name] = blank | wishes.get(name, {}) | {axis: want or 0}
    return wishes
