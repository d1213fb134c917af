"""Finds the scale on which each element of a tensor is judged.

That is the tensor's peak, unless a few huge values would inflate it, as a mask of -1e9 or a column of prices does.
Then the elements fall into tiers by their magnitude, and each tier is judged on a peak of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ortcheck.graph.walk import Array

_TIER_RATIO = 64
_MIN_SCALE = 1.0  # erf, tanh and the sigmoid are approximated to an absolute error, not a relative one
_MIN_EXCESS = 8
_ODDS_AGAINST_CHANCE = 1e4


@dataclass(frozen=True)
class Tier:
    """Elements of one order of magnitude."""

    members: Array | slice
    """An index into the flat tensor."""
    scale: float


def tiers(values: Array, peak: float) -> Iterator[Tier]:
    """The tiers of a flat tensor of finite values, the largest first."""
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
    """Whether more elements are this small than an ordinary tensor, whose values cross zero, has by chance."""
    if not small.size:
        return False
    by_chance = 4 * total * share_of_peak  # a bell curve ends at about four deviations
    count = max(int(np.count_nonzero(small)), 1)  # the zeros of a Relu say nothing of the rest
    excess = count / by_chance
    return excess >= _MIN_EXCESS and count * math.log(excess) >= math.log(_ODDS_AGAINST_CHANCE)
