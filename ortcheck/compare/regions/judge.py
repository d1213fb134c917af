"""Judges each rewritten graph region separately, against its own rounding noise.

Each region of the candidate runs on the baseline's intermediate tensors, so no error carries over from one region to
the next. `split.py` explains regions and the cuts between them.
"""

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

# How many attempts to make, merging regions after each, before giving up on regions. Each attempt costs trials.
_MAX_JOINS = 6
# A relative error this large means that the baseline is practically zero. The region's inputs then set the scale.
_OF_A_ZERO_BASELINE = 1e20


@dataclass(frozen=True)
class RegionResults:
    """The measurements of all rewritten regions of one candidate graph on one sample."""

    regions: Regions
    measurements: list[Measurement]

    @property
    def wrong(self) -> list[Measurement]:
        """The measurements of the regions whose error is not explained by rounding."""
        return [measurement for measurement in self.measurements if measurement.is_wrong]

    def rounding_upstream(self, output: str) -> list[Measurement]:
        """Return the measurements with a nonzero error among the regions that `output` depends on, its own included."""
        index = self.regions.baseline.index
        before = {output}
        for i in index.ancestors([output]):
            before.update(index.nodes[i].output)
        return [measurement for measurement in self.measurements if measurement.error and measurement.tensor in before]


class RegionJudge:
    """The judge of candidates' graph regions against one baseline graph on one sample.

    It keeps the baseline's intermediate tensors in memory, so discard it after use.
    """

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
        """Create the judge. `known` is a cache of measurements by the hash of the rewrite, which this judge adds to.

        `cast_readers` comes from `precision.readers_of_cast_constants`. `seconds` is the time of one baseline run, and
        `options` are the session options for running the candidate's regions.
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
        """Fetch in one run all baseline tensors needed to judge the `splits`, unless they would not fit in memory."""
        needed: set[str] = set()
        for regions in splits:
            needed |= regions.needs(self._unmeasured(regions))
        self._sizes = batches.sizes_if_too_large(self._runtime, self._baseline, self._sample, needed, self._seconds)
        if not self._sizes:
            self._fetch(needed)

    def judge(self, regions: Regions, *, reshaped: bool) -> RegionResults | None:
        """Measure every rewritten region and return the results, or None if the regions cannot be run separately.

        Pass `reshaped=True` if a model output has the wrong shape or type. Where a cut turns out to be unusable, the
        regions on both sides of it are merged and measured again.
        """
        outputs = set(self._baseline.index.outputs)
        for _ in range(_MAX_JOINS):
            obstacles = self._measure(regions)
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
        """Return the tensors whose name the optimizer may have reused for a different value.

        Such a tensor looks wrong although the model is correct. The signs are that a region which reads it looks wrong
        too, or that its shape or type differs while those of the model's outputs do not.
        """
        regions = results.regions
        wrong = {measurement.tensor for measurement in results.wrong}
        misshapen = {found.tensor for found in results.wrong if found.error.structural and not reshaped}
        return misshapen | wrong.intersection(regions.sources(regions.candidate, wrong))

    def _forget_values(self) -> None:
        self._values = dict(self._sample.values)
        self._asked = set(self._sample.values)

    def _fetch(self, needed: set[str]) -> None:
        """Run the baseline to get the values of the `needed` tensors that have not been fetched yet."""
        if missing := needed - self._asked:
            self._asked |= missing
            # With random operators, values from different runs are inconsistent, so fetch all of them again.
            names = sorted(self._asked if self._baseline.is_random else missing)
            self._values |= self._runtime.probe(self._baseline, [self._sample], names).get(self._sample, {})

    def _unmeasured(self, regions: Regions) -> list[str]:
        """Return the output tensors of the rewritten regions that have no cached measurement."""
        return [name for name, digest in regions.changed.items() if digest not in self._known]

    def _measure(self, regions: Regions) -> set[str] | None:
        """Measure and cache each rewritten region. Return None on success, or else the cut tensors that prevented it.

        An empty set means that measuring failed and no cut could be identified as the cause.
        """
        blocked = []
        for targets in batches.split(regions, self._unmeasured(regions), self._sizes):
            obstacles = self._measure_batch(regions, targets)
            if obstacles is not None:
                blocked.append(obstacles)
            if self._sizes:
                self._forget_values()
        return set[str]().union(*blocked) if blocked else None

    def _measure_batch(self, regions: Regions, targets: list[str]) -> set[str] | None:
        """Measure and cache the regions of `targets`. Return None on success, or else the cuts that prevented it."""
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
        outputs = self._runtime.run_uncached(model, [feed], self._options).outputs(feed)
        if outputs is None:
            # The regions may have failed because the candidate has another shape or type under the same name.
            in_candidate = self._runtime.probe(regions.candidate, [self._sample], sorted(inner)).get(
                self._sample, values
            )
            return {name for name in inner if difference_of(values[name], in_candidate.get(name)).structural}

        results = {name: outputs.get(result_name(name)) for name in targets}
        for name, measurement in self._compare_with_noise(regions, results).items():
            self._known[regions.changed[name]] = measurement
        return None

    def _compare_with_noise(self, regions: Regions, results: Values) -> dict[str, Measurement]:
        """Return a measurement of each region's result, marked as wrong if rounding cannot explain its error.

        Measuring noise takes trials, so it is done only for regions whose error is more than negligible.
        """
        measurements = {name: self._first_measurement(regions, name, result) for name, result in results.items()}
        doubtful = [name for name, measurement in measurements.items() if _needs_noise_estimate(measurement.error)]

        # A region with quantizers is correct if either quantization steps or float rounding explain its error.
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
        """Return the measurement of one region's error, before it is compared with rounding noise."""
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
        """Compare each region's error with its rounding noise, in the precision that the region computes in."""
        values = self._values
        halves = [name for name in errors if self._computes_in_half(regions, name)]
        singles = [name for name in errors if name not in halves]
        found: dict[str, noise.RoundingEstimate] = {}
        if halves:
            found |= self._estimate_with(regions, results, errors, dict.fromkeys(halves, noise.HALF))
        if singles:
            # A float16 constant that the optimizer folded away is only known to its last bit, which raises the floor.
            candidate = regions.apart(regions.candidate, singles, values)
            folded = noise.of_folded_halves(self._noise_experiment(regions, singles), candidate)
            floors = {name: noise.MARGIN_16 * folded.get(result_name(name), 0) for name in singles}
            allowances = {name: noise.Allowance(floor=max(floor, noise.NEGLIGIBLE)) for name, floor in floors.items()}
            found |= self._estimate_with(regions, results, errors, allowances)
        return found

    def _computes_in_half(self, regions: Regions, target: str) -> bool:
        """Return True if the region of `target` uses float16 in the baseline or in the candidate."""
        if precision.has_half_operands(regions, target, self._values, self._cast_readers):
            return True
        sides = (regions.baseline, regions.candidate)
        return any(precision.casts_to_half(self._runtime, regions, side, target, self._values) for side in sides)

    def _estimate_with(
        self, regions: Regions, results: Values, errors: dict[str, Difference], allowances: dict[str, noise.Allowance]
    ) -> dict[str, noise.RoundingEstimate]:
        """Call `noise.estimate` for the regions named in `allowances`, and return the estimates by region."""
        estimates = noise.estimate(
            self._noise_experiment(regions, allowances),
            {result_name(name): results[name] for name in allowances},
            {result_name(name): errors[name] for name in allowances},
            {result_name(name): allowance for name, allowance in allowances.items()},
        )
        return {name: estimates[result_name(name)] for name in allowances}

    def _noise_experiment(self, regions: Regions, targets: Collection[str]) -> noise.NoiseExperiment:
        """Build the experiment that measures the rounding noise of the baseline's regions for `targets`."""
        model = regions.apart(regions.baseline, targets, self._values)
        results = {result_name(name): self._values[name] for name in targets}
        return noise.NoiseExperiment(self._runtime, model, feeds(model, self._values), results)

    def _inside_branches(self, results: RegionResults, *, reshaped: bool) -> RegionResults:
        """Judge again with each If replaced by the branch taken, if a rewritten region contains an If.

        Otherwise, or if that fails, `results` is returned unchanged. An If is too coarse as one region: it may contain
        a whole network, its result may hide NaN, and the precision of the other branch must not loosen the limits.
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


def _needs_noise_estimate(error: Difference) -> bool:
    """Return True if an error is too large to accept without measuring the rounding noise."""
    return bool(error.flips) or max(error.l2, error.peak) > noise.NEGLIGIBLE


def _largest(values: Iterable[object]) -> float:
    """Return the largest finite absolute value in the float tensors among `values`, or 1 if that would be 0."""
    floats = [value for value in values if can_cut(value) and value.dtype.kind == "f"]
    peaks = [np.abs(value[np.isfinite(value)]).max(initial=0) for value in floats]
    return float(max(peaks, default=0)) or 1.0
