"""The usual requirement on a fix: it must give the same results as the unoptimized model that it was made from."""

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
    """Build the requirement that a fixed model gives the same results as the unoptimized `original`.

    The two models are compared unoptimized. The levels check then compares the fix's optimized runs with its own
    unoptimized run. `harmless` lists mismatches to ignore, because they were seen to change no output. `is_sound`
    selects the samples to compare: those that the baseline gets right.
    """

    def compare_with_original(fixed: Task, options: SessionOptions) -> SampleCoverage:
        unoptimized = session.unoptimized(fixed.runtime, fixed.model)
        comparison = original.comparison(unoptimized, list(filter(is_sound, fixed.samples)))
        candidates = [unoptimized]
        if comparison.tolerance:
            # The edit and the optimization may each stay within the tolerance and together exceed it.
            candidates.append(Session(fixed.runtime, fixed.model, options, is_exact=True))
        judgements = compare_all(comparison.against_each(candidates))
        coverage = SampleCoverage.of(*(_without_harmless(judgement, harmless) for judgement in judgements))
        if fixed.as_shipped.is_on_cpu:
            return coverage
        return replace(coverage, differed={**coverage.differed, **_new_mismatches_on_cpu(comparison, fixed, options)})

    return compare_with_original


def _without_harmless(judgement: Judgement, harmless: Sequence[Mismatch]) -> Judgement:
    """Return the judgement without its harmless mismatches. A sample that had no others counts as agreeing."""
    left = [mismatch for mismatch in judgement.mismatches if not mismatch.is_excused_by(harmless)]
    excused = {found.sample for found in judgement.mismatches} - {found.sample for found in left}
    return replace(judgement, mismatches=left, agreed=[*judgement.agreed, *filter(None, excused)])


def _new_mismatches_on_cpu(comparison: Comparison, fixed: Task, options: SessionOptions) -> dict[Sample, str]:
    """Return the samples that the fixed model gets wrong on the CPU and the original does not, with descriptions.

    A fix for another execution provider must not add a fault on the CPU. It is not responsible for faults that the
    CPU's optimizers already cause in the original.
    """
    on_cpu = SessionOptions(disabled=options.disabled, config=options.config)
    levels = [Session(fixed.runtime, fixed.model, on_cpu).at(level) for level in fixed.runtime.levels]
    found = mismatches_of(compare_all(comparison.against_each(levels)))
    if found:
        original = comparison.baseline.model
        known = mismatches_of(compare_all(comparison.against_each(level.on(original) for level in levels)))

        def is_known(new: Mismatch) -> bool:
            return any(old.level is new.level and old.resembles(new) for old in known)

        found = [new for new in found if not is_known(new)]
    return {mismatch.sample: f"on the CPU, {mismatch}" for mismatch in found if mismatch.sample}
