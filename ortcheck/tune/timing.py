"""Times options against each other, and says which differences are more than noise."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

ROUNDS = 5
_SECONDS_A_ROUND = 0.2
_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]
    """The median seconds of a run in each round."""

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def beats(self, other: "Timing") -> bool:
        """Its slowest round must be quicker than the other's quickest: by chance, once in 252 times."""
        return max(self.rounds) < min(other.rounds) and self.median < (1 - _LEAST_GAIN) * other.median


def race(
    runtime: Runtime, model: Model, sample: Sample, field: Sequence[SessionOptions], progress: Callable[[str], None]
) -> dict[SessionOptions, Timing]:
    """One at a time and by turns, so that a busy moment of the machine falls on all alike."""

    def median(options: SessionOptions, count: int) -> float:
        runs = [Sample(sample.name, sample.values) for _ in range(1 + count)]
        seconds = runtime.run_afresh(model.source or model, runs, options).seconds
        return statistics.median(seconds.get(run, float("inf")) for run in runs[1:])  # the first allocates

    count = int(min(max(_SECONDS_A_ROUND / median(field[0], 1), 3), 50))
    times: dict[SessionOptions, list[float]] = {options: [] for options in field}
    for number in range(ROUNDS):
        progress(f"timing {len(times)} sets of options, round {number + 1} of {ROUNDS}")
        for options in list(times)[:: -1 if number % 2 else 1]:
            times[options].append(median(options, count))
    return {options: Timing(tuple(rounds)) for options, rounds in times.items()}
