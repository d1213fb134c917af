"""Measures how far a candidate's value is from the baseline's.

Throughout this package, `want` is the baseline's value and `got` is the candidate's. Labels are values that are only
equal or unequal: booleans, strings, and 32-bit or 64-bit integers such as class ids. A flip is an element that must
match exactly and does not.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcheck.compare.metrics import scales
from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.results import Kind, percent
from ortcheck.runtime.trial import Values

EPS = float(np.finfo(np.float32).eps)
EPS_16 = float(np.finfo(np.float16).eps)
VISIBLE = 1e-3
"""The max error, relative to a tensor's largest value, that an ordinary comparison of float32 outputs would notice."""
VISIBLE_IF_QUANTIZED = 0.03
"""The counterpart of `VISIBLE` for a quantized tensor, where rounding alone moves elements by whole steps."""
GROSS = 0.1
"""The loss above which an error is too large to be a trade-off or noise. Correct quantized models reach 0.03."""
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
SENTINEL = 1e30
"""The magnitude from which a float is treated like infinity, because masks use such values in its place."""


@dataclass(frozen=True)
class Difference:
    """Several measures of how a value differs from the baseline's. The object is falsy if the values are equal."""

    kind: Kind = Kind.VALUES
    """The aspect that differs: the values, the shape or the data type."""
    structural: str = ""
    """A description of the difference in shape or type, such as "has shape [2] instead of [3]". Empty if none."""
    l2: float = 0
    """The relative L2 error: the norm of the error divided by the norm of the baseline."""
    peak: float = 0
    """The max error relative to the baseline's largest value, with huge values scaled separately (see `scales`)."""
    overall: float = 0
    """The max error relative to the baseline's largest value, with no separate scale for huge values."""
    absolute: float = 0
    """The max absolute error."""
    scale: float = 0
    """The baseline's largest absolute value, not counting huge values that have a separate scale."""
    flips: int = 0
    """The number of elements that must match exactly and do not: integers, booleans, strings, NaN and infinity."""
    visibly_off: int = 0
    """The number of elements that are flips or have a relative error above `VISIBLE`."""
    share: float = 0
    """The fraction of all elements that are flips."""
    is_discrete: bool = False
    """Whether the elements are labels, for which only equality matters and not distance."""
    is_integer: bool = False

    def __bool__(self) -> bool:
        return bool(self.structural or self.peak or self.flips)

    @property
    def size(self) -> float:
        """The max relative error, or infinity if the shape, the type or any exactly compared element differs."""
        return math.inf if self.structural or self.flips else self.peak

    @property
    def loss(self) -> float:
        """The error for a comparison that allows some loss: relative L2 error, or the fraction of labels that changed.

        It is infinite if the shape or type differs, or if NaN or infinity appears on one side only.
        """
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
            return f"differs (max error {percent(self.peak)} of the largest value, not counting huge values)"
        return f"differs (max error {percent(self.peak)} of the largest value)"


def is_discrete(dtype: np.dtype[Any]) -> bool:
    """Return True if a data type holds labels: booleans, strings, or integers wider than 16 bits.

    Narrower integers are treated as amounts, such as pixels, audio samples or quantized values.
    """
    if dtype.kind in "iu":
        return dtype.itemsize > 2
    return dtype.kind != "f"


def is_flat(value: object) -> bool:
    """Return True if a value is a tensor of two or more elements that are all equal."""
    if not isinstance(value, np.ndarray) or value.size < 2:
        return False
    return bool(value.flat[0] == value.flat[-1] and (value == value.flat[0]).all())


def difference_of(want: Any, got: Any, least_scale: float = 0) -> Difference:
    """Return how the candidate's value `got` differs from the baseline's `want`, for tensors, sequences and maps.

    If `want` is all zeros, the error is taken relative to `least_scale`.
    """
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = _map_values(want, got)
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return Difference(Kind.SHAPE, f"has length {len(got)} instead of {len(want)}")
        return worst(map(difference_of, want, got))
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return Difference() if want is got else Difference(Kind.DTYPE, "is missing or has a different type")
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
    """Return the values of two maps with equal keys as two arrays in the same order."""
    return np.array(list(want.values())), np.array([got[key] for key in want])


def _compare_exactly(want: Array, got: Array) -> Difference:
    """Compare flat arrays that are not floats by counting unequal elements. Integers also get a distance."""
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
    """Compare flat float arrays. NaN, infinity and huge mask values must match, and the rest get a distance."""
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
    """Return the errors between flat arrays of finite floats, taking the worst over all magnitude tiers."""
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
    """Return the largest absolute value of an array: 0 if it is empty, and NaN if it contains NaN."""
    return max(abs(float(array.max())), abs(float(array.min()))) if array.size else 0


def _norm(array: Array) -> float:
    return math.sqrt(np.einsum("i,i", array, array))


def _norm_at_scale(array: Array, scale: float) -> float:
    """Return the L2 norm that the array would have if rescaled so that its largest absolute value is `scale`."""
    if norm := _norm(array):
        return norm * scale / _peak(array)
    return scale * math.sqrt(array.size)


def worst(differences: Iterable[Difference]) -> Difference:
    """Combine differences into one: the first shape or type difference if any, or else the maximum of each measure."""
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
    """Return the difference for each of the baseline's outputs, by name."""
    return {name: difference_of(value, got.get(name)) for name, value in want.items()}


def worst_of(differences: dict[str, Difference]) -> tuple[str, Difference]:
    """Return the name and difference of the worst entry. A shape or type difference ranks above any other."""

    def rank(item: tuple[str, Difference]) -> tuple[bool, float]:
        return bool(item[1].structural), item[1].size

    return max(differences.items(), key=rank, default=("", Difference()))


def worst_output(want: Values, got: Values) -> tuple[str, Difference]:
    """Compare two sets of outputs, and return the name and difference of the output that differs most."""
    return worst_of(compare_outputs(want, got))


def close(want: Any, got: Any, atol: float, rtol: float) -> bool:
    """Return True if two values are within `atol` and `rtol` of each other, as in `numpy.allclose`.

    Labels must be equal. `rtol` applies only to floats, because different integers can be large and adjacent.
    """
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
