"""Chooses the scale against which the error of each element of a tensor is measured.

The scale is normally the tensor's largest absolute value. But a few huge values, such as a mask of -1e9 or a column of
prices, would then hide errors in all other elements. In that case the elements are grouped into tiers by magnitude, and
each tier uses its own largest value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ortcheck.graph.walk import Array

# Elements can form a separate tier if they are at least this many times smaller than the largest value. A lower ratio
# would expose more errors, but would split ordinary tensors more often.
_TIER_RATIO = 64
# The smallest scale of a lower tier. Kernels approximate erf, tanh and sigmoid to an absolute error, not a relative
# one, so tiny values cannot be measured against their own size.
_MIN_SCALE = 1.0
# Any tensor whose values cross zero has some small elements. To be a tier, they must be this many times more numerous
# than expected, and the odds against that happening by chance must be at least `_ODDS_AGAINST_CHANCE`.
_MIN_EXCESS = 8
_ODDS_AGAINST_CHANCE = 1e4


@dataclass(frozen=True)
class Tier:
    """A group of elements of similar magnitude, whose errors are measured against the same scale."""

    members: Array | slice
    """A boolean mask or slice that selects the tier's elements from the flattened tensor."""
    scale: float


def tiers(values: Array, peak: float) -> Iterator[Tier]:
    """Yield the magnitude tiers of a flat array of finite values, largest first. `peak` is its largest magnitude."""
    if peak <= _TIER_RATIO * _MIN_SCALE:
        yield Tier(slice(None), peak)
        return
    magnitudes = np.abs(values)
    remaining = np.ones(values.shape, bool)
    while peak > _TIER_RATIO * _MIN_SCALE:
        is_small = magnitudes <= peak / _TIER_RATIO
        small = magnitudes[is_small]
        small_scale = float(small.max(initial=_MIN_SCALE))
        if not _is_tier(small, small_scale / peak, int(np.count_nonzero(remaining))):
            break
        yield Tier(remaining & ~is_small, peak)
        remaining, peak = is_small, small_scale
    yield Tier(remaining, peak)


def _is_tier(small: Array, share_of_peak: float, total: int) -> bool:
    """Return True if there are far more `small` elements than a normally distributed tensor would have by chance.

    `share_of_peak` is their scale relative to the largest value, and `total` is the number of elements considered.
    """
    if not small.size:
        return False
    by_chance = 4 * total * share_of_peak  # the largest normal value is about four standard deviations
    count = max(int(np.count_nonzero(small)), 1)  # exact zeros, as after a Relu, do not indicate a smaller scale
    excess = count / by_chance
    return excess >= _MIN_EXCESS and count * math.log(excess) >= math.log(_ODDS_AGAINST_CHANCE)
