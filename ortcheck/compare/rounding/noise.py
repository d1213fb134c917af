"""Measures how far rounding alone moves a model's results, by disturbing its inputs and weights in the last bits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from ortcheck.compare.metrics.difference import EPS, EPS_16, Difference, difference_of, worst
from ortcheck.compare.rounding import envelope, jitter, precision
from ortcheck.graph import walk, weights
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

MARGIN = 64
"""Healthy regions of real models stay under 9 times their noise, and the faintest planted fault is above 460."""
MARGIN_16 = 4
"""With only ten bits of mantissa, 64 times the noise would be 6%."""
NEGLIGIBLE = MARGIN * EPS
"""An error that is never more than rounding."""
_MARGIN_ON_COUNTS = 2
_SHARE_LEFT_TO_LUCK = 0.05
_FEW_ELEMENTS = 100_000


@dataclass(frozen=True)
class Allowance:
    """How much of an error rounding may explain."""

    step: float = EPS
    """The relative size of one rounding."""
    margin: float = MARGIN
    floor: float = NEGLIGIBLE
    """An error up to this needs no measuring."""


HALF = Allowance(EPS_16, MARGIN_16, MARGIN_16 * EPS_16)


@dataclass(frozen=True)
class NoiseExperiment:
    """A model, the inputs to disturb, and the results that it gives when nothing is disturbed."""

    runtime: Runtime
    model: Model
    inputs: Values
    results: Values


@dataclass(frozen=True)
class RoundingEstimate:
    """What rounding explains of one result's error."""

    noise: float
    """The relative error that one rounding causes."""
    is_explained: bool


def estimate(
    subject: NoiseExperiment, got: Values, errors: Mapping[str, Difference], allowances: Mapping[str, Allowance]
) -> dict[str, RoundingEstimate]:
    """Hold the error of each of a candidate's results, `got`, against its noise: as a whole, then element by element.

    One element on a tie may jump by any amount. The second test keeps that from excusing all the others.
    """
    doubtful = [name for name, error in errors.items() if max(error.size, error.l2) > allowances[name].floor]
    runs = _runs_by_step(subject, {name: allowances[name].step for name in doubtful}, both_ways=False)
    noises = {name: deviation(subject.results[name], runs[name]) for name in doubtful}
    wrong = {name for name in doubtful if _is_too_large(errors[name], noises[name], allowances[name])}

    to_count = [name for name in doubtful if name not in wrong and _has_outliers(errors[name], allowances[name])]
    # A healthy value may be off by the whole floor when it reaches a comparison or an ArgMax.
    runs = _runs_by_step(subject, {name: allowances[name].floor for name in to_count}, both_ways=True)
    for name in to_count:
        if _hits_other_elements(subject.results[name], got.get(name), errors[name], runs[name], allowances[name]):
            wrong.add(name)

    return {
        name: RoundingEstimate(max(noises.get(name, Difference()).peak, allowances[name].step), name not in wrong)
        for name in errors
    }


def _is_too_large(error: Difference, noise: Difference, allowance: Allowance) -> bool:
    if error.structural:
        return True
    if error.is_integer:
        return False  # a tie moves it by a whole unit, however little noise there is
    l2_limit = max(allowance.floor, allowance.margin * noise.l2)
    peak_limit = max(allowance.floor, allowance.margin * noise.peak)
    return error.l2 > l2_limit or error.peak > peak_limit


def _has_outliers(error: Difference, allowance: Allowance) -> bool:
    """In float16 and below, ordinary rounding is more than faint, so there only flips count."""
    return bool(error.flips) or (allowance.floor <= NEGLIGIBLE and error.peak > envelope.FAINT)


def _hits_other_elements(want: Any, got: Any, error: Difference, runs: list[Any], allowance: Allowance) -> bool:
    """Whether more elements are off than noise moves, or other ones."""
    noise = deviation(want, runs)
    is_amount = error.is_integer and not error.is_discrete
    if is_amount and error.peak > _MARGIN_ON_COUNTS * noise.peak:
        return True
    if error.flips > _MARGIN_ON_COUNTS * noise.flips:
        return True
    if allowance.floor > NEGLIGIBLE:
        return False
    if error.visibly_off > _MARGIN_ON_COUNTS * noise.visibly_off:
        return True
    return not envelope.is_inside(want, got, error, runs, _MARGIN_ON_COUNTS, _SHARE_LEFT_TO_LUCK)


def _runs_by_step(subject: NoiseExperiment, steps: Mapping[str, float], *, both_ways: bool) -> dict[str, list[Any]]:
    """For each result, its values in runs that are disturbed by its own step."""
    runs = {step: _disturbed_runs(subject, step, both_ways=both_ways) for step in sorted(set(steps.values()))}
    return {name: [run.get(name) for run in runs[step]] for name, step in steps.items()}


def _disturbed_runs(subject: NoiseExperiment, step: float, *, both_ways: bool) -> list[Values]:
    """With `both_ways` each draw is repeated with the other sign, so that whatever is near a tie crosses it."""
    elements = sum(np.size(value) for value in subject.inputs.values())
    draws = 8 if elements < _FEW_ELEMENTS else 2  # in a small tensor, one draw can cancel by luck
    runs = []
    for signed_step in (step, -step) if both_ways else (step,):
        model = jitter.with_jittered_constants(subject.model, jitter.is_weight, signed_step if both_ways else EPS)
        samples = jitter.jittered_samples(subject.model, subject.inputs, signed_step, draws)
        runs += subject.runtime.run_afresh(model, samples).successes()
    return runs


def deviation(want: Any, runs: Iterable[Any]) -> Difference:
    """The worst that any run does to a result. A run that changes its shape or type is no noise, and is left out."""
    differences = (difference_of(want, run) for run in runs)
    return worst(difference for difference in differences if not difference.structural)


def of_folded_halves(subject: NoiseExperiment, candidate: Model) -> dict[str, float]:
    """How far each result moves with the last bit of the float16 constants that `candidate` has folded into others."""
    if not precision.has_halves(subject.model):
        return {}
    kept = {_fingerprint(tensor, candidate) for tensor in walk.all_tensors(candidate.proto)}

    def is_folded(tensor: TensorProto) -> bool:
        return tensor.data_type == TensorProto.FLOAT16 and _fingerprint(tensor, subject.model) not in kept

    model = jitter.with_jittered_constants(subject.model, is_folded, EPS_16)
    runs = subject.runtime.run_afresh(model, [Sample("", subject.inputs)]).successes()
    moved = {name: deviation(want, [run.get(name) for run in runs]) for name, want in subject.results.items()}
    return {name: min(max(difference.l2, difference.peak), EPS_16) for name, difference in moved.items()}


def _fingerprint(tensor: TensorProto, model: Model) -> float:
    """The same after a cast, a transposition or padding with zeros."""
    if tensor.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return 0
    return float(np.float32(np.abs(weights.array(tensor, model.folder)).sum(dtype=np.float64)))
