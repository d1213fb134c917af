"""Measures the latency of fixes and of the original model."""

from collections.abc import Mapping
from dataclasses import replace

from ortcheck.config.session_options import SessionOptions
from ortcheck.results import Cost, Level
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

# The fastest of this many runs is reported, which discards warm-up and interruptions at little cost.
_TIMED_RUNS = 7


def of_fixes(original: Variant, fixes: Mapping[str, Variant], sample: Sample) -> dict[str, float]:
    """Return the latency in milliseconds of each fix and of the original model, by name.

    The original is listed as `default`, or as `unoptimized` if it only runs with optimization disabled. Anything that
    fails to run is left out.
    """
    options = SessionOptions(original.level, provider=original.options.provider)
    if original.run([sample]).outputs(sample):
        variants = {"default": replace(original, options=options)}
    else:
        variants = {"unoptimized": replace(original, options=replace(options, level=Level.DISABLE))}
    variants |= fixes
    times = {name: milliseconds(variant, sample) for name, variant in variants.items()}
    return {name: time for name, time in times.items() if time is not None}


def milliseconds(variant: Variant, sample: Sample) -> float | None:
    """Return the time in milliseconds of the fastest of several runs of a sample, or None if the model does not run."""
    return measure(variant, sample, _TIMED_RUNS)[0]


def measure(variant: Variant, sample: Sample, runs: int) -> tuple[float | None, Cost | None]:
    """Return the time in milliseconds of the fastest of several runs, and the session's load time and peak memory.

    Both are None if the model does not run.
    """
    repeats = [Sample(sample.name, sample.values) for _ in range(runs)]
    outcome = variant.runtime.run_uncached(variant.model, repeats, variant.options)
    if not outcome.seconds:
        return None, None
    return round(1000 * min(outcome.seconds.values()), 3), outcome.cost
