"""Times variants against each other, and says which differences are more than noise."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

K = TypeVar("K")

ROUNDS = 5
_SECONDS_A_ROUND = 0.2
_FEWEST_RUNS, _MAX_RUNS = 3, 50  # in a round
_MIN_GAIN = 0.03
_MAX_SPREAD = 0.5  # beyond it, a difference that matters could hide between the rounds


@dataclass(frozen=True)
class Timing:
    """How long one variant takes."""

    rounds: tuple[float, ...]
    """The median seconds of a run in each round."""

    @property
    def median(self) -> float:
        """Of the rounds."""
        return statistics.median(self.rounds)

    @property
    def milliseconds(self) -> float:
        """The median, as reports give it."""
        return round(1000 * self.median, 4)

    @property
    def each_round(self) -> list[float]:
        """In milliseconds, without the rounds in which it did not run."""
        return [round(1000 * seconds, 4) for seconds in self.rounds if seconds < math.inf]

    @property
    def is_finite(self) -> bool:
        """Whether it ran in every round."""
        return max(self.rounds) < math.inf

    @property
    def spread(self) -> float:
        """From the quickest round to the slowest, as a share of the median."""
        return (max(self.rounds) - min(self.rounds)) / self.median

    def beats(self, other: "Timing") -> bool:
        """Its slowest round must be quicker than the other's quickest: by chance, once in 252 times."""
        return max(self.rounds) < min(other.rounds) and self.median < (1 - _MIN_GAIN) * other.median

    def is_too_noisy_beside(self, other: "Timing") -> bool:
        """Whether neither beats the other, and the rounds differ too much to call the two equal."""
        is_decided = self.beats(other) or other.beats(self) or not (self.is_finite and other.is_finite)
        return not is_decided and max(self.spread, other.spread) > _MAX_SPREAD


def race(rivals: Mapping[K, Variant], sample: Sample, progress: Callable[[str], None]) -> dict[K, Timing]:
    """One at a time and by turns, so that a busy moment of the machine falls on all alike."""

    def median_seconds(rival: Variant, count: int) -> float:
        _, *timed = runs = [Sample(sample.name, sample.values) for _ in range(1 + count)]  # the first allocates
        seconds = rival.runtime.run_afresh(rival.model.source or rival.model, runs, rival.options).seconds
        return statistics.median(seconds.get(run, math.inf) for run in timed)

    order = list(rivals)
    runs_that_fit = _SECONDS_A_ROUND / median_seconds(rivals[order[0]], 1)
    count = int(min(max(runs_that_fit, _FEWEST_RUNS), _MAX_RUNS))
    rounds: dict[K, list[float]] = {key: [] for key in rivals}
    for number in range(1, ROUNDS + 1):
        progress(f"timing {len(order)} ways to run it, round {number} of {ROUNDS}")
        for key in order:
            rounds[key].append(median_seconds(rivals[key], count))
        order.reverse()
    return {key: Timing(tuple(seconds)) for key, seconds in rounds.items()}
