"""Places the range of each tensor on a logarithmic axis, between float16's limits. Positions are percentages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.graph.half_limits import LARGEST, SMALLEST, SMALLEST_NORMAL
from ortcheck.results import TensorRange

_MAX_BARS = 240
_MIN_POWER, _MAX_POWER = -10, 8  # of ten, at the bottom and the top


@dataclass(frozen=True)
class RangeBar:
    """From a tensor's least magnitude up to its peak."""

    shown: TensorRange
    x: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Chart:
    """All that the template needs. `ticks` and `limits` have the height of each label."""

    bars: list[RangeBar]
    ticks: dict[str, float]
    limits: dict[str, float]


def chart(ranges: Sequence[TensorRange]) -> Chart:
    """Of many tensors, it shows the faulty or else the largest one of each stretch."""
    step = math.ceil(len(ranges) / _MAX_BARS)
    stretches = [ranges[start : start + step] for start in range(0, len(ranges), step)]
    bars = []
    for number, stretch in enumerate(stretches):
        shown = max(stretch, key=lambda found: (found.is_faulty, found.peak))
        x = round(100 * (number + 0.5) / len(stretches), 2)
        bars.append(RangeBar(shown, x, _height(shown.peak), _height(shown.least)))
    ticks = {f"1e{power}" if power else "1": _height(10.0**power) for power in range(-8, _MAX_POWER + 1, 4)}
    limits = {"overflow": _height(LARGEST), "digits lost": _height(SMALLEST_NORMAL), "zero": _height(SMALLEST)}
    return Chart(bars, ticks, limits)


def _height(magnitude: float) -> float:
    share = (math.log10(magnitude) - _MIN_POWER) / (_MAX_POWER - _MIN_POWER)
    return round(100 - 100 * min(max(share, 0), 1), 1)
