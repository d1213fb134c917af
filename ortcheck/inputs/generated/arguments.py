"""Searches for values of the model inputs that become operator arguments, so that the whole graph can run.

An argument is an operator input that configures the operator, such as a target shape, axes or the steps of a Slice.
Each attempt walks the graph, draws valid arguments for each node (see `proposals`), and counts the shape problems that
follow. If two sizes conflict, the next attempt asks a node that produced one of them for the other.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.random import Generator
from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.graph.walk import Array
from ortcheck.inputs.constraints import Relation, Shape, SizeConstraint
from ortcheck.inputs.forecast import ShapePropagation, ShapePropagator
from ortcheck.inputs.generated import proposals
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import REARRANGING, Usage

SizeHints = dict[str, dict[int, int]]
"""The sizes that later nodes need from nodes with arguments, by output name and axis. 0 means no preference."""

# An input element is traced through the graph as this value plus its index. No real argument is near it.
_MARKER_BASE = -(1 << 40)
_MAX_GUESSED_ELEMENTS = 16  # a longer input is treated as data, even if an argument is computed from it
_MAX_ATTEMPTS = 150  # per search, for a small graph
_MIN_ATTEMPTS = 4  # per search, however large the graph
_SMALL_NUMBERS = range(9)  # guesses for an input that passes through arithmetic
_CHANCE_TO_REDRAW_ALL = 0.5  # otherwise an attempt keeps some inputs of the best attempt so far
_CHANCE_TO_KEEP_HINT = 0.9  # below 1, so that an unhelpful size hint is dropped eventually
_NODES_PER_SEARCH = 15_000  # attempts times nodes; bounds the time of one search
_MAX_FAILED_SEARCHES = 4  # after this many failed searches, later ones get only `_MIN_ATTEMPTS`


@dataclass
class ArgumentValues:
    """One attempt of the search: values for the model inputs, and the problems that they cause."""

    values: dict[str, Array]
    hints: SizeHints = field(default_factory=dict)
    """The output sizes that this attempt aimed for."""
    outputs: dict[str, Shape] = field(default_factory=dict)
    """The resulting output shape of each node with arguments."""
    violations: list[str] = field(default_factory=list)
    """Descriptions of arguments that ONNX forbids, although a runtime may accept them."""
    inference_failures: int = 0
    """The number of nodes for which shape inference fails."""
    size_conflicts: list[SizeConstraint] = field(default_factory=list)
    """The pairs of sizes that an operator requires to be compatible, and that are not."""
    declaration_conflicts: list[SizeConstraint] = field(default_factory=list)
    """The sizes that differ from the shapes declared in the model.

    Such a sample runs, but an optimizer may rely on the declared shapes.
    """
    empty_tensors: int = 0
    """The number of tensors that are empty although they are not declared empty."""

    @property
    def problem_counts(self) -> tuple[int, ...]:
        """The count of each kind of problem, most serious first, so that the smaller tuple is the better attempt."""
        return (
            len(self.violations),
            self.inference_failures,
            len(self.size_conflicts),
            len(self.declaration_conflicts),
            self.empty_tensors,
        )

    @property
    def may_run(self) -> bool:
        """Whether the values have no known problem that would make a run fail."""
        return not (self.violations or self.inference_failures or self.size_conflicts)


class Arguments:
    """The model inputs that become operator arguments, and the search for valid values of those inputs.

    A *direct* input reaches the argument through operators that only rearrange values, so its elements can be set to
    exactly what the operator needs. An *indirect* input passes through arithmetic, so its values can only be guessed.
    """

    def __init__(
        self, usage: Usage, forecaster: ShapePropagator, roles: Mapping[str, Role], open_vectors: Collection[str]
    ) -> None:
        """Find the inputs that become arguments. `open_vectors` names the inputs whose length may be chosen freely."""
        self._usage = usage
        self._forecaster = forecaster
        self._roles = roles
        self._open_vectors = open_vectors
        self._direct_inputs: list[str] = []
        self._indirect_inputs: list[str] = []
        self.nodes: list[NodeProto] = []
        for node in walk.all_nodes(usage.model.proto):
            self._find_inputs(node)
        self.inputs = list(dict.fromkeys(self._direct_inputs + self._indirect_inputs))
        results = chain.from_iterable(node.output for node in self.nodes)
        self._affected = usage.downstream(results)
        self._failures = 0

    def search(self, values: Mapping[str, Array], random: Generator) -> ArgumentValues:
        """Search for argument values that cause no shape problems, and return the best attempt.

        The first attempt keeps the given values of inputs that have another role, such as a length or a switch.
        """
        kept = [name for name in self.inputs if self._roles[name].purpose not in (Purpose.DATA, Purpose.SHAPE)]
        best = self._attempt(dict(values), kept, {}, random)
        for _ in range(self._budget()):
            if not any(best.problem_counts):
                return best
            kept = self.inputs[: random.integers(len(self.inputs))]
            if random.random() < _CHANCE_TO_REDRAW_ALL:
                kept = []
            start = best.values | self._guess_indirect_inputs(best, kept, random)
            attempt = self._attempt(start, kept, _next_hints(best, random), random)
            if attempt.problem_counts <= best.problem_counts:
                best = attempt
        self._failures += 1
        return best

    @cached_property
    def _annotations(self) -> shapes.Types:
        return shapes.annotations(self._usage.model.proto)

    def _budget(self) -> int:
        """Return the number of attempts that one search may make."""
        if self._failures >= _MAX_FAILED_SEARCHES:
            return _MIN_ATTEMPTS
        affordable = _NODES_PER_SEARCH // len(self._usage.model.index.nodes)
        return min(max(affordable, _MIN_ATTEMPTS), _MAX_ATTEMPTS)

    def _find_inputs(self, node: NodeProto) -> None:
        """Record the model inputs that feed the node's arguments, and record the node if there are any."""
        direct: list[str] = []
        indirect: list[str] = []
        for slot in _argument_slots(node):
            argument = node.input[slot]
            direct += [name for name in self._usage.sources(argument, REARRANGING) if self._dtype(name).kind != "b"]
            indirect += filter(self._is_guessable, self._usage.sources(argument))
        # The step of a Range is proposed from its start and limit, so those are varied too.
        if node.op_type == "Range" and direct:
            for end in node.input[:2]:
                indirect += filter(self._is_small, self._usage.sources(end))
        if direct or indirect:
            self.nodes.append(node)
        self._direct_inputs += direct
        self._indirect_inputs += [name for name in indirect if name not in direct]

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        return shapes.dtype(self._usage.model.index.inputs[name].type)

    def _is_guessable(self, name: str) -> bool:
        """Return True if the input is a few integers that are not ids, so that guessing its values is practical."""
        return self._is_small(name) and self._dtype(name).kind in "iu" and self._roles[name].purpose is not Purpose.IDS

    def _is_small(self, name: str) -> bool:
        """Return True if the input is declared as a scalar, or as a short vector of fixed length."""
        dims = shapes.dims(self._usage.model.index.inputs[name].type)
        if dims is None or len(dims) > 1:
            return False
        return all(isinstance(size, int) and size <= _MAX_GUESSED_ELEMENTS for size in dims)

    def _guess_indirect_inputs(
        self, best: ArgumentValues, kept: Collection[str], random: Generator
    ) -> dict[str, Array]:
        """Guess values for the indirect inputs not in `kept`, from small numbers and divisors of the input sizes."""
        sizes: set[int] = set()
        for value in best.values.values():
            sizes.update(np.shape(value))
        factors = []
        for size in sorted(sizes):
            factors += proposals.divisors(size)
        guessed = {}
        for name in self._indirect_inputs:
            if name not in kept:
                old = best.values[name]
                guessed[name] = np.asarray(random.choice([*_SMALL_NUMBERS, *factors], old.shape)).astype(old.dtype)
        return guessed

    def _attempt(
        self, values: dict[str, Array], kept: Collection[str], hints: SizeHints, random: Generator
    ) -> ArgumentValues:
        """Draw new arguments for every node, leaving the inputs in `kept` unchanged, and assess the result.

        Nodes are visited in graph order, so the shape of a node's data is known when its arguments are drawn. `values`
        is changed in place.
        """
        forecast = self._forecast(values)
        settled = {name: np.ones(values[name].size, bool) for name in kept}
        for node in forecast.steps():
            if node in self.nodes:
                wanted = self._wanted(node, values, hints)
                for slot in _argument_slots(node):
                    self._choose_length(forecast, node, slot, wanted, values, settled, random)
                    self._draw(forecast, node, slot, wanted, values, settled, random)
        return self.assess(values, hints)

    def _forecast(self, values: Mapping[str, Array]) -> ShapePropagation:
        sizes = {name: np.shape(value) for name, value in values.items()}
        return ShapePropagation(self._forecaster, sizes, {name: values[name] for name in self.inputs})

    def _wanted(self, node: NodeProto, values: Mapping[str, Array], hints: SizeHints) -> Shape:
        """Return the shape that the node's output should have: the declared shape, overridden by any size hints."""
        wanted = self._declared(node.output[0], values, self._usage.model.types) or []
        hinted = hints.get(node.output[0], {})
        if hinted and len(hinted) != len(wanted):
            wanted = [None] * len(hinted)
        return [hinted.get(axis) or size for axis, size in enumerate(wanted)]

    def _declared(self, name: str, values: Mapping[str, Array], types: shapes.Types) -> Shape | None:
        """Return a tensor's declared shape with named dimensions taken from `values`, or None if it has no shape."""
        dims = shapes.dims(types.get(name))
        if dims is None:
            return None
        named = shapes.named_sizes(self._usage.model.index.inputs, values)
        return [named.get(dim) if isinstance(dim, str) else dim for dim in dims]

    def _choose_length(
        self,
        forecast: ShapePropagation,
        node: NodeProto,
        slot: int,
        wanted: Shape,
        values: dict[str, Array],
        settled: Mapping[str, Array],
        random: Generator,
    ) -> None:
        """Resize each dynamic-length input that is the argument at `slot` to the length that the operator expects."""
        for name in self._usage.sources(node.input[slot], {"Cast", "Identity"}):
            if name in self._open_vectors and name not in settled:
                length = proposals.usual_length(forecast.operands(node), slot, wanted, random)
                values[name] = np.ones(length, values[name].dtype)

    def _draw(
        self,
        forecast: ShapePropagation,
        node: NodeProto,
        slot: int,
        wanted: Shape,
        values: dict[str, Array],
        settled: dict[str, Array],
        random: Generator,
    ) -> None:
        """Draw the node's argument at `slot`, and write the drawn entries into the model inputs that supply them.

        To find which input element becomes which entry, each element that is not yet `settled` is replaced with a
        unique marker, and the rearranging operators are evaluated. `values`, `settled` and `forecast` are updated in
        place.
        """
        argument = node.input[slot]
        names = [name for name in self._usage.sources(argument, REARRANGING) if name in self._direct_inputs]
        marked = {}
        elements: list[tuple[str, int]] = []
        for name in names:
            size = values[name].size
            markers = _MARKER_BASE + len(elements) + np.arange(size)
            is_set = settled.setdefault(name, np.zeros(size, bool))
            marked[name] = np.where(is_set, values[name].ravel(), markers).reshape(values[name].shape)
            elements += [(name, place) for place in range(size)]
        if not names:
            return
        marked_argument = self._rearranged(argument, marked, forecast)
        if marked_argument is None:
            return
        # Each entry of the argument is either the marker of an input element that can still be set, or a fixed value.
        numbers = [int(entry) - _MARKER_BASE for entry in marked_argument.flat]
        entries = [None if 0 <= number < len(elements) else number + _MARKER_BASE for number in numbers]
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

    def _rearranged(self, name: str, direct: Mapping[str, Array], forecast: ShapePropagation) -> Array | None:
        """Compute a tensor from the given values of the direct inputs. Return None if it cannot be computed."""
        if name in direct:
            return direct[name]
        node = self._usage.producer(name)
        if node is None or not self._usage.sources(name, REARRANGING):
            return forecast.values.get(name)
        if node.op_type == "Cast":  # skipped, because a narrower type would destroy the markers
            return self._rearranged(node.input[0], direct, forecast)
        feeds = {}
        for source in filter(None, node.input):
            if (value := self._rearranged(source, direct, forecast)) is None:
                return None
            feeds[source] = value
        return self._forecaster.evaluate(node, feeds).get(name)

    def assess(self, values: dict[str, Array], hints: SizeHints) -> ArgumentValues:
        """Collect the problems that the input values cause in nodes with arguments and in all nodes after them."""
        attempt = ArgumentValues(values, hints)
        forecast = self._forecast(values)
        for node in forecast.steps():
            if node in self.nodes and (violation := proposals.violation(forecast.operands(node))):
                attempt.violations.append(f"{violation} for {node.op_type} {walk.label(node)!r}")
        attempt.inference_failures = sum(node.output[0] in self._affected for node in forecast.refused)
        for (output, _), constraint in forecast.constraints.items():
            if output in self._affected and not constraint.is_met and constraint.relation is not Relation.SLICE:
                attempt.size_conflicts.append(constraint)
        results = chain.from_iterable(node.output for node in forecast.visited)
        for name in results:
            shape = forecast.shape(name)
            if name not in self._affected or shape is None:
                continue
            declared = self._declared(name, values, self._annotations)
            if declared is not None:
                attempt.declaration_conflicts += _declaration_conflicts(shape, declared)
            if 0 in shape and 0 not in (declared or ()):
                attempt.empty_tensors += 1
        attempt.outputs = {node.output[0]: forecast.shape(node.output[0]) or () for node in self.nodes}
        return attempt


def _argument_slots(node: NodeProto) -> list[int]:
    """List the indices of the node's inputs that are arguments, in the order in which they must be drawn."""
    return [slot for slot in proposals.arguments(node.op_type) if slot < len(node.input)]


def _declaration_conflicts(shape: Shape, declared: Shape) -> list[SizeConstraint]:
    """Return a violated `SizeConstraint` for each axis whose size differs from the `declared` one.

    A wrong rank gives one more violation than there are declared axes, so that it counts as the worse result.
    """
    if len(shape) != len(declared):
        return [SizeConstraint(Relation.EQUAL, None, None)] * (len(declared) + 1)
    pairs = (SizeConstraint(Relation.EQUAL, size, wanted) for size, wanted in zip(shape, declared, strict=True))
    return [constraint for constraint in pairs if not constraint.is_met]


def _next_hints(best: ArgumentValues, random: Generator) -> SizeHints:
    """Build the size hints for the next attempt from those of the best attempt so far.

    Most existing hints are kept. One is added for the first pair of conflicting sizes: a node that produced one of the
    two sizes is asked to produce the other.
    """
    hints = {}
    for name, sizes in best.hints.items():
        if random.random() < _CHANCE_TO_KEEP_HINT:
            hints[name] = dict(sizes)
    options = []
    for constraint in (best.size_conflicts or best.declaration_conflicts)[:1]:
        for have, want in ((constraint.left, constraint.right), (constraint.right, constraint.left)):
            for name, shape in best.outputs.items():
                for axis, size in enumerate(shape):
                    if size == have and want:
                        options.append((name, axis, want))
    if options:
        name, axis, want = options[random.integers(len(options))]
        blank = dict.fromkeys(range(len(best.outputs[name])), 0)
        hints[name] = blank | hints.get(name, {}) | {axis: want or 0}
    return hints
