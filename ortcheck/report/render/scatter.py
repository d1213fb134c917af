"""Compute the plot of each tuning candidate's latency against its throughput or memory. Positions are percentages."""

from dataclasses import dataclass
from statistics import median

from ortcheck.report.render import tuning, words
from ortcheck.tuning_results import Candidate, Goal, Tuning

_MARGIN = 1.1  # each axis extends this far past its largest value
_TICKS = (0, 50, 100)


@dataclass(frozen=True)
class Scatter:
    """A dot for each measured candidate, and the labels of both axes by their positions."""

    title: str
    dots: list[tuple[Candidate, float, float]]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def scatter(tuned: Tuning) -> Scatter | None:
    """Plot the median latency against the figure that goes with the goal. Return None if nothing was measured."""
    title, values = "Runs per second", [candidate.runs_per_second for candidate in tuned.candidates]
    if tuned.goal is Goal.STARTUP:
        title, values = "Milliseconds to the first answer", [tuning.startup(one) for one in tuned.candidates]
    elif tuned.goal is Goal.MEMORY or tuned.concurrency == 1:  # one request at a time makes throughput 1 / latency
        title, values = "Peak memory in MB", [candidate.peak_megabytes for candidate in tuned.candidates]
    points = []
    for candidate, value in zip(tuned.candidates, values, strict=True):
        if value and candidate.milliseconds:
            points.append((candidate, median(candidate.milliseconds), value))
    if not points:
        return None
    width = _MARGIN * max(x for _, x, _ in points)
    height = _MARGIN * max(y for _, _, y in points)
    dots = [(candidate, round(100 * x / width, 1), round(100 - 100 * y / height, 1)) for candidate, x, y in points]
    x_ticks = {float(tick): words.number(width * tick / 100) for tick in _TICKS}
    y_ticks = {100.0 - tick: words.number(height * tick / 100) for tick in _TICKS}
    return Scatter(f"{title}, against the median latency in ms", dots, x_ticks, y_ticks)
