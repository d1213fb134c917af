"""Compute the chart of each tensor's value range against the limits of float16. Positions are percentages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.graph.float16_limits import LARGEST, SMALLEST, SMALLEST_NORMAL
from ortcheck.results import TensorRange

_MAX_BARS = 240
_MIN_POWER, _MAX_POWER = -10, 8  # of ten, at the bottom and the top


@dataclass(frozen=True)
class RangeBar:
    """A vertical bar from a tensor's smallest to its largest absolute value."""

    shown: TensorRange
    x: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Chart:
    """The bars and labels of the range chart. `ticks` and `limits` map each label to its height."""

    bars: list[RangeBar]
    ticks: dict[str, float]
    limits: dict[str, float]


def chart(ranges: Sequence[TensorRange]) -> Chart:
    """Compute the range chart.

    With too many tensors to draw, each bar stands for a group of consecutive ones, and shows the faulty or largest.
    """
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
