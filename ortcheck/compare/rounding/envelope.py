"""Holds each element's error against how far noise moves that very element.

Figures for a whole tensor let a few noisy elements, such as the rows of constant padding in a norm, excuse the rest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import Difference
from ortcheck.graph.walk import Array

FAINT = 1e-4
"""Of the peak. Below it the approximations inside a kernel, which no disturbance of its inputs shows, may differ."""
_BY_LUCK = 2  # elements


def is_inside(want: Any, got: Any, error: Difference, runs: Sequence[Any], margin: float, spare: float) -> bool:
    """Whether noise explains the elements that are off, but for a `spare` share that few draws leave to luck.

    `runs` are the reference's disturbed results, and `error` is that of `got`. Sequences and maps are not looked into.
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
    return bool(unexplained <= _BY_LUCK + spare * np.count_nonzero(is_off))


def _distances(want: Array, got: Array) -> Array:
    """For each element. Between integers or labels that differ it is 1, and to or from NaN it is infinite."""
    if want.dtype.kind != "f":
        return np.asarray(want != got, np.float64)
    is_same = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        distances = np.abs(got.astype(np.float64) - want)
    return np.where(is_same, 0, np.where(np.isnan(distances), np.inf, distances))
