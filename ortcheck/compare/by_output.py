"""Accounts for outputs that differ although no region is known to be wrong.

A difference is accepted only by an account of that very difference. Otherwise it is a fault, or nobody can tell.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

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

_BOOSTS = (4, 16)
_MARGIN_ON_PROPAGATION = 4
_SHARE_LEFT_TO_LUCK = 0.25  # a model may scatter each draw's errors quite differently
_FLOORS = {Precision.HALF: noise.HALF.floor, Precision.QUANTIZED: VISIBLE_IF_QUANTIZED}


@dataclass
class UnexplainedOutputs:
    """The outputs that rounding does not explain, and those of which that cannot be told, with the reason."""

    unexplained: dict[str, Difference] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)


class OutputJudge:
    """Judges what candidates give on one sample, for which the reference `model` gives `want`."""

    def __init__(
        self, runtime: Runtime, model: Model, sample: Sample, want: Values, floors: Mapping[str, float] | None = None
    ) -> None:
        """`floors` has, for some outputs, an error that needs no account."""
        self._floors = floors or {}
        self._runtime = runtime
        self._model = model
        self._sample = sample
        self._want = want
        self._estimates: list[tuple[Values, UnexplainedOutputs]] = []
        # Made once, so that levels with the same rounding share their trials.
        self._directions = [
            Sample("", {**sample.values, propagation.DIRECTION: np.array(sign, np.float32)}) for sign in (1, -1)
        ]

    def estimate(self, got: Values, graph: Model | None, results: RegionResults | None) -> UnexplainedOutputs:
        """`graph` is the candidate as it was saved, and `results` what its regions showed, where there are such."""
        for known, estimate in self._estimates:
            if known is got:  # the runtime gives the same outputs for the same trial
                return estimate
        estimate = self._estimate(got, graph, results)
        self._estimates.append((got, estimate))
        return estimate

    def _estimate(self, got: Values, graph: Model | None, results: RegionResults | None) -> UnexplainedOutputs:
        errors = {name: error for name, error in compare_outputs(self._want, got).items() if error.size > NEGLIGIBLE}
        if results and graph:
            errors = {name: error for name, error in errors.items() if not _is_just_the_sum(error, results, name)}
            if errors and self._is_what_ran(graph, got, errors):
                return self.by_rounding_upstream(got, errors, results)
        return self.by_own_noise(got, errors) if errors else UnexplainedOutputs()

    def _is_what_ran(self, graph: Model, got: Values, errors: dict[str, Difference]) -> bool:
        """The regions were cut from a saved copy. A session option that acts on the kernels leaves no trace in that."""
        again = self._runtime.run(graph, [self._sample]).outputs(self._sample)
        if again is None:
            return False
        _, error = worst_of(errors)
        _, departure = worst_output(got, again)
        return departure.size <= min(error.size, 1) / MARGIN

    def by_rounding_upstream(
        self, got: Values, errors: dict[str, Difference], results: RegionResults
    ) -> UnexplainedOutputs:
        """Put errors of the measured size into the reference, and see whether its outputs move in the same way."""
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
            return envelope.is_inside(want, got[name], error, moved, _MARGIN_ON_PROPAGATION, _SHARE_LEFT_TO_LUCK)

        attempts = [partial(self._with_random_errors, results, boost) for boost in _BOOSTS]
        for attempt in [*attempts, partial(self._with_actual_errors, results)]:
            if not any(propagation.can_disturb(measurement) for name in remaining for measurement in upstream[name]):
                break
            runs += attempt()
            remaining = {name: error for name, error in remaining.items() if not is_explained(name)}

        found = UnexplainedOutputs()
        for name, error in remaining.items():
            if doubt := self._doubt(name, error, upstream[name], runs):
                found.doubts.append(doubt)
            else:
                found.unexplained[name] = error
        return found

    def _with_random_errors(self, results: RegionResults, boost: int) -> list[Values]:
        disturbed = propagation.with_rounding(results.regions.baseline, results.measurements, boost)
        return self._runtime.run(disturbed, self._directions).successes()

    def _with_actual_errors(self, results: RegionResults) -> list[Values]:
        """The reference, with the candidate's own values wherever those are off by no more than rounding adds up to.

        A few random draws can miss a rare tie. This cannot.
        """
        regions, sample = results.regions, self._sample
        names = [found.tensor for found in results.measurements if found.dtype is not None and found.dtype.kind == "f"]
        names = [name for name in names if name not in self._want]
        ours = self._runtime.probe(regions.baseline, [sample], names).get(sample, {})
        theirs = self._runtime.probe(regions.candidate, [sample], names).get(sample, {})
        rounded = {}
        for name in filter(ours.__contains__, names):
            error = difference_of(ours[name], theirs.get(name))
            if error and _is_just_the_sum(error, results, name):
                rounded[name] = np.where(ours[name] == theirs[name], ours[name], theirs[name])  # our signs of zero
        replay = propagation.with_values(regions.baseline, rounded)
        return self._runtime.run_afresh(replay, [Sample("", {**sample.values, **rounded})]).successes()

    def _doubt(self, name: str, error: Difference, upstream: list[Measurement], runs: list[Values]) -> str | None:
        """Why an output that rounding does not explain may yet be no fault."""
        if error.kind == Kind.SHAPE and any(difference_of(self._want[name], run.get(name)).structural for run in runs):
            return f"{name} {error}, but rounding alone changes its shape too"
        for measurement in upstream:
            is_decision = measurement.error.flips and not propagation.can_disturb(measurement)
            if is_decision and measurement.tensor != name and error.kind != Kind.DTYPE:
                return f"{name} {error}, after a tie in {measurement.tensor} fell the other way"
        return None

    def by_own_noise(self, got: Values, errors: Mapping[str, Difference]) -> UnexplainedOutputs:
        """The last resort: hold each output against how far it moves when inputs and weights do, by one bit."""
        subject = noise.NoiseExperiment(self._runtime, self._model, self._sample.values, self._want)
        path_taken = take_all_branches(self._runtime, self._model, self._sample)
        allowances = {name: self._allowance(path_taken, name) for name in errors}
        found = UnexplainedOutputs()
        for name, estimate in noise.estimate(subject, got, errors, allowances).items():
            error = errors[name]
            if not estimate.is_explained:
                found.unexplained[name] = error
            elif error.loss > GROSS:
                found.doubts.append(f"{name} {error}, but rounding alone moves it so far that a fault would not show")
        return found

    def _allowance(self, model: Model, output: str) -> Allowance:
        floor = _FLOORS.get(precision.of_output(model, output), NEGLIGIBLE)
        return Allowance(floor=max(floor, self._floors.get(output, 0)))


def _is_just_the_sum(error: Difference, results: RegionResults, output: str) -> bool:
    """Whether an output's error is faint, and no more than the rounding before it adds up to. That takes no trial."""
    rounding = sum(measurement.error.peak for measurement in results.rounding_upstream(output))
    return error.size <= min(MARGIN * rounding, VISIBLE)


def _is_coarse(measurement: Measurement) -> bool:
    """Whether its rounding goes in whole steps, as a quantizer's does. A random draw then hits other elements."""
    return propagation.can_disturb(measurement) and measurement.error.peak > envelope.FAINT


def _is_within(error: Difference, limit: Difference) -> bool:
    if error.structural or error.flips > _MARGIN_ON_PROPAGATION * limit.flips:
        return False
    if error.is_discrete:
        return True
    l2_limit = max(_MARGIN_ON_PROPAGATION * limit.l2, NEGLIGIBLE)
    peak_limit = max(_MARGIN_ON_PROPAGATION * limit.peak, NEGLIGIBLE)
    return error.l2 <= l2_limit and error.peak <= peak_limit
