"""Measures how far one value is from another."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcheck.compare.metrics import scales
from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.results import Kind
from ortcheck.runtime.trial import Values

EPS = float(np.finfo(np.float32).eps)
EPS_16 = float(np.finfo(np.float16).eps)
VISIBLE, VISIBLE_IF_QUANTIZED = 1e-3, 0.03
"""An error of this share of an output's peak is visible to any comparison."""
GROSS = 0.1
"""A loss beyond this is no trade-off, and no mere noise. Healthy quantized models reach 0.03."""
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
SENTINEL = 1e30  # masks use such values for minus infinity


@dataclass(frozen=True)
class Difference:
    """How a value departs from its reference. It is false if they are equal."""

    kind: Kind = Kind.VALUES
    """Or `shape` or `dtype`, and then `structural` says how."""
    structural: str = ""
    l2: float = 0
    """The norm of the error, relative to that of the reference."""
    peak: float = 0
    """The largest error, relative to the peak of the reference. Huge values have a peak of their own: see `scales`."""
    overall: float = 0
    """The largest error, relative to the very largest value. This is what a simple comparison sees."""
    absolute: float = 0
    """The largest error itself."""
    scale: float = 0
    """The peak of the reference, huge values aside."""
    flips: int = 0
    """Elements that must match exactly and do not: integers, booleans, strings, NaN and infinity."""
    visibly_off: int = 0
    """The flips, and the elements whose error is visible to any comparison."""
    share: float = 0
    """The share of the elements that are flips."""
    is_discrete: bool = False
    """Whether the elements are labels, between which there is no near or far."""
    is_integer: bool = False

    def __bool__(self) -> bool:
        return bool(self.structural or self.peak or self.flips)

    @property
    def size(self) -> float:
        """The error as one number, for a comparison in which no element may flip."""
        return math.inf if self.structural or self.flips else self.peak

    @property
    def loss(self) -> float:
        """The error as one number, for a comparison in which some accuracy is given up."""
        if self.is_discrete:
            return self.share
        is_new_nan = self.flips and not self.is_integer
        return math.inf if self.structural or is_new_nan else self.l2

    def __str__(self) -> str:
        if self.structural:
            return self.structural
        if self.flips:
            which = "" if self.is_discrete or self.is_integer else " (NaN, infinite or huge)"
            return f"differs in {self.flips} element{'s' * (self.flips > 1)}{which}"
        if self.overall < self.peak:
            return f"is off by {self.peak:.2g} of its peak, huge values aside"
        return f"is off by {self.peak:.2g} of its peak"


def is_discrete(dtype: np.dtype[Any]) -> bool:
    """Booleans, strings and ids. Integers of up to 16 bits are taken for amounts: pixels, sound, quantized values."""
    if dtype.kind in "iu":
        return dtype.itemsize > 2
    return dtype.kind != "f"


def is_flat(value: object) -> bool:
    """Return True for a tensor of several numbers that are all the same."""
    if not isinstance(value, np.ndarray) or value.size < 2:
        return False
    return bool(value.flat[0] == value.flat[-1] and (value == value.flat[0]).all())


def difference_of(want: Any, got: Any, least_scale: float = 0) -> Difference:
    """`least_scale` stands in for the peak of a reference that is all zero."""
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = _map_values(want, got)
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return Difference(Kind.SHAPE, f"has {len(got)} items instead of {len(want)}")
        return worst(map(difference_of, want, got))
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return Difference() if want is got else Difference(Kind.DTYPE, "is missing, or another kind of value")
    if want.shape != got.shape:
        return Difference(Kind.SHAPE, f"has shape {shapes.text(got.shape)} instead of {shapes.text(want.shape)}")
    if want.dtype != got.dtype:
        return Difference(Kind.DTYPE, f"is {got.dtype} instead of {want.dtype}")
    if np.array_equal(want, got):
        return Difference()
    with np.errstate(all="ignore"):
        if want.dtype.kind == "f":
            return _compare_floats(want.ravel(), got.ravel(), least_scale)
        return _compare_exactly(want.ravel(), got.ravel())


def _map_values(want: dict[Any, Any], got: dict[Any, Any]) -> tuple[Array, Array]:
    return np.array(list(want.values())), np.array([got[key] for key in want])


def _compare_exactly(want: Array, got: Array) -> Difference:
    is_integer = want.dtype.kind in "iu"
    distance = _distance(want.astype(np.float64), got.astype(np.float64), 0) if is_integer else Difference()
    flips = int(np.count_nonzero(want != got))
    return replace(
        distance,
        flips=flips,
        visibly_off=flips,
        share=flips / want.size,
        is_discrete=is_discrete(want.dtype),
        is_integer=is_integer,
    )


def _compare_floats(want: Array, got: Array, least_scale: float) -> Difference:
    # Single precision is several times faster, and exact enough unless its squares would leave its range.
    if want.dtype == np.float32 and 1e-9 < _peak(want) < 1e9 and _peak(got) < 1e9:
        return _distance(want, got, least_scale)
    want, got = want.astype(np.float64), got.astype(np.float64)
    is_number = (np.abs(want) < SENTINEL) & (np.abs(got) < SENTINEL)
    is_same_special = np.isclose(want[~is_number], got[~is_number], rtol=VISIBLE, atol=0, equal_nan=True)
    flips = int(np.count_nonzero(~is_same_special))
    distance = _distance(want[is_number], got[is_number], least_scale)
    return replace(distance, flips=flips, visibly_off=distance.visibly_off + flips, share=flips / want.size)


def _distance(want: Array, got: Array, least_scale: float) -> Difference:
    """Between flat arrays of finite floats: the worst of any tier."""
    if not want.size:
        return Difference()
    errors = got - want
    overall_peak = _peak(want) or least_scale or 1e-30
    l2 = peak = scale = 0.0
    visibly_off = 0
    for tier in scales.tiers(want, overall_peak):
        error, scale = errors[tier.members], tier.scale
        if not error.size:
            continue
        tier_peak = _peak(error) / scale
        peak = max(peak, tier_peak)
        l2 = max(l2, _norm(error) / _norm_at_scale(want[tier.members], scale))
        if tier_peak > VISIBLE:
            visibly_off += int(np.count_nonzero(np.abs(error) > VISIBLE * scale))
    absolute = _peak(errors)
    overall = absolute / overall_peak
    return Difference(l2=l2, peak=peak, overall=overall, absolute=absolute, scale=scale, visibly_off=visibly_off)


def _peak(array: Array) -> float:
    """NaN if the array holds one."""
    return max(abs(float(array.max())), abs(float(array.min()))) if array.size else 0


def _norm(array: Array) -> float:
    return math.sqrt(np.einsum("i,i", array, array))


def _norm_at_scale(array: Array, scale: float) -> float:
    """The norm that the array would have if its peak were `scale`."""
    if norm := _norm(array):
        return norm * scale / _peak(array)
    return scale * math.sqrt(array.size)


def worst(differences: Iterable[Difference]) -> Difference:
    """A changed shape or type if there is one, and else the most of each measure."""
    found = [difference for difference in differences if difference]
    if not found:
        return Difference()
    for difference in found:
        if difference.structural:
            return difference
    return replace(
        max(found, key=lambda difference: difference.peak),
        l2=max(difference.l2 for difference in found),
        absolute=max(difference.absolute for difference in found),
        flips=max(difference.flips for difference in found),
        visibly_off=max(difference.visibly_off for difference in found),
        share=max(difference.share for difference in found),
    )


def compare_outputs(want: Values, got: Values) -> dict[str, Difference]:
    """A difference for each output of the reference."""
    return {name: difference_of(value, got.get(name)) for name, value in want.items()}


def worst_of(differences: dict[str, Difference]) -> tuple[str, Difference]:
    """The name and the difference that matter most."""

    def rank(item: tuple[str, Difference]) -> tuple[bool, float]:
        return bool(item[1].structural), item[1].size

    return max(differences.items(), key=rank, default=("", Difference()))


def worst_output(want: Values, got: Values) -> tuple[str, Difference]:
    """The output that differs most, and how."""
    return worst_of(compare_outputs(want, got))


def close(want: Any, got: Any, atol: float, rtol: float) -> bool:
    """As `numpy.allclose`. But labels must be equal, and `rtol` is for floats alone: ids may be large and adjacent."""
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return all(close(a, b, atol, rtol) for a, b in zip(want, got, strict=True))
    difference = difference_of(want, got)
    if not difference:
        return True
    if difference.structural or difference.is_discrete:
        return False
    if isinstance(want, dict):
        want, got = _map_values(want, got)
    return bool(np.allclose(got, want, rtol=0 if difference.is_integer else rtol, atol=atol, equal_nan=True))
