"""Compares the unoptimized outputs with those of the source framework: `--expected`, and the export helper's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import SENTINEL, VISIBLE
from ortcheck.compare.metrics.loss import HALF_LIMIT, QUANTIZED_LIMIT, Loss, Losses, LossMeasure
from ortcheck.compare.metrics.tolerance import Runs, ShareOfPeak, Tolerance, WithMargins, given_in
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.rounding import precision
from ortcheck.compare.rounding.precision import Precision
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.inputs.given import fit_expected
from ortcheck.inputs.sampling import Sampling
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.recorded import Recorded
from ortcheck.variants.variant import Variant

_LIMITS = {
    Precision.HALF: HALF_LIMIT,
    Precision.QUANTIZED_WEIGHTS: QUANTIZED_LIMIT,
    Precision.QUANTIZED: QUANTIZED_LIMIT,
}


@dataclass(frozen=True)
class FrameworkTolerance(Tolerance):
    """The framework usually ran in float32, so an output that is computed in less may have the loss of that."""

    runtime: Runtime
    model: Model

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        found = ShareOfPeak(VISIBLE).rejected(runs)
        losses: dict[float, Losses] = {}
        for sample, names in found.items():
            for name in list(names):
                limit = self.limit(sample, name)
                if limit == VISIBLE:
                    continue
                if limit not in losses:
                    losses[limit] = self.measure(limit).of(runs)
                loss = losses[limit][sample].get(name, Loss())
                if loss.size > limit:
                    names[name] = loss.text
                else:
                    del names[name]
        return found

    def limit(self, sample: Sample, output: str) -> float:
        """Return the limit of one output, on the branches that this sample takes."""
        return limit_of(take_all_branches(self.runtime, self.model, sample), output)

    def measure(self, limit: float) -> LossMeasure:
        """Return the measure that a limit of a lossy output is meant in."""
        return LossMeasure(self.runtime, self.model, is_half=limit == HALF_LIMIT)


def limit_of(model: Model, output: str) -> float:
    """Return how far an output may be from an exact result: as a loss or, in float32, as a share of its peak."""
    return _LIMITS.get(precision.of_output(model, output), VISIBLE)


@dataclass(frozen=True)
class _InExpectedTypes(Variant):
    """The model's outputs, widened wherever their type cannot hold the expected values."""

    expected: Mapping[Sample, Values] = field(default_factory=dict, compare=False)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        outcome = self.runtime.run(self.model.source or self.model, samples, self.options, timeout=timeout)
        runs = dict(outcome.runs)
        for sample in outcome.accepted(samples):
            got, want = outcome.outputs(sample) or {}, self.expected[sample]
            runs[sample] = {name: _widened(value, want.get(name)) for name, value in got.items()}
        return replace(outcome, runs=runs)

    def __str__(self) -> str:
        return f"the outputs at level {self.level}"


def first_mismatch(sampling: Sampling) -> Mismatch | None:
    """None if every sample that runs gives what is expected of it."""
    asked = comparison(sampling)
    return next(iter(compare(asked).mismatches), None) if asked else None


def is_met_by(sampling: Sampling, model: Model) -> bool:
    """Whether an edited form of the model runs the user's samples, and gives what is expected."""
    if model is not sampling.model:
        sampling = replace(sampling, model=model, settings=replace(sampling.settings, samples=None))
    return all(sample in sampling.drawn.accepted for sample in sampling.given.expected) and not first_mismatch(sampling)


def comparison(sampling: Sampling, options: SessionOptions = UNOPTIMIZED) -> Comparison | None:
    """Build the comparison of the model under these options. None if nothing is expected of any sample that runs."""
    export = sampling.settings.export
    actual = sampling.drawn.accepted
    expected = {}
    for sample, outputs in sampling.given.expected.items():
        if sample in actual:
            expected[sample] = {
                name: _fitted(want, actual[sample].get(name), exact_shape=export is not None)
                for name, want in outputs.items()
            }
    if not expected:
        return None
    framework = Recorded(sampling.runtime, sampling.model, outputs=expected)
    exported = _InExpectedTypes(sampling.runtime, sampling.model, options, expected)
    tolerance: Tolerance = given_in(sampling.settings) or FrameworkTolerance(sampling.runtime, sampling.model)
    if export:
        tolerance = WithMargins(tolerance, export.margins)
    return Comparison(framework, exported, list(expected), tolerance)


def _fitted(want: Any, got: Any, *, exact_shape: bool) -> Any:
    """Return the expected value with the model's batch axis, and in the model's type if that loses nothing."""
    if not exact_shape:
        want = fit_expected(want, got)
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return [_fitted(one, other, exact_shape=True) for one, other in zip(want, got, strict=True)]
    if not _are_comparable(want, got):
        return want
    with np.errstate(all="ignore"):
        cast = want.astype(got.dtype)
    if got.dtype.kind == "O":
        return cast
    if got.dtype.kind == "f":
        # A mask's huge values stand for infinity in any type.
        want = np.where(np.abs(want.astype(np.float64)) >= SENTINEL, cast, want)
    if np.array_equal(cast, want, equal_nan=got.dtype.kind == "f"):
        return cast
    return want.astype(np.result_type(want, got))


def _widened(got: Any, want: Any) -> Any:
    """Return the model's value in the type that `_fitted` gave the expected one."""
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return list(map(_widened, got, want))
    if _are_comparable(want, got) and want.dtype.kind == got.dtype.kind and np.can_cast(got.dtype, want.dtype):
        return got.astype(want.dtype, copy=False)
    return got


def _are_comparable(want: Any, got: Any) -> bool:
    """Integers where the framework gives floats may be the export's fault, so those stay a difference in type."""
    are_arrays = isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
    return are_arrays and got.dtype.kind in (want.dtype.kind, "O", "f")
