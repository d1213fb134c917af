"""Measures several ways to run a model, and decides which differences are more than measurement noise.

The measurement has several rounds. In each round, every variant is loaded in a new process and run for a moment.
"""

import hashlib
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from ortcheck.config.settings import cores
from ortcheck.runtime.trial import Benchmark, Sample
from ortcheck.tuning_results import Goal
from ortcheck.variants.variant import Variant

K = TypeVar("K")

ROUNDS = 5  # of two equally fast variants, a given one has the five fastest rounds by chance only once in 252 times
_SECONDS_PER_ROUND = 0.2  # the target run time of each variant in a round; longer is steadier, but slows the check
_MIN_RUNS, _MAX_RUNS = 5, 1000  # per round and concurrent request: enough for a slow model, and a cap for a fast one
_PROBE_SECONDS = 0.1  # how long the cores are occupied to see whether anything else wants them
_MIN_FREE_SHARE = 0.8  # one other busy process on two cores leaves a share of two thirds
_MIN_GAIN = 0.03  # a speedup of under 3% is treated as a tie
_MAX_SPREAD = 0.5  # if the rounds vary by more than this fraction of their median, noise could hide a real difference


@dataclass(frozen=True)
class Timing:
    """One figure of one variant in each round, where lower is better: a time in seconds, or a size in bytes."""

    rounds: tuple[float, ...]
    """Infinite for a round in which the model failed to run."""

    @property
    def median(self) -> float:
        """The median over the rounds."""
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


@dataclass
class Rounds:
    """The benchmarks of one variant, one for each round."""

    benchmarks: list[Benchmark | None] = field(default_factory=list)
    """None for a round in which the model failed to run."""
    was_busy: bool = False
    """True if other processes were using the CPU during most rounds."""

    def figure(self, read: Callable[[Benchmark], float]) -> Timing:
        """Collect one figure from each round's benchmark."""
        return Timing(tuple(read(one) if one else math.inf for one in self.benchmarks))

    def timing(self, goal: Goal) -> Timing:
        """Return the figure that a goal minimizes."""
        return self.figure(_FIGURES[goal])


_FIGURES: dict[Goal, Callable[[Benchmark], float]] = {
    Goal.LATENCY: lambda one: statistics.median(one.latencies),
    Goal.THROUGHPUT: lambda one: 1 / one.runs_per_second,
    Goal.MEMORY: lambda one: one.peak_bytes or math.inf,
    Goal.STARTUP: lambda one: one.load + one.first_run,
}


def race(
    variants: Mapping[K, Variant], samples: Sequence[Sample], progress: Callable[[str], None], concurrency: int = 1
) -> dict[K, Rounds]:
    """Benchmark each of `variants` on the samples, with `concurrency` requests at once. The keys stay the same.

    The variants run one at a time and take turns, in reverse order every other round, so that a temporary load on the
    machine affects all of them alike. `progress` is called with a status line before each round.
    """

    def benchmark(variant: Variant, passes: int) -> Benchmark | None:
        model = variant.model.source or variant.model
        return variant.runtime.benchmark(model, samples, variant.options, passes, concurrency)

    def passes_that_fit(variant: Variant) -> int:
        pilot = benchmark(variant, math.ceil(concurrency / len(samples)))
        runs = _SECONDS_PER_ROUND * pilot.runs_per_second if pilot else 0
        return math.ceil(min(max(runs, _MIN_RUNS * concurrency), _MAX_RUNS * concurrency) / len(samples))

    order = list(variants)
    # Each variant gets its own count, because one that folds no constants can be a thousand times slower.
    passes = {key: passes_that_fit(variant) for key, variant in variants.items()}
    benchmarks: dict[K, list[Benchmark | None]] = {key: [] for key in variants}
    free_shares = []
    for number in range(1, ROUNDS + 1):
        progress(f"timing {len(order)} ways to run the model, round {number} of {ROUNDS}")
        free_shares.append(free_share_of_cpu())
        for key in order:
            benchmarks[key].append(benchmark(variants[key], passes[key]))
        order.reverse()
    was_busy = statistics.median(free_shares) < _MIN_FREE_SHARE
    return {key: Rounds(results, was_busy) for key, results in benchmarks.items()}


def free_share_of_cpu() -> float:
    """Occupy every core for a moment, and return the share of that time which this process really got.

    Unlike the load average, this also notices a container's CPU quota, and ignores load on other cores.
    """
    block = bytes(1 << 18)

    def occupy(_: int) -> float:
        start, start_on_cpu = time.perf_counter(), time.thread_time()
        while time.perf_counter() - start < _PROBE_SECONDS:
            hashlib.sha256(block)  # releases the GIL
        return (time.thread_time() - start_on_cpu) / (time.perf_counter() - start)

    with ThreadPoolExecutor(cores()) as threads:
        return statistics.mean(threads.map(occupy, range(cores())))
