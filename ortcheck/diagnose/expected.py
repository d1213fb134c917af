"""Holds the unoptimized outputs against those of the source framework."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcheck.compare import precision
from ortcheck.compare.branches import take_all_branches
from ortcheck.compare.difference import GROSS, VISIBLE, Difference, close, difference_of
from ortcheck.compare.precision import Precision
from ortcheck.graph.model import Model
from ortcheck.inputs.given import fit_expected
from ortcheck.isolate.hunt import Bench
from ortcheck.results import Finding
from ortcheck.runtime.trial import Sample, Values

# The framework usually ran in float32, so a narrower model is that much further from it.
_LIMITS = {Precision.HALF: 0.03, Precision.QUANTIZED_WEIGHTS: 0.5, Precision.QUANTIZED: 0.5}


def mismatch(
    model: Model,
    bench: Bench,
    expected: Mapping[Sample, Values],
    actual: Mapping[Sample, Values],
    *,
    exact_shapes: bool,
) -> Finding | None:
    """The first output that is not as expected."""
    for sample in (sample for sample in expected if sample in actual):
        for name, want in expected[sample].items():
            got = actual[sample].get(name)
            want = _in_type_of(want if exact_shapes else fit_expected(want, got), got)
            difference = difference_of(want, got)
            if bench.tolerance:
                is_right = close(want, got, bench.tolerance.atol, bench.tolerance.rtol)
            else:
                is_right = difference.size <= VISIBLE or _is_lost_to_precision(model, bench, sample, name, difference)
            if not is_right:
                message = f"{name} {difference}, compared with --expected"
                return Finding("model", "error", difference.kind, "disable", message=message, sample=sample.name)
    return None


def _in_type_of(want: Any, got: Any) -> Any:
    if isinstance(got, np.ndarray) and got.dtype.kind in (want.dtype.kind, "O", "f"):
        return want.astype(got.dtype)
    return want


def _is_lost_to_precision(model: Model, bench: Bench, sample: Sample, output: str, difference: Difference) -> bool:
    path_taken = take_all_branches(bench.runtime, model, sample)
    limit = _LIMITS.get(precision.of_output(path_taken, output))
    if limit is None or difference.loss == float("inf"):
        return False
    return difference.share <= GROSS if difference.is_discrete else difference.peak <= limit
