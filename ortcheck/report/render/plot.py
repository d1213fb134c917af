"""Compute the plot of each graph region's error and rounding noise, on a logarithmic axis.

Positions are percentages, so that the plot fits any width.
"""

import math
from dataclasses import dataclass

from ortcheck.results import Point, Profile

# Heights, from the top:
_MISMATCH = 5  # an error that has no size, such as another shape
_HIGHEST = 14
_LOWEST = 84
_EXACT = 94
# The powers of ten at _LOWEST and _HIGHEST:
_MIN_POWER = -8
_MAX_POWER = 0


@dataclass(frozen=True)
class Mark:
    """The position of one region's error dot, and the height of its noise bar."""

    point: Point
    x: float
    error_y: float
    noise_y: float


@dataclass(frozen=True)
class Plot:
    """The marks and axis labels of the error plot. `ticks` maps each label to its height."""

    marks: list[Mark]
    ticks: dict[str, float]
    width: float
    """The width of one region's noise bar."""
    worst: Mark | None


def plot(profile: Profile) -> Plot:
    """Compute the positions for a profile, which must have at least one point."""
    marks = []
    for point in profile.points:
        x = round(100 * (point.place + 0.5) / profile.regions, 2)
        marks.append(Mark(point, x, _height(point.error), _height(point.noise)))

    ticks = {"exact": _height(0)}
    for power in range(_MIN_POWER, _MAX_POWER, 2):
        ticks[f"1e{power}"] = _height(10.0**power)
    ticks["≥ 1"] = _height(1)
    if any(math.isinf(point.error) for point in profile.points):
        ticks["other"] = _MISMATCH

    wrong = [mark for mark in marks if mark.point.is_wrong]
    worst = max(wrong, key=lambda mark: mark.point.error, default=None)
    return Plot(marks, ticks, round(100 / len(marks), 2), worst)


def _height(error: float) -> float:
    if error == 0:
        return _EXACT
    if not math.isfinite(error):
        return _MISMATCH
    share = (math.log10(error) - _MIN_POWER) / (_MAX_POWER - _MIN_POWER)
    share = min(max(share, 0), 1)
    return round(_LOWEST + (_HIGHEST - _LOWEST) * share, 1)
