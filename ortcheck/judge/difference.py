"""Measures how far one value is from another."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Values

EPS = float(np.finfo(np.float32).eps)
EPS_16 = float(np.finfo(np.float16).eps)
PLAIN, PLAIN_IF_QUANTIZED = 1e-3, 0.03
"""An error of this share of an output's peak is plain to see."""
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_SENTINEL = 1e30  # masks use such values for minus infinity


@dataclass(frozen=True)
class Difference:
    kind: str = "values"
    """Or `shape` or `dtype`, and then `mismatch` says how."""
    mismatch: str = ""
    l2: float = 0
    """The norm of the error, relative to that of the reference."""
    peak: float = 0
    """The largest error, relative to the largest value of the reference."""
    flips: int = 0
    """Elements that must match exactly and do not: integers, booleans, strings, NaN and infinity."""

    def __bool__(self) -> bool:
        return bool(self.mismatch or self.peak or self.flips)

    @property
    def size(self) -> float:
        return math.inf if self.mismatch or self.flips else self.peak

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if self.flips:
            return f"differs in {self.flips} element{'s' * (self.flips > 1)}"
        return f"is off by {self.peak:.2g} of its peak"


def compare(want: Any, got: Any, least_scale: float = 0) -> Difference:
    """`least_scale` stands in for the peak of a reference that is all zero."""
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = np.array(list(want.values())), np.array([got[key] for key in want])
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return Difference("shape", f"has {len(got)} items instead of {len(want)}")
        return worst(map(compare, want, got))
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return Difference() if want is got else Difference("dtype", "is missing, or another kind of value")
    if want.shape != got.shape:
        return Difference("shape", f"has shape {shapes.text(got.shape)} instead of {shapes.text(want.shape)}")
    if want.dtype != got.dtype:
        return Difference("dtype", f"is {got.dtype} instead of {want.dtype}")
    if np.array_equal(want, got):
        return Difference()
    if want.dtype.kind not in "fiu":
        return Difference(flips=int(np.count_nonzero(want != got)))
    with np.errstate(all="ignore"):
        return _numbers(want.ravel(), got.ravel(), least_scale)


def _numbers(want: Array, got: Array, least_scale: float) -> Difference:
    flips = int(np.count_nonzero(want != got)) if want.dtype.kind != "f" else 0
    extent = _peak(want)
    # Single precision is several times faster, and exact enough unless its squares would leave its range.
    if not (want.dtype == np.float32 and 1e-9 < extent < 1e9 and _peak(got) < 1e9):
        want, got = want.astype(np.float64), got.astype(np.float64)
        usual = (np.abs(want) < _SENTINEL) & (np.abs(got) < _SENTINEL)
        a, b = want[~usual], got[~usual]
        same = np.isclose(a, b, rtol=PLAIN, atol=0, equal_nan=True)
        flips += int(np.count_nonzero(~same))
        want, got = want[usual], got[usual]
        extent = _peak(want)
    error = got - want
    if not error.size:
        return Difference(flips=flips)
    scale = extent or least_scale or 1e-30
    norm = math.sqrt(np.einsum("i,i", want, want)) or scale * math.sqrt(error.size)
    return Difference(l2=math.sqrt(np.einsum("i,i", error, error)) / norm, peak=_peak(error) / scale, flips=flips)


def _peak(array: Array) -> float:
    """NaN if the array holds one."""
    return max(abs(float(array.max())), abs(float(array.min()))) if array.size else 0


def worst(differences: Iterable[Difference]) -> Difference:
    found = list(differences)
    if mismatch := next((difference for difference in found if difference.mismatch), None):
        return mismatch
    return Difference(
        l2=max((d.l2 for d in found), default=0),
        peak=max((d.peak for d in found), default=0),
        flips=max((d.flips for d in found), default=0),
    )


def worst_output(want: Values, got: Values) -> tuple[str, Difference]:
    found = {name: compare(value, got.get(name)) for name, value in want.items()}
    return max(found.items(), key=lambda item: (bool(item[1].mismatch), item[1].size), default=("", Difference()))


def close(want: Any, got: Any, atol: float, rtol: float) -> bool:
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return all(close(a, b, atol, rtol) for a, b in zip(want, got, strict=True))
    difference = compare(want, got)
    if not difference or difference.mismatch:
        return not difference
    if isinstance(want, dict):
        want, got = np.array(list(want.values())), np.array([got[key] for key in want])
    return want.dtype.kind in "fiu" and bool(np.allclose(got, want, rtol=rtol, atol=atol, equal_nan=True))
