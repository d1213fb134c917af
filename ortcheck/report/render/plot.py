"""Places each region's error and noise on a logarithmic axis. Positions are percentages, so that any width fits."""

import math
from dataclasses import dataclass

from ortcheck.results import Point, Profile

_EXACT, _LOWEST, _HIGHEST, _MISMATCH = 94, 84, 14, 5  # from the top
_LEAST_POWER, _MOST_POWER = -8, 0


@dataclass(frozen=True)
class Mark:
    point: Point
    x: float
    error_y: float
    noise_y: float


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    ticks: dict[str, float]
    width: float
    """Of the bar that shows one region's noise."""
    worst: Mark | None


def plot(profile: Profile) -> Plot:
    marks = [
        Mark(point, round(100 * (point.place + 0.5) / profile.regions, 2), _height(point.error), _height(point.noise))
        for point in profile.points
    ]
    ticks = {"exact": _height(0)} | {
        f"1e{power}": _height(10.0**power) for power in range(_LEAST_POWER, _MOST_POWER, 2)
    }
    ticks |= {"≥ 1": _height(1)} | ({"other": _MISMATCH} if any(math.isinf(m.point.error) for m in marks) else {})
    worst = max((mark for mark in marks if mark.point.is_wrong), key=lambda mark: mark.point.error, default=None)
    return Plot(marks, ticks, round(100 / len(marks), 2), worst)


def _height(error: float) -> float:
    if not error or not math.isfinite(error):
        return _MISMATCH if error else _EXACT
    share = (math.log10(error) - _LEAST_POWER) / (_MOST_POWER - _LEAST_POWER)
    return round(_LOWEST + (_HIGHEST - _LOWEST) * min(max(share, 0), 1), 1)
