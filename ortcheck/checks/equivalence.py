"""The usual requirement on a fix: it gives the results of the unoptimized model that it was made from."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ortcheck.checks.result import Requirement, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison, Judgement, mismatches_of
from ortcheck.compare.judge import compare_all
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.session_options import SessionOptions
from ortcheck.runtime.trial import Sample
from ortcheck.variants import session
from ortcheck.variants.session import Session


def same_results(
    original: Task, harmless: Sequence[Mismatch] = (), is_sound: Callable[[Sample], bool] = lambda _: True
) -> Requirement:
    """Build the requirement. The check of the levels then holds the fix against its own unoptimized run.

    `harmless` are differences that were seen to move no output. `is_sound` picks the samples that the baseline gets
    right.
    """

    def compare_with_original(fixed: Task, options: SessionOptions) -> SampleCoverage:
        unoptimized = session.unoptimized(fixed.runtime, fixed.model)
        comparison = original.comparison(unoptimized, list(filter(is_sound, fixed.samples)))
        candidates = [unoptimized]
        if comparison.tolerance:  # two steps within the tolerance may add up to more
            candidates.append(Session(fixed.runtime, fixed.model, options, is_exact=True))
        judgements = compare_all(comparison.against_each(candidates))
        coverage = SampleCoverage.of(*(_without(judgement, harmless) for judgement in judgements))
        if fixed.as_shipped.is_on_cpu:
            return coverage
        return replace(coverage, differed={**coverage.differed, **_new_on_cpu(comparison, fixed, options)})

    return compare_with_original


def _without(judgement: Judgement, harmless: Sequence[Mismatch]) -> Judgement:
    left = [mismatch for mismatch in judgement.mismatches if not mismatch.is_among(harmless)]
    excused = {found.sample for found in judgement.mismatches} - {found.sample for found in left}
    return replace(judgement, mismatches=left, agreed=[*judgement.agreed, *filter(None, excused)])


def _new_on_cpu(comparison: Comparison, fixed: Task, options: SessionOptions) -> dict[Sample, str]:
    """A fix for a provider must add no fault on the CPU. What the CPU's optimizers do to the original is not its."""
    on_cpu = SessionOptions(disabled=options.disabled, config=options.config)
    levels = [Session(fixed.runtime, fixed.model, on_cpu).at(level) for level in fixed.runtime.levels]
    found = mismatches_of(compare_all(comparison.against_each(levels)))
    if found:
        original = comparison.baseline.model
        known = mismatches_of(compare_all(comparison.against_each(level.on(original) for level in levels)))
        found = [new for new in found if not any(old.level is new.level and old.resembles(new) for old in known)]
    return {mismatch.sample: f"on the CPU, {mismatch}" for mismatch in found if mismatch.sample}
