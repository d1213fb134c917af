"""Judges each rewritten region on the reference's own values, so that no error is carried from one to the next."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ortcheck.compare.metrics.difference import Difference, difference_of
from ortcheck.compare.regions import batches
from ortcheck.compare.regions.branches import take_branches
from ortcheck.compare.regions.measurement import Measurement, describe
from ortcheck.compare.regions.split import Regions, can_cut, feeds, result_name
from ortcheck.compare.rounding import noise, precision, quantized
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_MAX_JOINS = 6
_OF_A_ZERO_BASELINE = 1e20  # a relative error this large was divided by next to nothing


@dataclass(frozen=True)
class RegionResults:
    """A measurement for each rewritten region of one graph, on one sample."""

    regions: Regions
    measurements: list[Measurement]

    @property
    def wrong(self) -> list[Measurement]:
        """Those whose error rounding does not explain."""
        return [measurement for measurement in self.measurements if measurement.is_wrong]

    def rounding_upstream(self, output: str) -> list[Measurement]:
        """The regions that are not exact, and that `output` is computed from or is the end of."""
        index = self.regions.baseline.index
        before = {output} | {name for i in index.ancestors([output]) for name in index.nodes[i].output}
        return [measurement for measurement in self.measurements if measurement.error and measurement.tensor in before]


class RegionJudge:
    """Judges candidates against one reference graph on one sample. It holds inner tensors, so do not keep it."""

    def __init__(
        self,
        runtime: Runtime,
        baseline: Model,
        sample: Sample,
        known: dict[bytes, Measurement],
        *,
        cast_readers: frozenset[int] = frozenset(),
        seconds: float = 0,
        options: SessionOptions = UNOPTIMIZED,
    ) -> None:
        """`known` has what was found of each rewrite before, and gains what is found now. `seconds` are one run's.

        `options` are those that the candidate's regions run with.
        """
        self._options = options
        self._runtime = runtime
        self._baseline = baseline
        self._sample = sample
        self._known = known
        self._cast_readers = cast_readers
        self._seconds = seconds
        self._sizes: dict[str, int] = {}
        self._forget_values()

    def prepare(self, splits: Iterable[Regions]) -> None:
        """Fetch in one load all that judging these will need, unless that is too much."""
        needed = {name for regions in splits for name in regions.needs(self._unknown(regions))}
        self._sizes = batches.sizes_if_too_large(self._runtime, self._baseline, self._sample, needed, self._seconds)
        if not self._sizes:
            self._fetch(needed)

    def judge(self, regions: Regions, *, reshaped: bool) -> RegionResults | None:
        """None if the regions cannot be run apart. `reshaped` says that an output's shape or type is off."""
        outputs = set(self._baseline.index.outputs)
        for _ in range(_MAX_JOINS):
            obstacles = self._read(regions)
            if obstacles is not None:
                if not obstacles - outputs:
                    return None
                regions = regions.without(obstacles)
                continue
            results = RegionResults(regions, [self._known[digest] for digest in regions.changed.values()])
            renamed = self._perhaps_renamed(results, reshaped=reshaped)
            if not renamed - outputs:
                return self._inside_branches(results, reshaped=reshaped)
            regions = regions.without(renamed)
        return None

    def _perhaps_renamed(self, results: RegionResults, *, reshaped: bool) -> set[str]:
        """An optimizer may give an inner name another meaning. Then the next region is wrong too, or the shape is."""
        regions = results.regions
        wrong = {measurement.tensor for measurement in results.wrong}
        misshapen = {found.tensor for found in results.wrong if found.error.structural and not reshaped}
        return misshapen | wrong.intersection(regions.sources(regions.candidate, wrong))

    def _forget_values(self) -> None:
        self._values = dict(self._sample.values)
        self._asked = set(self._sample.values)

    def _fetch(self, needed: set[str]) -> None:
        if missing := needed - self._asked:
            self._asked |= missing
            # With random operators, values of two runs may not belong together.
            names = sorted(self._asked if self._baseline.is_random else missing)
            self._values |= self._runtime.probe(self._baseline, [self._sample], names).get(self._sample, {})

    def _unknown(self, regions: Regions) -> list[str]:
        return [name for name, digest in regions.changed.items() if digest not in self._known]

    def _read(self, regions: Regions) -> set[str] | None:
        """Take a measurement of each rewritten region. None if that worked, and else the cuts that stand in the way."""
        blocked = []
        for targets in batches.split(regions, self._unknown(regions), self._sizes):
            obstacles = self._read_batch(regions, targets)
            if obstacles is not None:
                blocked.append(obstacles)
            if self._sizes:
                self._forget_values()
        return set[str]().union(*blocked) if blocked else None

    def _read_batch(self, regions: Regions, targets: list[str]) -> set[str] | None:
        index = self._baseline.index
        needs = regions.needs(targets)
        self._fetch(needs)
        values = self._values
        inner = needs - {*index.inputs, *index.outputs}
        if unusable := {name for name in inner if not can_cut(values.get(name))}:
            return unusable
        if not all(name in values for name in needs & set(index.outputs)):
            return set()

        model = regions.apart(regions.candidate, targets, values)
        feed = Sample("", feeds(model, values))
        outputs = self._runtime.run_afresh(model, [feed], self._options).outputs(feed)
        if outputs is None:
            theirs = self._runtime.probe(regions.candidate, [self._sample], sorted(inner)).get(self._sample, values)
            return {name for name in inner if difference_of(values[name], theirs.get(name)).structural}

        results = {name: outputs.get(result_name(name)) for name in targets}
        for name, measurement in self._weigh(regions, results).items():
            self._known[regions.changed[name]] = measurement
        return None

    def _weigh(self, regions: Regions, results: Values) -> dict[str, Measurement]:
        """Noise is measured only where the error is more than the least noise could explain."""
        measurements = {name: self._first_measurement(regions, name, result) for name, result in results.items()}
        doubtful = [name for name, measurement in measurements.items() if _is_doubtful(measurement.error)]

        rounded = [name for name in doubtful if can_cut(results[name]) and quantized.quantizers(regions, name)]
        if rounded:
            wrong = quantized.judge(self._runtime, regions, self._values, {name: results[name] for name in rounded})
            for name in rounded:
                measurements[name] = replace(measurements[name], noise=wrong.get(name, measurements[name].error.peak))
            doubtful = [name for name in doubtful if name not in rounded or name in wrong]

        errors = {name: measurements[name].error for name in doubtful}
        for name, estimate in self._estimate(regions, results, errors).items():
            explained = max(measurements[name].noise, estimate.noise)
            measurements[name] = replace(measurements[name], noise=explained, is_wrong=not estimate.is_explained)
        return measurements

    def _first_measurement(self, regions: Regions, target: str, result: object) -> Measurement:
        want = self._values[target]
        sources = {name: self._values.get(name) for name in regions.sources(regions.baseline, [target])}
        error = difference_of(want, result)
        if error.peak > _OF_A_ZERO_BASELINE:
            error = difference_of(want, result, _largest(sources.values()))
        dependent = self._baseline.index.value_dependent
        data = [value for name, value in sources.items() if name in dependent and target in dependent]
        return describe(target, error, want, result, data)

    def _estimate(
        self, regions: Regions, results: Values, errors: dict[str, Difference]
    ) -> dict[str, noise.RoundingEstimate]:
        """Hold each region's error against its noise, in the precision that this region computes in."""
        values = self._values
        halves = [name for name in errors if self._computes_in_half(regions, name)]
        singles = [name for name in errors if name not in halves]
        found: dict[str, noise.RoundingEstimate] = {}
        if halves:
            found |= self._estimate_with(regions, results, errors, dict.fromkeys(halves, noise.HALF))
        if singles:
            candidate = regions.apart(regions.candidate, singles, values)
            folded = noise.of_folded_halves(self._subject(regions, singles), candidate)
            floors = {name: noise.MARGIN_16 * folded.get(result_name(name), 0) for name in singles}
            allowances = {name: noise.Allowance(floor=max(floor, noise.NEGLIGIBLE)) for name, floor in floors.items()}
            found |= self._estimate_with(regions, results, errors, allowances)
        return found

    def _computes_in_half(self, regions: Regions, target: str) -> bool:
        if precision.has_half_operands(regions, target, self._values, self._cast_readers):
            return True
        sides = (regions.baseline, regions.candidate)
        return any(precision.casts_to_half(self._runtime, regions, side, target, self._values) for side in sides)

    def _estimate_with(
        self, regions: Regions, results: Values, errors: dict[str, Difference], allowances: dict[str, noise.Allowance]
    ) -> dict[str, noise.RoundingEstimate]:
        estimates = noise.estimate(
            self._subject(regions, allowances),
            {result_name(name): results[name] for name in allowances},
            {result_name(name): errors[name] for name in allowances},
            {result_name(name): allowance for name, allowance in allowances.items()},
        )
        return {name: estimates[result_name(name)] for name in allowances}

    def _subject(self, regions: Regions, targets: Collection[str]) -> noise.NoiseExperiment:
        model = regions.apart(regions.baseline, targets, self._values)
        results = {result_name(name): self._values[name] for name in targets}
        return noise.NoiseExperiment(self._runtime, model, feeds(model, self._values), results)

    def _inside_branches(self, results: RegionResults, *, reshaped: bool) -> RegionResults:
        """Where a rewritten region holds an If, judge the branch taken, region by region.

        A whole network may sit in that If, its result may hide NaN, and the other branch must excuse nothing.
        """
        regions, index = results.regions, self._baseline.index
        if not any(index.nodes[i].op_type == "If" for i in regions.nodes(self._baseline, regions.changed)):
            return results
        baseline = take_branches(self._runtime, self._baseline, self._sample)
        if baseline is self._baseline:
            return results
        candidate = take_branches(self._runtime, regions.candidate, self._sample)
        inner = Regions(baseline, candidate)
        inside = RegionJudge(
            self._runtime, baseline, self._sample, {}, cast_readers=self._cast_readers, seconds=self._seconds
        )
        inside.prepare([inner])
        return inside.judge(inner, reshaped=reshaped) or results


def _is_doubtful(error: Difference) -> bool:
    return bool(error.flips) or max(error.l2, error.peak) > noise.NEGLIGIBLE


def _largest(values: Iterable[object]) -> float:
    """The largest finite magnitude among the floats, or else 1."""
    floats = [value for value in values if can_cut(value) and value.dtype.kind == "f"]
    peaks = [np.abs(value[np.isfinite(value)]).max(initial=0) for value in floats]
    return float(max(peaks, default=0)) or 1.0
