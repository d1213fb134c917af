"""Invents samples, and keeps those that the unoptimized model accepts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from ortcheck import results
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs import values
from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.limits import Limits
from ortcheck.inputs.roles import Kind, Usage
from ortcheck.inputs.sizes import Layout, Sizer
from ortcheck.inputs.validity import Mended, Validity
from ortcheck.inputs.values import Style
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values

_MASKS = ("right-padded", "left-padded", "full")
_FLOATS = ("normal", "normal", "positive", "wide", "normal", "negative")
TINY, _HEAVY = 2e6, 125e6  # bytes, as `Generator.cost` counts them
_LADDER_STEP = 16


@dataclass
class Drawn:
    """Samples, with what the unoptimized model made of each."""

    accepted: dict[Sample, Values] = field(default_factory=dict)
    rejected: dict[Sample, Failure] = field(default_factory=dict)
    failure: Failure | None = None
    """Why the model does not load."""

    def attempt(self, model: Model, runtime: Runtime, samples: Sequence[Sample]) -> None:
        outcome = runtime.run(model.source or model, samples)
        self.failure = outcome.failure
        for sample, result in outcome.runs.items():
            if isinstance(result, Failure):
                self.rejected[sample] = result
            elif unread := [name for name in model.index.outputs if name not in result]:
                raise UncheckedError(
                    f"numpy cannot hold the type of output {unread[0]!r}; cast it to float in the model."
                )
            else:
                self.accepted[sample] = result


@dataclass
class Survey(Drawn):
    sizes: dict[str, dict[int, Sample]] = field(default_factory=dict)
    """For each axis, samples that differ in its size alone."""


class Generator:
    def __init__(self, model: Model, runtime: Runtime, settings: Settings) -> None:
        self._model, self._runtime, self._settings = model, runtime, settings
        usage = Usage(model)
        self.roles = {name: usage.role(name) for name in model.index.inputs}
        self.sizer = Sizer(usage, self.roles, settings)
        forecaster = Forecaster(usage.model)
        self._limits = Limits(usage, forecaster, self.sizer, self.roles)
        self._validity = Validity(usage, forecaster, self.roles, self.sizer, settings.seed)
        self._forbidden: dict[Sample, str] = {}
        self._doubtful: set[Sample] = set()
        self._types = {name: value.type for name, value in model.index.inputs.items()}
        self._recipes: dict[Sample, tuple[Layout, Style]] = {}
        self._working: list[tuple[Layout, Style]] = []
        elements = sum(map(math.prod, self.sizer.shapes(self.sizer.preferred(0, heavy=True)).values()))
        self.cost = model.weight_bytes + 200 * elements + 20_000 * max(len(model.index.working) - 100, 0)
        """A stand-in for the time of a trial. No clock may decide how many samples there are."""
        self.is_heavy = self.cost > _HEAVY
        usual = 12 if self.cost < TINY else 3 if self.is_heavy else 6
        self._count = settings.samples or max([usual, *map(len, settings.dim.values())])

    def draw(self) -> Drawn:
        """Ordinary samples, then edge ones."""
        ordinary, drawn = self._draw_preferred()
        if drawn.failure:
            return drawn
        if rejected := [sample for sample in ordinary if sample in drawn.rejected]:
            self._limits.learn()
            if not all(self._limits.allows(self._recipes[sample][0]) for sample in rejected):
                ordinary, drawn = self._draw_preferred()
        working = [sample for sample in ordinary if sample in drawn.accepted] or self._climb(drawn)
        self._working = sorted((self._recipes[sample] for sample in working), key=self._leans_on_broadcasting)
        if not working:
            return drawn
        more = [self._like_working(k) for k, sample in enumerate(ordinary) if sample not in working]
        if ordinary[0] not in working:  # the edge samples were built on it
            drawn.accepted = {sample: drawn.accepted[sample] for sample in working if sample in ordinary}
            more += self._edges(*self._working[0])
        self._attempt(drawn, more)
        self._keep_finite(drawn)
        drawn.accepted = dict(sorted(drawn.accepted.items(), key=lambda item: item[0].origin == Origin.EDGE))
        return drawn

    def survey(self) -> Survey:
        """After `draw`: vary each axis alone, around a sample that runs."""
        survey = Survey()
        for layout, style in self._working[:1]:
            for axis in self._free()[:6]:
                size = layout.sizes[axis]
                sizes = dict.fromkeys([size, 2 * size, size + 1, *[1, 2, 3][: 1 if size > 8 else 3]])
                layouts = {n: self._with_size(layout, axis, n) for n in sizes}
                layouts = {n: other for n, other in layouts.items() if self._limits.allows(other)}
                survey.sizes[axis] = {n: self.sample(f"{axis} = {n}", other, style) for n, other in layouts.items()}
        self._attempt(survey, [sample for by_size in survey.sizes.values() for sample in by_size.values()])
        for axis, by_size in survey.sizes.items():
            survey.sizes[axis] = {n: s for n, s in by_size.items() if not self._fails_by_its_values(s, survey)}
        return survey

    def unseen(self, stream: int) -> list[Sample]:
        """More ordinary samples for a proof, other ones for each `stream`. The model may reject some."""
        first = 60 * stream
        samples = [
            self._like_working(k)
            if self._working and k % 2
            else self._ordinary(k, self._preferred(k - first + 2 * stream))
            for k in range(first, first + (2 if self.is_heavy else 4))
        ]
        return [sample for sample in samples if sample not in self._forbidden]

    def sample(self, name: str, layout: Layout, style: Style, *, edge: bool = False) -> Sample:
        random = np.random.default_rng([self._settings.seed, *name.encode()])
        past = self.sizer.cached_length(layout) or 0
        filled = values.fill(self._types, self.roles, self.sizer.shapes(layout), past, style, random)
        mended = Mended(filled)
        if self._validity.is_needed and self._loads:
            mended = self._validity.mend(filled, style, random, is_edge=edge)
        sample = Sample(name, mended.values, Origin.EDGE if edge else Origin.ORDINARY)
        self._recipes[sample] = layout, style
        if mended.violation:
            self._forbidden[sample] = mended.violation
        if mended.violation or mended.is_doubtful:
            self._doubtful.add(sample)
        return sample

    @cached_property
    def _loads(self) -> bool:
        return self._runtime.run(self._model.source or self._model, ()).failure is None

    def _draw_preferred(self) -> tuple[list[Sample], Drawn]:
        """The ordinary samples at the preferred sizes, and how they and the edge samples fared."""
        drawn = Drawn()
        ordinary = [self._ordinary(k, self._preferred(k)) for k in range(self._count)]
        edges = list(self._edges(*self._recipes[ordinary[0]]))
        self._attempt(drawn, ordinary + edges)
        return ordinary, drawn

    def _preferred(self, number: int) -> Layout:
        return self._limits.fit(self.sizer.preferred(number, heavy=self.is_heavy))

    def _with_size(self, layout: Layout, axis: str, size: int) -> Layout:
        """The axes that depend on this one change with it."""
        return self._limits.fit(replace(layout, sizes={**layout.sizes, axis: size}), held=axis)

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
                drawn.rejected[sample] = Failure(
                    results.Kind.RUN_ERROR, f"the invented values give {self._forbidden[sample]}"
                )

    def _leans_on_broadcasting(self, recipe: tuple[Layout, Style]) -> bool:
        """An axis of 1 runs where no other size would, and so says little about the model."""
        return any(recipe[0].sizes[axis.name] == 1 for axis in self.sizer.axes if not axis.is_batch)

    def _has(self, kind: Kind) -> bool:
        return any(role.kind is kind for role in self.roles.values())

    def _ordinary(self, number: int, layout: Layout, integers: str = "varied", turn: int | None = None) -> Sample:
        mask = _MASKS[number % len(_MASKS)]
        style = Style(_FLOATS[number % len(_FLOATS)], integers, mask, number if turn is None else turn)
        return self.sample(f"sample {number + 1}" + f", {mask} mask" * self._has(Kind.MASK), layout, style)

    def _like_working(self, number: int) -> Sample:
        layout, style = self._working[number % len(self._working)]
        # Half of them keep the switches that are known to run.
        return self._ordinary(number, layout, style.integers, number // 2 if number % 2 else style.turn)

    def _climb(self, drawn: Drawn) -> list[Sample]:
        """Search for sizes and values that run."""
        rungs = self._rungs()
        while step := list(islice(rungs, _LADDER_STEP)):
            found = Drawn()
            self._attempt(found, step)
            if found.accepted:
                return sorted(found.accepted, key=lambda s: self._leans_on_broadcasting(self._recipes[s]))[:3]
            if any(failure.kind == "hang" for failure in (*drawn.rejected.values(), *found.rejected.values())):
                break
        return []

    def _rungs(self) -> Iterator[Sample]:
        has_integers = any(value.dtype.kind in "iu" for value in self._arrays(next(iter(self._recipes))))
        for integers in ("varied", "ones", "zeros") if has_integers else ("varied",):
            seen = set()
            for layout in map(self._limits.tied, self.sizer.ladder()):
                if (key := tuple(self.sizer.shapes(layout).values())) not in seen:
                    seen.add(key)
                    for turn in (0, 1) if self._has(Kind.CHOICE) else (0,):
                        yield self._ordinary(0, layout, integers, turn)

    def _keep_finite(self, drawn: Drawn) -> None:
        """Values outside a model's domain make edge samples, if positive ones avoid the NaN."""
        spoilt = [s for s, outputs in drawn.accepted.items() if s.origin == Origin.ORDINARY and not _finite(outputs)]
        twins = {}
        for sample in spoilt:
            layout, style = self._recipes[sample]
            twins[sample] = self.sample(sample.name, layout, replace(style, floats="positive"))
        retried = Drawn()
        self._attempt(retried, list(twins.values()))
        for sample, twin in twins.items():
            if twin in retried.accepted and _finite(retried.accepted[twin]):
                edge = Sample(f"{sample.name} with values that give NaN or infinity", sample.values, Origin.EDGE)
                drawn.accepted |= {twin: retried.accepted[twin], edge: drawn.accepted.pop(sample)}

    def _edges(self, layout: Layout, usual: Style) -> Iterator[Sample]:
        arrays = self._arrays(next(iter(self._recipes)))
        floats = [
            value
            for name, value in zip(self.roles, arrays, strict=True)
            if value.dtype.kind == "f" and self.roles[name].kind is Kind.DATA
        ]
        tiny = self.cost < TINY
        if not tiny:
            layout = replace(layout, sizes={**layout.sizes, **dict.fromkeys(self._free(batch=True), 1)})
            layout = self._limits.fit(layout)
        styles: dict[str, Style] = {}
        for kind in ("zeros", "tiny", "offset", "large", "halves")[: 5 if tiny else 1 if self.is_heavy else 3]:
            styles |= {f"{kind} as values": replace(usual, floats=kind)} if floats else {}
        for number in range(24 if tiny and 0 < sum(value.size for value in floats) <= 1024 else 0):
            styles[f"values of 0 and 1, draw {number + 1}"] = replace(usual, floats="ties")
        if any(value.dtype.kind == "i" for value in arrays):
            styles["negative ids"] = replace(usual, integers="negative")
            styles |= {"integers all zero": replace(usual, integers="zeros")} if tiny else {}
        if self._has(Kind.MASK):
            styles["a mask that holds a 2"] = replace(usual, mask="two")
            styles |= {"a mask of zeros": replace(usual, mask="empty")} if tiny else {}
        for name, style in styles.items():
            yield self.sample(name, layout, style, edge=True)
        for axis in self._free()[: 6 if tiny else 3]:
            yield self.sample(f"{axis} = 0", self._with_size(layout, axis, 0), usual, edge=True)

    def _free(self, *, batch: bool = False) -> list[str]:
        axes = [axis for axis in self.sizer.axes if axis.name not in self.sizer.pinned]
        axes = [axis for axis in axes if axis.name not in self._limits.leaders]
        return [axis.name for axis in axes if axis.is_batch or not batch]

    @staticmethod
    def _arrays(sample: Sample) -> list[Array]:
        return [value[0] if isinstance(value, list) else value for value in sample.values.values()]


def _finite(outputs: Values) -> bool:
    arrays = (value for value in outputs.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return all(np.isfinite(array).all() for array in arrays)
