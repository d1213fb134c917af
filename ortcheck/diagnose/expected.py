"""Compares the unoptimized outputs with those of the source framework: `--expected`, and the export helper's."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcheck.compare import precision
from ortcheck.compare.branches import take_all_branches
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.difference import GROSS, VISIBLE, difference_of
from ortcheck.compare.judge import compare
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.precision import Precision
from ortcheck.compare.tolerance import Tolerance, WithMargins, given_in
from ortcheck.graph.model import Model
from ortcheck.inputs.given import fit_expected
from ortcheck.inputs.sampling import Sampling
from ortcheck.runtime.trial import Sample
from ortcheck.variants.recorded import Recorded
from ortcheck.variants.session import unoptimized
from ortcheck.variants.variant import Variant

_LIMITS = {Precision.HALF: 0.03, Precision.QUANTIZED_WEIGHTS: 0.5, Precision.QUANTIZED: 0.5}


@dataclass(frozen=True)
class FrameworkTolerance:
    """The framework usually ran in float32, so an output that is computed in less may be that much further from it."""

    exported: Variant

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        difference = difference_of(want, got)
        if difference.size <= VISIBLE:
            return True
        limit = self.limit(sample, output)
        if limit == VISIBLE or difference.loss == math.inf:
            return False
        return difference.share <= GROSS if difference.is_discrete else difference.peak <= limit

    def limit(self, sample: Sample, output: str) -> float:
        """As a share of the output's peak."""
        path_taken = take_all_branches(self.exported.runtime, self.exported.model, sample)
        return _LIMITS.get(precision.of_output(path_taken, output), VISIBLE)


def first_mismatch(sampling: Sampling) -> Mismatch | None:
    """None if every sample that runs gives what is expected of it."""
    asked = comparison(sampling)
    return next(iter(compare(asked).mismatches), None) if asked else None


def is_met_by(sampling: Sampling, model: Model) -> bool:
    """Whether an edited form of the model runs the user's samples, and gives what is expected."""
    if model is not sampling.model:
        sampling = replace(sampling, model=model, settings=replace(sampling.settings, samples=None))
    return all(sample in sampling.drawn.accepted for sample in sampling.given.expected) and not first_mismatch(sampling)


def comparison(sampling: Sampling) -> Comparison | None:
    """With the unoptimized model as the candidate. None if nothing is expected of any sample that runs."""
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
    exported = unoptimized(sampling.runtime, sampling.model)
    tolerance: Tolerance = given_in(sampling.settings) or FrameworkTolerance(exported)
    if export:
        tolerance = WithMargins(tolerance, export.margins)
    return Comparison(framework, exported, list(expected), tolerance)


def _fitted(want: Any, got: Any, *, exact_shape: bool) -> Any:
    """The expected value in the model's own width of float or integer, and with its batch axis."""
    if not exact_shape:
        want = fit_expected(want, got)
    if isinstance(got, np.ndarray) and got.dtype.kind in (want.dtype.kind, "O", "f"):
        return want.astype(got.dtype)
    return want
