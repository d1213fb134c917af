"""Invents samples, and keeps those that the unoptimized model accepts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from ortcheck.config.settings import Settings
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.generated import values
from ortcheck.inputs.generated.drawn import Drawn, Survey
from ortcheck.inputs.generated.limits import Limits
from ortcheck.inputs.generated.validity import Corrected, Validity
from ortcheck.inputs.generated.values import Floats, Integers, Mask, Style
from ortcheck.inputs.roles import Purpose, role_of
from ortcheck.inputs.sizes import Axis, SizeChoice, Sizer
from ortcheck.inputs.usage import Usage
from ortcheck.results import Kind, Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values

__all__ = ["TINY", "Drawn", "Generator", "Survey"]

logger = logging.getLogger(__name__)

# Ordinary samples cycle through these.
_MASKS = (Mask.RIGHT_PADDED, Mask.LEFT_PADDED, Mask.FULL)
_FLOATS = (Floats.NORMAL, Floats.NORMAL, Floats.POSITIVE, Floats.WIDE, Floats.NORMAL, Floats.NEGATIVE)
_EDGE_FLOATS = (Floats.ZEROS, Floats.TINY, Floats.OFFSET, Floats.LARGE, Floats.HALVES)  # the most telling first

# A model's cost is counted in bytes of weights. Its inputs and nodes are converted to those.
TINY = 2e6
_HEAVY = 125e6
_COST_PER_ELEMENT = 200
_COST_PER_NODE = 20_000
_FREE_NODES = 100

_FALLBACKS_PER_TRIAL = 16
_MAX_FALLBACKS_KEPT = 3
_MAX_SURVEYED_AXES = 6
_LARGEST_SMALL_SIZE = 8
_NUMBERS_PER_STREAM = 60  # a multiple of the length of every cycle of styles and sizes
_DRAWS_OF_TIES = 24
_MAX_ELEMENTS_FOR_TIES = 1024


@dataclass(frozen=True)
class _Budget:
    """How many samples of each sort a model's cost allows."""

    ordinary: int
    unseen: int
    edge_floats: int
    empty_axes: int


_TINY_BUDGET = _Budget(ordinary=12, unseen=4, edge_floats=5, empty_axes=6)
_USUAL_BUDGET = _Budget(ordinary=6, unseen=4, edge_floats=3, empty_axes=3)
_HEAVY_BUDGET = _Budget(ordinary=3, unseen=2, edge_floats=1, empty_axes=3)


@dataclass(frozen=True)
class _Recipe:
    """What a sample was made from."""

    layout: SizeChoice
    style: Style


class Generator:
    """Invents the samples for one model. The same seed gives the same samples."""

    def __init__(self, model: Model, runtime: Runtime, settings: Settings) -> None:
        self._model = model
        self._runtime = runtime
        self._settings = settings
        usage = Usage(model)
        self.roles = {name: role_of(usage, name) for name in model.index.inputs}
        self.sizer = Sizer(usage, self.roles, settings)
        forecaster = Forecaster(usage.model)
        self._limits = Limits(usage, forecaster, self.sizer, self.roles)
        self._validity = Validity(usage, forecaster, self.roles, self.sizer, settings.seed)
        self._forbidden: dict[Sample, str] = {}  # with what ONNX forbids in each
        self._doubtful: set[Sample] = set()  # their values, and not their sizes, may make them fail
        self._types = {name: value.type for name, value in model.index.inputs.items()}
        self._recipes: dict[Sample, _Recipe] = {}
        self._working: list[_Recipe] = []
        self._has_drawn = False
        self.cost = self._estimate_cost()
        self.is_heavy = self.cost > _HEAVY
        self._is_tiny = self.cost < TINY
        if self._is_tiny:
            self._budget = _TINY_BUDGET
        elif self.is_heavy:
            self._budget = _HEAVY_BUDGET
        else:
            self._budget = _USUAL_BUDGET
        # Each size that the user listed gets a sample.
        listed = [len(sizes) for sizes in settings.dim.values()]
        self._is_text = bool(self.sizer.token_axes())
        self._count = settings.samples or max([self._budget.ordinary, *listed]) + self._is_text
        for name, role in self.roles.items():
            logger.debug("the role of input %s: %s", name, role)
        logger.debug("inventing %d ordinary samples, as one trial weighs about %.1f MB", self._count, self.cost / 1e6)

    def draw(self) -> Drawn:
        """Invent and run the samples of a check: ordinary ones, then edge ones."""
        self._has_drawn = True
        ordinary, drawn = self._draw_preferred()
        if drawn.failure:
            return drawn

        rejected = [self._recipes[sample] for sample in ordinary if sample in drawn.rejected]
        if rejected:
            self._limits.learn()
            if not all(self._limits.allows(recipe.layout) for recipe in rejected):
                ordinary, drawn = self._draw_preferred()

        working = [sample for sample in ordinary if sample in drawn.accepted]
        if not working:
            working = self._search_for_working(drawn)
        self._working = [self._recipes[sample] for sample in sorted(working, key=self._leans_on_broadcasting)]
        if not working:
            return drawn

        replacements = [self._like_working(number) for number, sample in enumerate(ordinary) if sample not in working]
        if ordinary[0] not in working:  # the edge samples were built on it
            drawn.accepted = {sample: drawn.accepted[sample] for sample in working if sample in ordinary}
            replacements += self._edges(self._working[0])
        self._attempt(drawn, replacements)
        self._keep_finite(drawn)
        edges_last = sorted(drawn.accepted, key=lambda sample: sample.origin == Origin.EDGE)
        drawn.accepted = {sample: drawn.accepted[sample] for sample in edges_last}
        return drawn

    def survey(self) -> Survey:
        """Vary each axis alone, around a sample that runs."""
        survey = Survey()
        if not self._has_drawn:
            self.draw()
        if not self._working:
            return survey
        samples: list[Sample] = []
        for axis in self._free_axes()[:_MAX_SURVEYED_AXES]:
            survey.sizes[axis.name] = self._vary(axis.name, self._working[0])
            samples += survey.sizes[axis.name].values()
        self._attempt(survey, samples)
        for by_size in survey.sizes.values():
            for size, sample in list(by_size.items()):
                if self._fails_by_its_values(sample, survey):
                    del by_size[size]
        return survey

    def _estimate_cost(self) -> int:
        """A stand-in for the time of a trial. No clock may decide how many samples there are."""
        elements = self.sizer.elements(self.sizer.preferred(0, heavy=True))
        paid_nodes = max(len(self._model.index.working) - _FREE_NODES, 0)
        return self._model.weight_bytes + _COST_PER_ELEMENT * elements + _COST_PER_NODE * paid_nodes

    def unseen(self, stream: int) -> list[Sample]:
        """More ordinary samples for a proof, other ones for each `stream`. The model may reject some."""
        samples = []
        for offset in range(self._budget.unseen):
            number = _NUMBERS_PER_STREAM * stream + offset
            if self._working and number % 2:
                sample = self._like_working(number)
            else:
                sample = self._ordinary(number, self._preferred(offset + 2 * stream))
            if sample not in self._forbidden:
                samples.append(sample)
        return samples

    def with_sizes(self, name: str, sizes: Mapping[str, int], like: Mapping[str, int]) -> list[Sample]:
        """Generate samples that have these sizes of the named axes, the likeliest to be realistic first.

        A kernel may take a batch only with one token, or with an empty cache. So the other axes are made small in turn.
        `like` has the sizes of a sample that runs, for the axes that the user did not name.
        """
        known = {axis.name: like[axis.name] for axis in self._free_axes() if axis.name in like}
        usual = [self._preferred(0).with_sizes(known), self._preferred(1)]
        layouts = [self._limits.fit(layout.with_sizes(sizes)) for layout in usual]
        for axis in self._free_axes()[:_MAX_SURVEYED_AXES]:
            layouts.append(self._with_size(layouts[0], axis.name, 1))
        if cache := self.sizer.cache_axis():
            layouts.append(self._with_size(layouts[0], cache, 0))
        samples = [self.sample(f"{name}, generated", layout, Style()) for layout in layouts]
        return [sample for sample in samples if sample not in self._forbidden]

    def may_fail_by_values(self, failure: Failure) -> bool:
        """Return True if the failing node takes an argument or a divisor from the inputs."""
        return self._validity.may_cause(failure)

    def sample(self, name: str, layout: SizeChoice, style: Style, *, edge: bool = False) -> Sample:
        """Invent one sample. Its name seeds its values, so they do not depend on the other samples."""
        random = np.random.default_rng([self._settings.seed, *name.encode()])
        past = self.sizer.cached_length(layout) or 0
        filled = values.fill(self._types, self.roles, self.sizer.shapes(layout), past, style, random)
        corrected = Corrected(filled)
        if self._validity.is_needed and self._loads:
            corrected = self._validity.correct(filled, style, random, is_edge=edge)
        sample = Sample(name, corrected.values, Origin.EDGE if edge else Origin.ORDINARY)
        self._recipes[sample] = _Recipe(layout, style)
        if corrected.violation:
            self._forbidden[sample] = corrected.violation
        if corrected.violation or corrected.is_doubtful:
            self._doubtful.add(sample)
        return sample

    @cached_property
    def _loads(self) -> bool:
        return self._runtime.run(self._model.source or self._model, ()).failure is None

    def _draw_preferred(self) -> tuple[list[Sample], Drawn]:
        """The ordinary samples at the preferred sizes, and how they and the edge samples fared."""
        drawn = Drawn()
        layouts = [self._preferred(number) for number in range(self._count)]
        if self._is_text and len(layouts) > 1:
            layouts[-1] = self._limits.fit(self.sizer.with_long_text(layouts[-1], heavy=self.is_heavy))
        ordinary = [self._ordinary(number, layout) for number, layout in enumerate(layouts)]
        edges = list(self._edges(self._recipes[ordinary[0]]))
        self._attempt(drawn, ordinary + edges)
        return ordinary, drawn

    def _preferred(self, number: int) -> SizeChoice:
        return self._limits.fit(self.sizer.preferred(number, heavy=self.is_heavy))

    def _with_size(self, layout: SizeChoice, axis: str, size: int) -> SizeChoice:
        """The axes that depend on this one change with it."""
        return self._limits.fit(layout.with_sizes({axis: size}), held=axis)

    def _vary(self, axis: str, recipe: _Recipe) -> dict[int, Sample]:
        """Samples like the recipe's at other sizes of one axis, as far as the graph allows those."""
        usual = recipe.layout.sizes[axis]
        small = [1] if usual > _LARGEST_SMALL_SIZE else [1, 2, 3]
        samples = {}
        for size in dict.fromkeys([usual, 2 * usual, usual + 1, *small]):
            layout = self._with_size(recipe.layout, axis, size)
            if self._limits.allows(layout):
                samples[size] = self.sample(f"{axis} = {size}", layout, recipe.style)
        return samples

    def _fails_by_its_values(self, sample: Sample, drawn: Drawn) -> bool:
        """Such a failure says nothing of the sample's sizes."""
        failure = drawn.rejected.get(sample)
        return failure is not None and (sample in self._doubtful or self._validity.may_cause(failure))

    def _attempt(self, drawn: Drawn, samples: Sequence[Sample]) -> None:
        """A sample that ONNX forbids counts as rejected, whatever the runtime would make of it."""
        if samples:
            drawn.attempt(self._model, self._runtime, [sample for sample in samples if sample not in self._forbidden])
        for sample in samples:
            if sample in self._forbidden:
                drawn.reject(sample, Failure(Kind.RUN_ERROR, f"the invented values give {self._forbidden[sample]}"))

    def _leans_on_broadcasting(self, sample: Sample) -> bool:
        """An axis of 1 runs where no other size would, and so says little about the model."""
        sizes = self._recipes[sample].layout.sizes
        return any(sizes[axis.name] == 1 for axis in self.sizer.axes if not axis.is_batch)

    def _has(self, purpose: Purpose) -> bool:
        return any(role.purpose is purpose for role in self.roles.values())

    def _ordinary(
        self, number: int, layout: SizeChoice, integers: Integers = Integers.VARIED, combination: int | None = None
    ) -> Sample:
        if combination is None:
            combination = number
        floats = _FLOATS[number % len(_FLOATS)]
        mask = _MASKS[number % len(_MASKS)]
        name = f"sample {number + 1}"
        if self._has(Purpose.MASK):
            name += f", {mask} mask"
        return self.sample(name, layout, Style(floats, integers, mask, combination))

    def _like_working(self, number: int) -> Sample:
        recipe = self._working[number % len(self._working)]
        # Half of them keep the switches that are known to run.
        combination = number // 2 if number % 2 else recipe.style.combination
        return self._ordinary(number, recipe.layout, recipe.style.integers, combination)

    def _search_for_working(self, drawn: Drawn) -> list[Sample]:
        """Search for sizes and values that run."""
        logger.debug("no preferred size runs, so other sizes are tried")
        candidates = self._fallback_samples()
        while batch := list(islice(candidates, _FALLBACKS_PER_TRIAL)):
            found = Drawn()
            self._attempt(found, batch)
            if found.accepted:
                return sorted(found.accepted, key=self._leans_on_broadcasting)[:_MAX_FALLBACKS_KEPT]
            failures = [*drawn.rejected.values(), *found.rejected.values()]
            if any(failure.kind == Kind.HANG for failure in failures):
                break  # each further sample could cost a whole timeout
        return []

    def _fallback_samples(self) -> Iterator[Sample]:
        integer_styles = [Integers.VARIED]
        if any(array.dtype.kind in "iu" for array in self._first_arrays().values()):
            integer_styles += [Integers.ONES, Integers.ZEROS]
        combinations = (0, 1) if self._has(Purpose.CHOICE) else (0,)
        for integers in integer_styles:
            seen = set()
            for layout in map(self._limits.tied, self.sizer.fallbacks()):
                input_shapes = tuple(self.sizer.shapes(layout).values())
                if input_shapes in seen:
                    continue
                seen.add(input_shapes)
                for combination in combinations:
                    yield self._ordinary(0, layout, integers, combination)

    def _keep_finite(self, drawn: Drawn) -> None:
        """Values outside a model's domain make edge samples, if positive ones avoid the NaN."""
        twins = {}
        for sample, outputs in drawn.accepted.items():
            if sample.origin == Origin.ORDINARY and not _finite(outputs):
                recipe = self._recipes[sample]
                twins[sample] = self.sample(sample.name, recipe.layout, replace(recipe.style, floats=Floats.POSITIVE))
        retried = Drawn()
        self._attempt(retried, list(twins.values()))
        for sample, twin in twins.items():
            if twin in retried.accepted and _finite(retried.accepted[twin]):
                edge = Sample(f"{sample.name} with values that give NaN or infinity", sample.values, Origin.EDGE)
                drawn.accepted[twin] = retried.accepted[twin]
                drawn.accepted[edge] = drawn.accepted.pop(sample)

    def _edges(self, recipe: _Recipe) -> Iterator[Sample]:
        """Samples like the recipe's, but with unusual values or an empty axis."""
        layout = recipe.layout
        if not self._is_tiny:
            single_rows = {axis.name: 1 for axis in self._free_axes() if axis.is_batch}
            layout = self._limits.fit(layout.with_sizes(single_rows))
        for name, style in self._edge_styles(recipe.style):
            yield self.sample(name, layout, style, edge=True)
        for axis in self._free_axes()[: self._budget.empty_axes]:
            yield self.sample(f"{axis.name} = 0", self._with_size(layout, axis.name, 0), recipe.style, edge=True)

    def _edge_styles(self, usual: Style) -> Iterator[tuple[str, Style]]:
        """The unusual values that suit the model's inputs, each with the name of its sample."""
        arrays = self._first_arrays()
        float_sizes = [
            array.size
            for name, array in arrays.items()
            if array.dtype.kind == "f" and self.roles[name].purpose is Purpose.DATA
        ]
        if float_sizes:
            for floats in _EDGE_FLOATS[: self._budget.edge_floats]:
                yield f"{floats} as values", replace(usual, floats=floats)
        if self._is_tiny and 0 < sum(float_sizes) <= _MAX_ELEMENTS_FOR_TIES:
            for number in range(_DRAWS_OF_TIES):
                yield f"values of 0 and 1, draw {number + 1}", replace(usual, floats=Floats.TIES)
        if any(array.dtype.kind == "i" for array in arrays.values()):
            yield "negative ids", replace(usual, integers=Integers.NEGATIVE)
            if self._is_tiny:
                yield "integers all zero", replace(usual, integers=Integers.ZEROS)
        if self._has(Purpose.LENGTH) and not (self._is_tiny and self._has(Purpose.MASK)):
            yield "a length of 0", replace(usual, mask=Mask.EMPTY)
        if self._has(Purpose.MASK):
            yield "a mask that holds a 2", replace(usual, mask=Mask.WITH_A_TWO)
            if self._is_tiny:
                yield "a mask of zeros", replace(usual, mask=Mask.EMPTY)

    def _free_axes(self) -> list[Axis]:
        """Those that the user did not size and that follow no other axis."""
        bound = {*self.sizer.pinned, *self._limits.leaders}
        return [axis for axis in self.sizer.axes if axis.name not in bound]

    def _first_arrays(self) -> dict[str, Array]:
        """The inputs of the first sample that was invented. A sequence is represented by its first item."""
        first = next(iter(self._recipes))
        return {name: value[0] if isinstance(value, list) else value for name, value in first.values.items()}


def _finite(outputs: Values) -> bool:
    arrays = (value for value in outputs.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return all(np.isfinite(array).all() for array in arrays)
