"""Compares a model's outputs with those recorded from its source framework.

The recorded outputs come from `--expected` or from the PyTorch export helper. They are the baseline here, and the ONNX
model is the candidate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import GROSS, SENTINEL, VISIBLE, difference_of
from ortcheck.compare.metrics.labels import are_labels
from ortcheck.compare.metrics.loss import HALF_LIMIT, QUANTIZED_LIMIT, Loss, Losses, LossMeasure
from ortcheck.compare.metrics.tolerance import MaxRelativeError, Runs, Tolerance, WithMargins, given_in
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.rounding import near_ties, precision
from ortcheck.compare.rounding.precision import Precision
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.inputs.given import fit_expected
from ortcheck.inputs.sampling import Sampling
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.variant import Recorded, Variant

_LIMITS = {
    Precision.HALF: HALF_LIMIT,
    Precision.QUANTIZED_WEIGHTS: QUANTIZED_LIMIT,
    Precision.QUANTIZED: QUANTIZED_LIMIT,
}


@dataclass(frozen=True)
class FrameworkTolerance(Tolerance):
    """The default tolerance against a framework's outputs, which depends on the precision of each ONNX output.

    The framework usually ran in float32. So an output that the model computes in float16 or with quantization may have
    the loss that is normal for that precision. Any other output may have a relative error of `VISIBLE`. Integers and
    labels must be equal, apart from the few that rounding flips.
    """

    runtime: Runtime
    model: Model

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        # Apply the float32 limit to every output, then accept the low-precision outputs whose loss is normal.
        found = MaxRelativeError(VISIBLE).rejected(runs)
        losses: dict[float, Losses] = {}
        for sample, names in found.items():
            want, got = runs[sample]
            for name in list(names):
                if self._is_flipped_by_rounding(sample, name, want[name], got.get(name)):
                    del names[name]
                    continue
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

    def _is_flipped_by_rounding(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        """Return True if few elements differ, and a near tie in the model explains each of them."""
        difference = difference_of(want, got)
        if difference.structural or not isinstance(got, np.ndarray):
            return False
        # Many ties are a sign of a wrong rule, except in pixels: interpolation often lands on a whole number.
        are_pixels = difference.is_integer and not are_labels(self.model, output, got)
        if np.mean(want != got) > (GROSS if are_pixels else VISIBLE):
            return False
        return near_ties.explain(self.runtime, self.model, sample, output, want, got)

    def limit(self, sample: Sample, output: str) -> float:
        """Return the error limit of one output, considering only the If branches that the sample takes."""
        return limit_of(take_all_branches(self.runtime, self.model, sample), output)

    def measure(self, limit: float) -> LossMeasure:
        """Return the loss measure, for float16 or for quantization, that goes with a value returned by `limit`."""
        return LossMeasure(self.runtime, self.model, is_half=limit == HALF_LIMIT)


def limit_of(model: Model, output: str) -> float:
    """Return how far an output may be from the exact result, given the precision that it is computed in.

    For a float16 or quantized output this is a loss. Otherwise it is a max error relative to the largest value.
    """
    return _LIMITS.get(precision.of_output(model, output), VISIBLE)


@dataclass(frozen=True)
class _InExpectedTypes(Variant):
    """A run of the model whose outputs are cast to a wider type wherever theirs cannot hold the expected values."""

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
    """Return the first mismatch between the unoptimized model and the expected outputs, or None if there is none."""
    asked = comparison(sampling)
    return next(iter(compare(asked).mismatches), None) if asked else None


def is_met_by(sampling: Sampling, model: Model) -> bool:
    """Return True if `model`, an edited copy, runs every sample that has expected outputs and reproduces them."""
    if model is not sampling.model:
        sampling = replace(sampling, model=model, settings=replace(sampling.settings, samples=None))
    runs_all = all(sample in sampling.drawn.accepted for sample in sampling.given.expected)
    return runs_all and not first_mismatch(sampling)


def comparison(
    sampling: Sampling, options: SessionOptions = UNOPTIMIZED, file: Path | None = None
) -> Comparison | None:
    """Build the comparison of the model, run with `options`, against the expected outputs.

    If `file` is given, it runs in the model's place. The result is None if no sample that runs has expected outputs.
    """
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
    model = replace(sampling.model, source=file) if file else sampling.model
    exported = _InExpectedTypes(sampling.runtime, model, options, expected)
    tolerance: Tolerance = given_in(sampling.settings) or FrameworkTolerance(sampling.runtime, sampling.model)
    if export:
        tolerance = WithMargins(tolerance, export.margins)
    return Comparison(framework, exported, list(expected), tolerance)


def _fitted(want: Any, got: Any, *, exact_shape: bool) -> Any:
    """Convert an expected value to the shape and type of the model's output `got`, so that the two can be compared.

    The batch axis is adjusted unless `exact_shape` is set. If casting to the model's type would change a value, the
    result has a type that is wide enough for both.
    """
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
        # Huge mask values mean infinity, so it does not matter if the cast changes them.
        want = np.where(np.abs(want.astype(np.float64)) >= SENTINEL, cast, want)
    if np.array_equal(cast, want, equal_nan=got.dtype.kind == "f"):
        return cast
    return want.astype(np.result_type(want, got))


def _widened(got: Any, want: Any) -> Any:
    """Cast the model's output `got` to the type of the expected `want`, if that type is the same kind but wider."""
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return list(map(_widened, got, want))
    if _are_comparable(want, got) and want.dtype.kind == got.dtype.kind and np.can_cast(got.dtype, want.dtype):
        return got.astype(want.dtype, copy=False)
    return got


def _are_comparable(want: Any, got: Any) -> bool:
    """Return True if both values are arrays, and the expected one may be cast to the type of the model's output.

    Integers where the framework gives floats may be an export bug, so they remain a type mismatch.
    """
    are_arrays = isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
    return are_arrays and got.dtype.kind in (want.dtype.kind, "O", "f")
