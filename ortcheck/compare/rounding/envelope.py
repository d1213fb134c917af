"""Compares the error of each element with how far rounding noise moves that same element.

With only figures for the whole tensor, a few noisy elements would hide errors in all the others. Rows of constant
padding in a normalization are an example.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import Difference
from ortcheck.graph.walk import Array

FAINT = 1e-4
"""The relative error below which an element is not examined.

Kernels may use different approximations at this level, and perturbing their inputs does not reveal that.
"""
# This many unexplained elements are accepted in any tensor, since a few random draws can miss them by chance.
_ALWAYS_ALLOWED_ELEMENTS = 2


def is_inside(want: Any, got: Any, error: Difference, runs: Sequence[Any], margin: float, spare: float) -> bool:
    """Return True if nearly every element of `got` is within `margin` times the distance that noise moves it.

    `runs` are the baseline's results under perturbation, and `error` is the difference between `want` and `got`. A
    fraction `spare` of the differing elements may stay unexplained, because there are only a few runs. The result is
    always True for sequences, maps, and differences in shape or type.
    """
    if not isinstance(want, np.ndarray) or error.structural:
        return True
    moved = np.zeros(want.shape)
    for run in runs:
        if isinstance(run, np.ndarray) and (run.shape, run.dtype) == (want.shape, want.dtype):
            moved = np.maximum(moved, _distances(want, run))
    errors = _distances(want, got)
    if want.dtype.kind == "f":
        magnitudes = np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0)
        is_off = errors > FAINT * np.maximum(magnitudes, error.scale)
    else:
        is_off = errors > 0
    unexplained = np.count_nonzero(is_off & (errors > margin * moved))
    return bool(unexplained <= _ALWAYS_ALLOWED_ELEMENTS + spare * np.count_nonzero(is_off))


def _distances(want: Array, got: Array) -> Array:
    """Return each element's absolute difference: 1 for unequal non-floats, and infinity if only one side is NaN."""
    if want.dtype.kind != "f":
        return np.asarray(want != got, np.float64)
    is_same = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        distances = np.abs(got.astype(np.float64) - want)
    return np.where(is_same, 0, np.where(np.isnan(distances), np.inf, distances))
