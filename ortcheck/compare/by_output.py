"""Decides whether rounding explains outputs that differ although no graph region was found to be wrong.

A difference is accepted only if measured rounding noise explains that particular difference. Otherwise it is a
mismatch, or the sample is inconclusive. An output's error is explained in one of three ways:

    1. It is tiny, and in proportion to the sum of the errors of the regions that the output is computed from.
    2. The output moves in the same way when those regions' errors are injected into the baseline.
    3. There are no usable regions, and the error is within the rounding noise of the whole model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from ortcheck.compare.metrics.difference import (
    GROSS,
    VISIBLE,
    VISIBLE_IF_QUANTIZED,
    Difference,
    compare_outputs,
    difference_of,
    worst,
    worst_of,
    worst_output,
)
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.regions.judge import RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.rounding import envelope, noise, precision, propagation
from ortcheck.compare.rounding.noise import MARGIN, NEGLIGIBLE, Allowance
from ortcheck.compare.rounding.precision import Precision
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

# Small injected errors are enlarged by these factors in turn, since the real errors may have combined less favourably
# than a random draw does.
_ERROR_MULTIPLIERS = (4, 16)
# An output's error may be this many times what the injected errors cause, since a few draws give only a rough estimate.
# A larger margin would hide more faults.
_MARGIN_ON_PROPAGATION = 4
# The share of the differing elements that the injected errors need not move. A model may spread the errors of each draw
# over quite different elements.
_MAX_UNEXPLAINED_SHARE = 0.25
# The relative error that is always accepted in an output computed in float16 (0.4%) or after a quantizer (3%).
_FLOORS = {Precision.HALF: noise.HALF.floor, Precision.QUANTIZED: VISIBLE_IF_QUANTIZED}


@dataclass
class UnexplainedOutputs:
    """The outputs whose error rounding does not explain, and a reason for each output that is inconclusive."""

    unexplained: dict[str, Difference] = field(default_factory=dict)
    inconclusive: list[str] = field(default_factory=list)


class OutputJudge:
    """The judge of candidates' outputs on one sample, for which the baseline `model` gives the outputs `want`."""

    def __init__(
        self, runtime: Runtime, model: Model, sample: Sample, want: Values, floors: Mapping[str, float] | None = None
    ) -> None:
        """Create the judge. `floors` maps some output names to a relative error that is always accepted."""
        self._floors = floors or {}
        self._runtime = runtime
        self._model = model
        self._sample = sample
        self._want = want
        self._estimates: list[tuple[Values, UnexplainedOutputs]] = []
        # The runtime caches by sample object. Creating these once lets levels with equal errors share their trials.
        self._directions = [
            Sample("", {**sample.values, propagation.DIRECTION: np.array(sign, np.float32)}) for sign in (1, -1)
        ]

    def estimate(self, got: Values, graph: Model | None, results: RegionResults | None) -> UnexplainedOutputs:
        """Return which of the candidate's outputs, `got`, differ by more than rounding explains.

        `graph` is the candidate's saved graph, and `results` are the measurements of its regions. Either may be None if
        it is not available.
        """
        for known, estimate in self._estimates:
            if known is got:  # the runtime returns the same object for a cached trial
                return estimate
        estimate = self._estimate(got, graph, results)
        self._estimates.append((got, estimate))
        return estimate

    def _estimate(self, got: Values, graph: Model | None, results: RegionResults | None) -> UnexplainedOutputs:
        differences = compare_outputs(self._want, got)
        errors = {name: error for name, error in differences.items() if error.size > NEGLIGIBLE}
        if results and graph:
            errors = {
                name: error for name, error in errors.items() if not _is_sum_of_upstream_errors(error, results, name)
            }
            if errors and self._is_what_ran(graph, got, errors):
                return self.by_rounding_upstream(got, errors, results)
        return self.by_own_noise(got, errors) if errors else UnexplainedOutputs()

    def _is_what_ran(self, graph: Model, got: Values, errors: dict[str, Difference]) -> bool:
        """Return True if running the saved graph reproduces the outputs `got` that the live session gave.

        The regions were cut from the saved graph, so they say nothing about a session option that only affects kernels.
        """
        again = self._runtime.run(graph, [self._sample]).outputs(self._sample)
        if again is None:
            return False
        _, error = worst_of(errors)
        _, saved_graph_error = worst_output(got, again)
        return saved_graph_error.size <= min(error.size, 1) / MARGIN

    def by_rounding_upstream(
        self, got: Values, errors: dict[str, Difference], results: RegionResults
    ) -> UnexplainedOutputs:
        """Inject the regions' measured errors into the baseline, and return the outputs that this does not explain."""
        upstream = {name: results.rounding_upstream(name) for name in errors}
        own = {measurement.tensor: measurement.error for measurement in results.measurements}
        remaining = {
            name: error for name, error in errors.items() if not _is_within(error, own.get(name, Difference()))
        }
        runs: list[Values] = []

        def is_explained(name: str) -> bool:
            want, error = self._want[name], errors[name]
            moved = [run.get(name) for run in runs]
            if not _is_within(error, worst([noise.deviation(want, moved), own.get(name, Difference())])):
                return False
            if any(map(_is_coarse, upstream[name])):
                return True
            return envelope.is_inside(want, got[name], error, moved, _MARGIN_ON_PROPAGATION, _MAX_UNEXPLAINED_SHARE)

        # Try random errors of growing size, and then the actual errors, until every output is explained.
        attempts = [partial(self._with_random_errors, results, boost) for boost in _ERROR_MULTIPLIERS]
        for attempt in [*attempts, partial(self._with_actual_errors, results)]:
            relevant = chain.from_iterable(upstream[name] for name in remaining)
            if not any(map(propagation.can_disturb, relevant)):
                break
            runs += attempt()
            remaining = {name: error for name, error in remaining.items() if not is_explained(name)}

        found = UnexplainedOutputs()
        for name, error in remaining.items():
            if doubt := self._doubt(name, error, upstream[name], runs):
                found.inconclusive.append(doubt)
            else:
                found.unexplained[name] = error
        return found

    def _with_random_errors(self, results: RegionResults, boost: int) -> list[Values]:
        """Return the outputs of two baseline runs in which each region has a random error of its measured size."""
        disturbed = propagation.with_rounding(results.regions.baseline, results.measurements, boost)
        return self._runtime.run(disturbed, self._directions).successes()

    def _with_actual_errors(self, results: RegionResults) -> list[Values]:
        """Run the baseline with the candidate's own intermediate tensors substituted, and return its outputs.

        Only tensors whose error is no more than accumulated rounding are substituted. Unlike a few random draws, this
        cannot miss a rare tie.
        """
        regions, sample = results.regions, self._sample
        floats = [found.tensor for found in results.measurements if found.dtype is not None and found.dtype.kind == "f"]
        names = [name for name in floats if name not in self._want]
        in_baseline = self._runtime.probe(regions.baseline, [sample], names).get(sample, {})
        in_candidate = self._runtime.probe(regions.candidate, [sample], names).get(sample, {})
        rounded = {}
        for name in filter(in_baseline.__contains__, names):
            error = difference_of(in_baseline[name], in_candidate.get(name))
            if error and _is_sum_of_upstream_errors(error, results, name):
                # 0.0 == -0.0, so this keeps the baseline's sign of each zero.
                rounded[name] = np.where(in_baseline[name] == in_candidate[name], in_baseline[name], in_candidate[name])
        replay = propagation.with_values(regions.baseline, rounded)
        return self._runtime.run_uncached(replay, [Sample("", {**sample.values, **rounded})]).successes()

    def _doubt(self, name: str, error: Difference, upstream: list[Measurement], runs: list[Values]) -> str | None:
        """Return a reason why an unexplained output is inconclusive and not wrong, or None if it is wrong."""
        if error.kind == Kind.SHAPE and any(difference_of(self._want[name], run.get(name)).structural for run in runs):
            return f"{name} {error}, but rounding alone changes its shape too"
        for measurement in upstream:
            is_decision = measurement.error.flips and not propagation.can_disturb(measurement)
            if is_decision and measurement.tensor != name and error.kind != Kind.DTYPE:
                return f"{name} {error}, but it depends on a near tie in {measurement.tensor} that rounding flipped"
        return None

    def by_own_noise(self, got: Values, errors: Mapping[str, Difference]) -> UnexplainedOutputs:
        """Return the outputs whose error exceeds how far they move when inputs and weights change by one ULP.

        This is the last resort, since the noise of a whole model can be large. An output with a large error that is
        still within its noise is reported as inconclusive.
        """
        experiment = noise.NoiseExperiment(self._runtime, self._model, self._sample.values, self._want)
        path_taken = take_all_branches(self._runtime, self._model, self._sample)
        allowances = {name: self._allowance(path_taken, name) for name in errors}
        found = UnexplainedOutputs()
        for name, estimate in noise.estimate(experiment, got, errors, allowances).items():
            error = errors[name]
            if not estimate.is_explained:
                found.unexplained[name] = error
            elif error.loss > GROSS:
                found.inconclusive.append(
                    f"{name} {error}, but rounding alone changes it so much that a fault would not show"
                )
        return found

    def _allowance(self, model: Model, output: str) -> Allowance:
        floor = _FLOORS.get(precision.of_output(model, output), NEGLIGIBLE)
        return Allowance(floor=max(floor, self._floors.get(output, 0)))


def _is_sum_of_upstream_errors(error: Difference, results: RegionResults, output: str) -> bool:
    """Return True if an output's error is tiny and at most `MARGIN` times the summed errors of the regions before it.

    This test is tried first because it needs no trial.
    """
    rounding = sum(measurement.error.peak for measurement in results.rounding_upstream(output))
    return error.size <= min(MARGIN * rounding, VISIBLE)


def _is_coarse(measurement: Measurement) -> bool:
    """Return True if a region's rounding error comes in large steps, as a quantizer's does.

    A random error then moves other elements than the real one did, so the two cannot be compared element by element.
    """
    return propagation.can_disturb(measurement) and measurement.error.peak > envelope.FAINT


def _is_within(error: Difference, limit: Difference) -> bool:
    """Return True if each measure of `error` is negligible or within `_MARGIN_ON_PROPAGATION` times `limit`."""
    if error.structural or error.flips > _MARGIN_ON_PROPAGATION * limit.flips:
        return False
    if error.is_discrete:
        return True
    l2_limit = max(_MARGIN_ON_PROPAGATION * limit.l2, NEGLIGIBLE)
    peak_limit = max(_MARGIN_ON_PROPAGATION * limit.peak, NEGLIGIBLE)
    return error.l2 <= l2_limit and error.peak <= peak_limit
