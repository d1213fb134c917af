"""Measures how far rounding alone moves a model's results, by disturbing its inputs and weights in the last bits."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from ortcheck.compare import precision
from ortcheck.compare.difference import EPS, EPS_16, Difference, difference_of, worst
from ortcheck.graph import walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

MARGIN = 64
"""Healthy regions of real models stay under 9 times their noise, and the faintest planted fault is above 460."""
MARGIN_16 = 4
"""With only ten bits of mantissa, 64 times the noise would be 6%."""
NEGLIGIBLE = MARGIN * EPS
"""An error that is never more than rounding."""
_MARGIN_ON_COUNTS = 2
_FEW_ELEMENTS = 100_000
_LEAST_WEIGHT = 8  # smaller constants may be scales, exponents or sizes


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
class Subject:
    """A model, the inputs to disturb, and the results that it gives when nothing is disturbed."""

    runtime: Runtime
    model: Model
    inputs: Values
    results: Values


@dataclass(frozen=True)
class Account:
    """What rounding explains of one result's error."""

    noise: float
    """The relative error that one rounding causes."""
    is_explained: bool


def account(
    subject: Subject, errors: Mapping[str, Difference], allowances: Mapping[str, Allowance]
) -> dict[str, Account]:
    """Hold the error of each result against its noise: first in size, then in the number of elements that it hits.

    One element on a tie may jump by any amount. The count keeps that from excusing all the others.
    """
    doubtful = [name for name, error in errors.items() if max(error.size, error.l2) > allowances[name].floor]
    noises = _noise_by_step(subject, {name: allowances[name].step for name in doubtful})
    wrong = {name for name in doubtful if _is_too_large(errors[name], noises[name], allowances[name])}

    to_count = [name for name in doubtful if name not in wrong and _count(errors[name], allowances[name])]
    # A healthy value may be off by the whole floor when it reaches a comparison or an ArgMax.
    at_floor = _noise_by_step(subject, {name: allowances[name].floor for name in to_count}, both_ways=True)
    wrong.update(name for name in to_count if _hits_too_many(errors[name], at_floor[name], allowances[name]))

    return {
        name: Account(max(noises.get(name, Difference()).peak, allowances[name].step), name not in wrong)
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


def _count(difference: Difference, allowance: Allowance) -> int:
    """In float16 and below, ordinary rounding is plain to see, so there only flips count."""
    return difference.visibly_off if allowance.floor <= NEGLIGIBLE else difference.flips


def _hits_too_many(error: Difference, noise: Difference, allowance: Allowance) -> bool:
    is_amount = error.is_integer and not error.is_discrete
    if is_amount and error.peak > _MARGIN_ON_COUNTS * noise.peak:
        return True
    if error.flips > _MARGIN_ON_COUNTS * noise.flips:
        return True
    return _count(error, allowance) > _MARGIN_ON_COUNTS * _count(noise, allowance)


def _noise_by_step(subject: Subject, steps: Mapping[str, float], *, both_ways: bool = False) -> dict[str, Difference]:
    """The noise of each result, under its own size of disturbance."""
    found: dict[str, Difference] = {}
    for step in sorted(set(steps.values())):
        runs = _disturbed_runs(subject, step, both_ways=both_ways)
        found |= deviations(subject.results, runs, [name for name in steps if steps[name] == step])
    return found


def _disturbed_runs(subject: Subject, step: float, *, both_ways: bool) -> list[Values]:
    """With `both_ways` each draw is repeated with the other sign, so that whatever is near a tie crosses it."""
    elements = sum(np.size(value) for value in subject.inputs.values())
    draws = 8 if elements < _FEW_ELEMENTS else 2  # in a small tensor, one draw can cancel by luck
    runs = []
    for signed_step in (step, -step) if both_ways else (step,):
        random = np.random.default_rng(0)
        model = _jitter_constants(subject.model, _is_weight, signed_step if both_ways else EPS)
        samples = [_jittered_sample(subject.inputs, random, signed_step) for _ in range(draws)]
        runs += subject.runtime.run_afresh(model, samples).successes()
    return runs


def deviations(results: Values, runs: list[Values], names: Iterable[str]) -> dict[str, Difference]:
    """The worst that any run does to each result. A run that changes its shape or type is no noise, and is left out."""
    found = {}
    for name in names:
        differences = (difference_of(results[name], run.get(name)) for run in runs)
        found[name] = worst(difference for difference in differences if not difference.structural)
    return found


def of_folded_halves(subject: Subject, candidate: Model) -> dict[str, float]:
    """How far each result moves with the last bit of the float16 constants that `candidate` has folded into others."""
    if not precision.has_halves(subject.model):
        return {}
    kept = {_fingerprint(tensor, candidate) for tensor in walk.all_tensors(candidate.proto)}

    def is_folded(tensor: TensorProto) -> bool:
        return tensor.data_type == TensorProto.FLOAT16 and _fingerprint(tensor, subject.model) not in kept

    model = _jitter_constants(subject.model, is_folded, EPS_16)
    runs = subject.runtime.run_afresh(model, [Sample("", subject.inputs)]).successes()
    moved = deviations(subject.results, runs, subject.results)
    return {name: min(max(difference.l2, difference.peak), EPS_16) for name, difference in moved.items()}


def _fingerprint(tensor: TensorProto, model: Model) -> float:
    """The same after a cast, a transposition or padding with zeros."""
    if tensor.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return 0
    return float(np.float32(np.abs(weights.array(tensor, model.folder)).sum(dtype=np.float64)))


def _jittered_sample(inputs: Values, random: np.random.Generator, step: float) -> Sample:
    return Sample("", {name: _jitter(value, random, step) for name, value in inputs.items()})


def _jitter(value: Array, random: np.random.Generator, step: float) -> Array:
    """Whole numbers stay: they may be sizes, masks or ties."""
    if not isinstance(value, np.ndarray) or not np.issubdtype(value.dtype, np.floating):
        return value
    step = math.copysign(max(float(np.finfo(value.dtype).eps), abs(step)), step)
    factor = np.where(random.integers(0, 2, value.shape, bool), 1 + step, 1 - step).astype(value.dtype)
    with np.errstate(all="ignore"):
        return np.where(value == np.rint(value), value, value * factor)


def _jitter_constants(model: Model, is_chosen: Callable[[TensorProto], bool], step: float) -> Model:
    proto = walk.copy(model.proto)
    random = np.random.default_rng(0)
    for tensor in filter(is_chosen, walk.all_tensors(proto)):
        jittered = _jitter(weights.array(tensor, model.folder), random, step)
        tensor.CopyFrom(numpy_helper.from_array(jittered, tensor.name))
    if any(map(weights.is_external, model.proto.graph.initializer)):
        weights.set_large_aside(proto, model.folder)
    return model.derive(walk.copy(proto))


def _is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE) and math.prod(tensor.dims) >= _LEAST_WEIGHT
