"""Measures rounding noise, and decides whether it explains a result's error.

Rounding noise is how far a result moves when the model's inputs and weights are perturbed by one ULP. A numerically
sensitive computation has more noise, and so is allowed a larger error.
"""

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
"""How many times its rounding noise the error of a float32 result may be.

Correct regions of real models stay under 9 times their noise. The smallest fault that `benchmarks/planted_faults.py`
injects is above 460 times.
"""
MARGIN_16 = 4
"""The counterpart of `MARGIN` for float16. With only ten bits of mantissa, 64 times the noise would be a 6% error."""
NEGLIGIBLE = MARGIN * EPS
"""The relative error that is always accepted as rounding, since noise is taken to be at least one float32 ULP."""
# The margin of the element-by-element test: on how many elements differ, and on how far each moves. It is small because
# that test already perturbs by the whole floor, which is 64 ULPs in float32.
_MARGIN_ON_COUNTS = 2
# The share of the differing elements that the perturbed runs need not move, since a few draws miss some by chance.
_MAX_UNEXPLAINED_SHARE = 0.05
# A small model with small inputs gets more random draws: one draw can cancel out by chance there, and runs are cheap.
_FEW_ELEMENTS = 100_000
_FEW_WEIGHT_BYTES = 50_000_000


@dataclass(frozen=True)
class Allowance:
    """The parameters that determine how much error is accepted as rounding in one precision."""

    step: float = EPS
    """The relative size of one rounding error, by which the inputs are perturbed."""
    margin: float = MARGIN
    """How many times the measured noise the error may be."""
    floor: float = NEGLIGIBLE
    """The relative error that is accepted without measuring any noise."""


HALF = Allowance(EPS_16, MARGIN_16, MARGIN_16 * EPS_16)
"""The allowance for a result that is computed in float16. Its floor is an error of 0.4%."""


@dataclass(frozen=True)
class NoiseExperiment:
    """The setup for measuring rounding noise: a model, the inputs to perturb, and the unperturbed results."""

    runtime: Runtime
    model: Model
    inputs: Values
    results: Values


@dataclass(frozen=True)
class RoundingEstimate:
    """The rounding noise of one result, and whether that noise explains the result's error."""

    noise: float
    """The max relative error that perturbing by one ULP causes, and at least one ULP."""
    is_explained: bool


def estimate(
    experiment: NoiseExperiment, got: Values, errors: Mapping[str, Difference], allowances: Mapping[str, Allowance]
) -> dict[str, RoundingEstimate]:
    """Return, for each of the candidate's results in `errors`, its rounding noise and whether that explains its error.

    `got` holds the candidate's values. Each error is compared with the noise for the tensor as a whole, and then
    element by element. The second test is needed because one element at a tie can jump by any amount, which would hide
    errors in all the others.
    """
    doubtful = [name for name, error in errors.items() if max(error.size, error.l2) > allowances[name].floor]
    runs = _runs_by_step(experiment, {name: allowances[name].step for name in doubtful}, both_ways=False)
    noises = {name: deviation(experiment.results[name], runs[name]) for name in doubtful}
    wrong = {name for name in doubtful if _is_too_large(errors[name], noises[name], allowances[name])}

    to_count = [name for name in doubtful if name not in wrong and _has_outliers(errors[name], allowances[name])]
    # Perturb by the whole floor: a correct value may have that much error when it reaches a comparison or an ArgMax.
    runs = _runs_by_step(experiment, {name: allowances[name].floor for name in to_count}, both_ways=True)
    for name in to_count:
        if _hits_other_elements(experiment.results[name], got.get(name), errors[name], runs[name], allowances[name]):
            wrong.add(name)

    estimates = {}
    for name in errors:
        measured = noises.get(name, Difference()).peak
        estimates[name] = RoundingEstimate(max(measured, allowances[name].step), is_explained=name not in wrong)
    return estimates


def _is_too_large(error: Difference, noise: Difference, allowance: Allowance) -> bool:
    """Return True if the shape or type differs, or the L2 or max error exceeds what the noise and allowance permit."""
    if error.structural:
        return True
    if error.is_integer:
        return False  # a tie changes an integer by a whole unit, however little noise there is
    l2_limit = max(allowance.floor, allowance.margin * noise.l2)
    peak_limit = max(allowance.floor, allowance.margin * noise.peak)
    return error.l2 > l2_limit or error.peak > peak_limit


def _has_outliers(error: Difference, allowance: Allowance) -> bool:
    """Return True if an error needs the element-by-element test.

    In float16 and below, normal rounding already exceeds `envelope.FAINT`, so only elements that must match exactly
    count there.
    """
    return bool(error.flips) or (allowance.floor <= NEGLIGIBLE and error.peak > envelope.FAINT)


def _hits_other_elements(want: Any, got: Any, error: Difference, runs: list[Any], allowance: Allowance) -> bool:
    """Return True if the candidate differs in many more elements than the perturbed `runs` do, or in other elements."""
    noise = deviation(want, runs)
    is_amount = error.is_integer and not error.is_discrete
    if is_amount and error.peak > _MARGIN_ON_COUNTS * noise.peak:
        return True
    if error.flips > _MARGIN_ON_COUNTS * noise.flips:
        return True
    if allowance.floor > NEGLIGIBLE:
        return False  # the remaining tests are only meaningful in full precision
    if error.visibly_off > _MARGIN_ON_COUNTS * noise.visibly_off:
        return True
    return not envelope.is_inside(want, got, error, runs, _MARGIN_ON_COUNTS, _MAX_UNEXPLAINED_SHARE)


def _runs_by_step(experiment: NoiseExperiment, steps: Mapping[str, float], *, both_ways: bool) -> dict[str, list[Any]]:
    """Return each result's values from perturbed runs, where `steps` gives the perturbation size for each result."""
    runs = {step: _disturbed_runs(experiment, step, both_ways=both_ways) for step in sorted(set(steps.values()))}
    return {name: [run.get(name) for run in runs[step]] for name, step in steps.items()}


def _disturbed_runs(experiment: NoiseExperiment, step: float, *, both_ways: bool) -> list[Values]:
    """Run the model several times with perturbed inputs and weights, and return the outputs of the successful runs.

    With `both_ways`, each draw is repeated with the opposite sign, so that any value near a tie crosses it.
    """
    elements = sum(np.size(value) for value in experiment.inputs.values())
    draws = 8 if elements < _FEW_ELEMENTS and experiment.model.weight_bytes < _FEW_WEIGHT_BYTES else 2
    runs = []
    for signed_step in (step, -step) if both_ways else (step,):
        model = jitter.with_jittered_constants(experiment.model, jitter.is_weight, signed_step if both_ways else EPS)
        samples = jitter.jittered_samples(experiment.model, experiment.inputs, signed_step, draws)
        runs += experiment.runtime.run_uncached(model, samples).successes()
    return runs


def deviation(want: Any, runs: Iterable[Any]) -> Difference:
    """Return the worst difference between `want` and any of the perturbed `runs`.

    A run that changes the shape or type is not noise, and is ignored.
    """
    differences = (difference_of(want, run) for run in runs)
    return worst(difference for difference in differences if not difference.structural)


def of_folded_halves(experiment: NoiseExperiment, candidate: Model) -> dict[str, float]:
    """Return the relative error in each result from a one-ULP change of the float16 constants that were folded away.

    Those are the baseline's float16 constants that `candidate` does not contain. Each error is capped at one float16
    ULP, and the result is empty if the baseline has no float16 constants.
    """
    if not precision.has_halves(experiment.model):
        return {}
    kept = {_fingerprint(tensor, candidate) for tensor in walk.all_tensors(candidate.proto)}

    def is_folded(tensor: TensorProto) -> bool:
        return tensor.data_type == TensorProto.FLOAT16 and _fingerprint(tensor, experiment.model) not in kept

    model = jitter.with_jittered_constants(experiment.model, is_folded, EPS_16)
    runs = experiment.runtime.run_uncached(model, [Sample("", experiment.inputs)]).successes()
    moved = {name: deviation(want, [run.get(name) for run in runs]) for name, want in experiment.results.items()}
    return {name: min(max(difference.l2, difference.peak), EPS_16) for name, difference in moved.items()}


def _fingerprint(tensor: TensorProto, model: Model) -> float:
    """Return the sum of a float tensor's absolute values, which survives a cast, a transpose or zero padding."""
    if tensor.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return 0
    return float(np.float32(np.abs(weights.array(tensor, model.folder)).sum(dtype=np.float64)))
