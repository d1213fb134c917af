"""Generates samples for a model, and runs them to see which the unoptimized model accepts.

Ordinary samples cycle through typical values and sizes. Edge-case samples hold unusual ones, such as zeros or an empty
axis. If the model rejects the preferred sizes, the generator learns the graph's size limits, and then tries a list of
fallback sizes. The number of samples depends on an estimate of the model's cost.

A sample's name seeds its random values, so changing a name in this module changes the generated data.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from ortcheck.config.settings import Settings
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs.forecast import ShapePropagator
from ortcheck.inputs.generated import values
from ortcheck.inputs.generated.drawn import SampleResults, SizeSweep
from ortcheck.inputs.generated.limits import Limits
from ortcheck.inputs.generated.validity import Corrected, Validity
from ortcheck.inputs.generated.values import Floats, Integers, Mask, Style
from ortcheck.inputs.roles import Purpose, role_of
from ortcheck.inputs.sizes import Axis, SizeChoice, Sizer
from ortcheck.inputs.usage import Usage
from ortcheck.results import Kind, Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values

__all__ = ["TINY", "Generator", "SampleResults", "SizeSweep"]

logger = logging.getLogger(__name__)

# Ordinary samples cycle through these mask styles and float distributions.
_MASKS = (Mask.RIGHT_PADDED, Mask.LEFT_PADDED, Mask.FULL)
_FLOATS = (Floats.NORMAL, Floats.NORMAL, Floats.POSITIVE, Floats.WIDE, Floats.NORMAL, Floats.NEGATIVE)
# The likeliest to reveal a fault come first, because a costly model gets only the first few.
_EDGE_FLOATS = (Floats.ZEROS, Floats.TINY, Floats.OFFSET, Floats.LARGE, Floats.HALVES)

# A model's cost is measured in bytes of weights. Each input element, and each node beyond `_FREE_NODES`, adds a fixed
# number of bytes. A model below `TINY` gets the most samples, and a model above `_HEAVY` the fewest.
TINY = 2e6
_HEAVY = 125e6
_COST_PER_ELEMENT = 200
_COST_PER_NODE = 20_000
_FREE_NODES = 100

_FALLBACKS_PER_TRIAL = 16  # fallback samples are run in batches, to share one load of the model
_MAX_FALLBACKS_KEPT = 3  # accepted fallback samples that serve as templates for further samples
_MAX_SURVEYED_AXES = 6  # bounds the runs, as each varied axis adds up to six samples
_LARGEST_SMALL_SIZE = 8  # a larger axis is not tried at sizes 2 and 3, only at 1
_NUMBERS_PER_STREAM = 60  # a multiple of the length of every cycle of styles and sizes
# Samples of only 0 and 1 contain many equal values (ties). They are numerous, so only a tiny model with small inputs
# gets them.
_DRAWS_OF_TIES = 24
_MAX_ELEMENTS_FOR_TIES = 1024


@dataclass(frozen=True)
class _Budget:
    """The number of samples of each kind that a model gets, which depends on its cost."""

    ordinary: int
    unseen: int
    """Additional samples for verifying a fix."""
    edge_floats: int
    empty_axes: int


_TINY_BUDGET = _Budget(ordinary=12, unseen=4, edge_floats=5, empty_axes=6)
_USUAL_BUDGET = _Budget(ordinary=6, unseen=4, edge_floats=3, empty_axes=3)
_HEAVY_BUDGET = _Budget(ordinary=3, unseen=2, edge_floats=1, empty_axes=3)


@dataclass(frozen=True)
class _Recipe:
    """The sizes and the value style from which a sample was generated."""

    size_choice: SizeChoice
    style: Style


class Generator:
    """The generator of samples for one model. The same seed gives the same samples."""

    def __init__(self, model: Model, runtime: Runtime, settings: Settings) -> None:
        self._model = model
        self._runtime = runtime
        self._settings = settings
        usage = Usage(model)
        self.roles = {name: role_of(usage, name) for name in model.index.inputs}
        self.sizer = Sizer(usage, self.roles, settings)
        forecaster = ShapePropagator(usage.model)
        self._limits = Limits(usage, forecaster, self.sizer, self.roles)
        self._validity = Validity(usage, forecaster, self.roles, self.sizer, settings.seed)
        self._forbidden: dict[Sample, str] = {}  # samples that ONNX forbids, with the reason
        self._may_have_bad_values: set[Sample] = set()  # samples that may fail because of their values, not their sizes
        self._types = {name: value.type for name, value in model.index.inputs.items()}
        self._recipes: dict[Sample, _Recipe] = {}
        self._working: list[_Recipe] = []  # the recipes of samples that the model accepted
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
        # A text model gets one more sample, of a realistic length.
        self._count = settings.samples or max([self._budget.ordinary, *listed]) + self._is_text
        for name, role in self.roles.items():
            logger.debug("the role of input %s: %s", name, role)
        logger.debug("ordinary samples to generate: %d (estimated model cost: %.1f MB)", self._count, self.cost / 1e6)

    def draw(self) -> SampleResults:
        """Generate the ordinary and edge-case samples, run them on the unoptimized model, and return the results.

        Each rejected ordinary sample is replaced by a sample with sizes that are known to run, if any are found.
        """
        self._has_drawn = True
        ordinary, drawn = self._draw_preferred()
        if drawn.failure:
            return drawn

        rejected = [self._recipes[sample] for sample in ordinary if sample in drawn.rejected]
        if rejected:
            # If the graph itself rules out the rejected sizes, start again within its limits.
            self._limits.learn()
            if not all(self._limits.allows(recipe.size_choice) for recipe in rejected):
                ordinary, drawn = self._draw_preferred()

        working = [sample for sample in ordinary if sample in drawn.accepted]
        if not working:
            working = self._search_for_working(drawn)
        self._working = [self._recipes[sample] for sample in sorted(working, key=self._relies_on_broadcasting)]
        if not working:
            return drawn

        replacements = [self._like_working(number) for number, sample in enumerate(ordinary) if sample not in working]
        if ordinary[0] not in working:  # the edge-case samples have the first sample's sizes, so replace them too
            drawn.accepted = {sample: drawn.accepted[sample] for sample in working if sample in ordinary}
            replacements += self._edges(self._working[0])
        self._attempt(drawn, replacements)
        self._keep_finite(drawn)
        edges_last = sorted(drawn.accepted, key=lambda sample: sample.origin == Origin.EDGE)
        drawn.accepted = {sample: drawn.accepted[sample] for sample in edges_last}
        return drawn

    def survey(self) -> SizeSweep:
        """Run samples that vary one dynamic axis at a time, starting from a sample that the model accepts.

        The survey is empty if the model accepts no sample. A sample that may have failed because of its values is left
        out of `Survey.sizes`.
        """
        survey = SizeSweep()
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
        # A size that fails may run together with other sizes of the remaining axes.
        combinations = []
        for name, by_size in survey.sizes.items():
            for size in [size for size, sample in by_size.items() if sample in survey.rejected][:1]:
                for recipe in self._working[1:_MAX_FALLBACKS_KEPT]:
                    size_choice = self._with_size(recipe.size_choice, name, size)
                    combinations.append(self.sample(f"{name} = {size}, with other sizes", size_choice, recipe.style))
        retried = SampleResults()
        self._attempt(retried, combinations)
        survey.accepted |= retried.accepted
        return survey

    def _estimate_cost(self) -> int:
        """Estimate the cost of one trial from the weights, input elements and nodes, in bytes of weights.

        Time is not measured, because the number of samples must be the same on every machine and in every run.
        """
        elements = self.sizer.elements(self.sizer.preferred(0, heavy=True))
        counted_nodes = max(len(self._model.index.working) - _FREE_NODES, 0)
        return self._model.weight_bytes + _COST_PER_ELEMENT * elements + _COST_PER_NODE * counted_nodes

    def unseen(self, stream: int) -> list[Sample]:
        """Generate additional ordinary samples for verifying a fix. Each `stream` number gives different samples.

        The samples are not run here, so the model may reject some of them.
        """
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
        """Generate samples in which the named axes have the given `sizes`, the most realistic sample first.

        `like` holds the sizes of a sample that runs, which are used for the remaining axes. Later samples make those
        axes small one at a time, because a kernel may accept a batch only with one token, or with an empty cache.
        """
        known = {axis.name: like[axis.name] for axis in self._free_axes() if axis.name in like}
        usual = [self._preferred(0).with_sizes(known), self._preferred(1)]
        size_choices = [self._limits.fit(size_choice.with_sizes(sizes)) for size_choice in usual]
        for axis in self._free_axes()[:_MAX_SURVEYED_AXES]:
            size_choices.append(self._with_size(size_choices[0], axis.name, 1))
        if cache := self.sizer.cache_axis():
            size_choices.append(self._with_size(size_choices[0], cache, 0))
        samples = [self.sample(f"{name}, generated", size_choice, Style()) for size_choice in size_choices]
        return [sample for sample in samples if sample not in self._forbidden]

    def prompt(self, length: int, like: Mapping[str, int]) -> Sample:
        """Generate one unpadded prompt for a decoder, of `length` tokens if the model allows that many.

        `like` holds the sizes of a sample that runs, which are used for the remaining axes.
        """
        known = {axis.name: like[axis.name] for axis in self._free_axes() if axis.name in like}
        size_choice = self._preferred(0).with_sizes(known | self.sizer.prompt_sizes(length))
        return self.sample("a prompt", self._limits.fit(size_choice), Style())

    def may_fail_by_values(self, failure: Failure) -> bool:
        """Return True if the failing node takes an operator argument or a divisor from the model inputs."""
        return self._validity.may_cause(failure)

    def sample(self, name: str, size_choice: SizeChoice, style: Style, *, edge: bool = False) -> Sample:
        """Generate one sample with the given sizes and value style.

        The name seeds the random values, so they do not depend on which other samples were generated.
        """
        random = np.random.default_rng([self._settings.seed, *name.encode()])
        input_shapes = self.sizer.shapes(size_choice)
        past = self.sizer.cached_length(input_shapes)
        filled = values.fill(self._types, self.roles, input_shapes, past, style, random)
        if self.sizer.decoder and (switch := self.sizer.decoder.switch):
            filled[switch] = np.full_like(filled[switch], past > 0)
        corrected = Corrected(filled)
        if self._validity.is_needed and self._loads:
            corrected = self._validity.correct(filled, style, random, is_edge=edge)
        sample = Sample(name, corrected.values, Origin.EDGE if edge else Origin.ORDINARY)
        self._recipes[sample] = _Recipe(size_choice, style)
        if corrected.violation:
            self._forbidden[sample] = corrected.violation
        if corrected.violation or corrected.is_doubtful:
            self._may_have_bad_values.add(sample)
        return sample

    @cached_property
    def _loads(self) -> bool:
        """Whether the unoptimized model loads. Correcting values assumes a well-formed graph, so it requires this."""
        return self._runtime.run(self._model.source or self._model, ()).failure is None

    def _draw_preferred(self) -> tuple[list[Sample], SampleResults]:
        """Generate and run the ordinary samples at the preferred sizes, together with the edge-case samples.

        Return the ordinary samples, and the results of all the samples.
        """
        drawn = SampleResults()
        size_choices = [self._preferred(number) for number in range(self._count)]
        if self._is_text and len(size_choices) > 1:
            size_choices[-1] = self._limits.fit(self.sizer.with_long_text(size_choices[-1], heavy=self.is_heavy))
        ordinary = [self._ordinary(number, size_choice) for number, size_choice in enumerate(size_choices)]
        edges = list(self._edges(self._recipes[ordinary[0]]))
        self._attempt(drawn, ordinary + edges)
        return ordinary, drawn

    def _preferred(self, number: int) -> SizeChoice:
        """Return the preferred sizes for the sample of this number, adjusted to the known limits."""
        return self._limits.fit(self.sizer.preferred(number, heavy=self.is_heavy))

    def _with_size(self, size_choice: SizeChoice, axis: str, size: int) -> SizeChoice:
        """Return the chosen sizes with one axis set to `size`, and the axes that depend on it adjusted to match."""
        return self._limits.fit(size_choice.with_sizes({axis: size}), fixed_axis=axis)

    def _vary(self, axis: str, recipe: _Recipe) -> dict[int, Sample]:
        """Generate samples from the recipe at several sizes of one axis, and return them by size.

        Sizes that break a known limit of the graph are skipped.
        """
        usual = recipe.size_choice.sizes[axis]
        small = [1] if usual > _LARGEST_SMALL_SIZE else [1, 2, 3]
        samples = {}
        for size in dict.fromkeys([usual, 2 * usual, usual + 1, *small]):
            size_choice = self._with_size(recipe.size_choice, axis, size)
            if self._limits.allows(size_choice):
                samples[size] = self.sample(f"{axis} = {size}", size_choice, recipe.style)
        return samples

    def _fails_by_its_values(self, sample: Sample, drawn: SampleResults) -> bool:
        """Return True if the sample was rejected and its values, rather than its sizes, may be the cause."""
        failure = drawn.rejected.get(sample)
        return failure is not None and (sample in self._may_have_bad_values or self._validity.may_cause(failure))

    def _attempt(self, drawn: SampleResults, samples: Sequence[Sample]) -> None:
        """Run the samples and record the results in `drawn`. A sample that ONNX forbids is rejected without a run."""
        if samples:
            drawn.attempt(self._model, self._runtime, [sample for sample in samples if sample not in self._forbidden])
        for sample in samples:
            if sample in self._forbidden:
                drawn.reject(sample, Failure(Kind.RUN_ERROR, f"the generated values give {self._forbidden[sample]}"))

    def _relies_on_broadcasting(self, sample: Sample) -> bool:
        """Return True if a dynamic axis other than the batch has size 1 in the sample.

        Broadcasting lets size 1 run where no other size would, so such a sample says little about the model.
        """
        sizes = self._recipes[sample].size_choice.sizes
        return any(sizes[axis.name] == 1 for axis in self.sizer.axes if not axis.is_batch)

    def _has(self, purpose: Purpose) -> bool:
        return any(role.purpose is purpose for role in self.roles.values())

    def _ordinary(
        self, number: int, size_choice: SizeChoice, integers: Integers = Integers.VARIED, combination: int | None = None
    ) -> Sample:
        """Generate an ordinary sample. `number` selects its name, float distribution and mask style."""
        if combination is None:
            combination = number
        floats = _FLOATS[number % len(_FLOATS)]
        mask = _MASKS[number % len(_MASKS)]
        name = f"sample {number + 1}"
        if self._has(Purpose.MASK):
            name += f", {mask} mask"
        return self.sample(name, size_choice, Style(floats, integers, mask, combination))

    def _like_working(self, number: int) -> Sample:
        """Generate the ordinary sample of this number, using the sizes of a sample that the model accepted."""
        recipe = self._working[number % len(self._working)]
        # Even-numbered samples keep the switch values that are known to run.
        combination = number // 2 if number % 2 else recipe.style.combination
        return self._ordinary(number, recipe.size_choice, recipe.style.integers, combination)

    def _search_for_working(self, drawn: SampleResults) -> list[Sample]:
        """Try fallback sizes and values, and return a few samples that the model accepts, or an empty list."""
        logger.debug("the model rejects all the preferred input sizes; trying other sizes")
        candidates = self._fallback_samples()
        while batch := list(islice(candidates, _FALLBACKS_PER_TRIAL)):
            found = SampleResults()
            self._attempt(found, batch)
            if found.accepted:
                return sorted(found.accepted, key=self._relies_on_broadcasting)[:_MAX_FALLBACKS_KEPT]
            failures = [*drawn.rejected.values(), *found.rejected.values()]
            if any(failure.kind == Kind.HANG for failure in failures):
                break  # each further sample could cost a whole timeout
        return []

    def _fallback_samples(self) -> Iterator[Sample]:
        """Yield samples at each fallback size: first with varied integers, then with all ones, then all zeros."""
        integer_styles = [Integers.VARIED]
        if any(array.dtype.kind in "iu" for array in self._first_arrays().values()):
            integer_styles += [Integers.ONES, Integers.ZEROS]
        combinations = (0, 1) if self._has(Purpose.CHOICE) else (0,)
        for integers in integer_styles:
            seen = set()
            for size_choice in map(self._limits.tied, self.sizer.fallbacks()):
                input_shapes = tuple(self.sizer.shapes(size_choice).values())
                if input_shapes in seen:
                    continue
                seen.add(input_shapes)
                for combination in combinations:
                    yield self._ordinary(0, size_choice, integers, combination)

    def _keep_finite(self, drawn: SampleResults) -> None:
        """Replace each ordinary sample that gives NaN or infinity with positive inputs, if those give finite outputs.

        The original values were then outside the model's domain, so the original is kept as an edge-case sample.
        """
        positive_versions = {}
        for sample, outputs in drawn.accepted.items():
            if sample.origin == Origin.ORDINARY and not _all_finite(outputs):
                recipe = self._recipes[sample]
                positive_versions[sample] = self.sample(
                    sample.name, recipe.size_choice, replace(recipe.style, floats=Floats.POSITIVE)
                )
        retried = SampleResults()
        self._attempt(retried, list(positive_versions.values()))
        for sample, positive in positive_versions.items():
            if positive in retried.accepted and _all_finite(retried.accepted[positive]):
                edge = Sample(f"{sample.name} with values that give NaN or infinity", sample.values, Origin.EDGE)
                drawn.accepted[positive] = retried.accepted[positive]
                drawn.accepted[edge] = drawn.accepted.pop(sample)

    def _edges(self, recipe: _Recipe) -> Iterator[Sample]:
        """Yield edge-case samples based on the recipe, each with unusual values or with an empty axis."""
        size_choice = recipe.size_choice
        if not self._is_tiny:
            single_rows = {axis.name: 1 for axis in self._free_axes() if axis.is_batch}
            size_choice = self._limits.fit(size_choice.with_sizes(single_rows))
        for name, style in self._edge_styles(recipe.style):
            yield self.sample(name, size_choice, style, edge=True)
        for axis in self._free_axes()[: self._budget.empty_axes]:
            yield self.sample(f"{axis.name} = 0", self._with_size(size_choice, axis.name, 0), recipe.style, edge=True)

    def _edge_styles(self, usual: Style) -> Iterator[tuple[str, Style]]:
        """Yield the sample name and value style of each edge case that applies to the model's inputs."""
        arrays = self._first_arrays()
        float_sizes = []
        for name, array in arrays.items():
            if array.dtype.kind == "f" and self.roles[name].purpose is Purpose.DATA:
                float_sizes.append(array.size)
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
        # "a mask of zeros" below has the same style, so it already includes a length of 0.
        if self._has(Purpose.LENGTH) and not (self._is_tiny and self._has(Purpose.MASK)):
            yield "a length of 0", replace(usual, mask=Mask.EMPTY)
        if self._has(Purpose.MASK):
            yield "a mask that holds a 2", replace(usual, mask=Mask.WITH_A_TWO)
            if self._is_tiny:
                yield "a mask of zeros", replace(usual, mask=Mask.EMPTY)

    def _free_axes(self) -> list[Axis]:
        """List the dynamic axes that the user did not size and that need not equal another axis."""
        bound = {*self.sizer.pinned, *self._limits.leaders}
        return [axis for axis in self.sizer.axes if axis.name not in bound]

    def _first_arrays(self) -> dict[str, Array]:
        """Return the input arrays of the first generated sample. A sequence is represented by its first tensor."""
        first = next(iter(self._recipes))
        return {name: value[0] if isinstance(value, list) else value for name, value in first.values.items()}


def _all_finite(outputs: Values) -> bool:
    """Return True if no float tensor among the outputs contains NaN or infinity."""
    arrays = (value for value in outputs.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return all(np.isfinite(array).all() for array in arrays)
