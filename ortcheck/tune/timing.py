"""Times options against each other, and says which differences are more than noise."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

ROUNDS = 5
_SECONDS_A_ROUND = 0.2
_FEWEST_RUNS, _MOST_RUNS = 3, 50  # in a round
_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Timing:
    """How long one set of options takes."""

    rounds: tuple[float, ...]
    """The median seconds of a run in each round."""

    @property
    def median(self) -> float:
        """Of the rounds."""
        return statistics.median(self.rounds)

    def beats(self, other: "Timing") -> bool:
        """Its slowest round must be quicker than the other's quickest: by chance, once in 252 times."""
        return max(self.rounds) < min(other.rounds) and self.median < (1 - _LEAST_GAIN) * other.median


def race(
    runtime: Runtime, model: Model, sample: Sample, rivals: Sequence[SessionOptions], progress: Callable[[str], None]
) -> dict[SessionOptions, Timing]:
    """One at a time and by turns, so that a busy moment of the machine falls on all alike."""

    def median_seconds(options: SessionOptions, count: int) -> float:
        _, *timed = runs = [Sample(sample.name, sample.values) for _ in range(1 + count)]  # the first allocates
        seconds = runtime.run_afresh(model.source or model, runs, options).seconds
        return statistics.median(seconds.get(run, math.inf) for run in timed)

    runs_that_fit = _SECONDS_A_ROUND / median_seconds(rivals[0], 1)
    count = int(min(max(runs_that_fit, _FEWEST_RUNS), _MOST_RUNS))
    rounds: dict[SessionOptions, list[float]] = {options: [] for options in rivals}
    order = list(rounds)
    for number in range(1, ROUNDS + 1):
        progress(f"timing {len(order)} sets of options, round {number} of {ROUNDS}")
        for options in order:
            rounds[options].append(median_seconds(options, count))
        order.reverse()
    return {options: Timing(tuple(seconds)) for options, seconds in rounds.items()}
