"""Times several ways to run a model, and decides which differences in speed are more than measurement noise.

The timing has several rounds. In each round, every variant is loaded in a new process and run a few times.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

K = TypeVar("K")

ROUNDS = 5  # of two equally fast variants, a given one has the five fastest rounds by chance only once in 252 times
_SECONDS_PER_ROUND = 0.2  # the target run time of each variant in a round; longer is steadier, but slows the check
_MIN_RUNS, _MAX_RUNS = 3, 50  # per round: enough for a median on a slow model, and a cap for a very fast one
_MIN_GAIN = 0.03  # a speedup of under 3% is treated as a tie
_MAX_SPREAD = 0.5  # if the rounds vary by more than this fraction of their median, noise could hide a real difference


@dataclass(frozen=True)
class Timing:
    """The measured run times of one variant."""

    rounds: tuple[float, ...]
    """The median run time of each round, in seconds. Infinite for a round in which the model failed to run."""

    @property
    def median(self) -> float:
        """The median of the rounds' run times, in seconds."""
        return statistics.median(self.rounds)

    @property
    def milliseconds(self) -> float:
        """The median run time in milliseconds, rounded for reports."""
        return round(1000 * self.median, 4)

    @property
    def each_round(self) -> list[float]:
        """The run time of each round in milliseconds, without the rounds in which the model failed to run."""
        return [round(1000 * seconds, 4) for seconds in self.rounds if seconds < math.inf]

    @property
    def is_finite(self) -> bool:
        """Whether the model ran successfully in every round."""
        return max(self.rounds) < math.inf

    @property
    def spread(self) -> float:
        """The difference between the slowest and the fastest round, as a fraction of the median."""
        return (max(self.rounds) - min(self.rounds)) / self.median

    def beats(self, other: "Timing") -> bool:
        """Return True if this timing is clearly faster than `other`.

        Its slowest round must be faster than the other's fastest round, and its median must be lower by more than
        `_MIN_GAIN`.
        """
        return max(self.rounds) < min(other.rounds) and self.median < (1 - _MIN_GAIN) * other.median

    def is_too_noisy_beside(self, other: "Timing") -> bool:
        """Return True if neither timing is clearly faster, and the rounds vary too much to call them equally fast."""
        is_decided = self.beats(other) or other.beats(self) or not (self.is_finite and other.is_finite)
        return not is_decided and max(self.spread, other.spread) > _MAX_SPREAD


def race(variants: Mapping[K, Variant], sample: Sample, progress: Callable[[str], None]) -> dict[K, Timing]:
    """Time each of `variants` on `sample`, and return their timings under the same keys.

    The variants run one at a time and take turns, in reverse order every other round, so that a temporary load on the
    machine affects all of them alike. `progress` is called with a status line before each round.
    """

    def median_seconds(variant: Variant, count: int) -> float:
        runs = [Sample(sample.name, sample.values) for _ in range(1 + count)]
        timed = runs[1:]  # the first run is a warm-up, which allocates memory
        seconds = variant.runtime.run_uncached(variant.model.source or variant.model, runs, variant.options).seconds
        return statistics.median(seconds.get(run, math.inf) for run in timed)

    order = list(variants)
    runs_that_fit = _SECONDS_PER_ROUND / median_seconds(variants[order[0]], 1)
    count = int(min(max(runs_that_fit, _MIN_RUNS), _MAX_RUNS))
    rounds: dict[K, list[float]] = {key: [] for key in variants}
    for number in range(1, ROUNDS + 1):
        progress(f"timing {len(order)} ways to run the model, round {number} of {ROUNDS}")
        for key in order:
            rounds[key].append(median_seconds(variants[key], count))
        order.reverse()
    return {key: Timing(tuple(seconds)) for key, seconds in rounds.items()}
