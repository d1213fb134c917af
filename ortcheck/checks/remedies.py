"""Builds the two kinds of remedy for an optimizer's fault: an edited model, and session options."""

from collections.abc import Iterator

from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import Remedy
from ortcheck.checks.task import Task
from ortcheck.compare.judge import compare
from ortcheck.isolate.case import Case
from ortcheck.isolate.search import Search, without_faults
from ortcheck.repair.fewest import EditPlan, required_samples
from ortcheck.repair.lowered import is_wrong_on_cpu
from ortcheck.results import Fix, Level
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Session


def of_search(task: Task, search: Search, plan: EditPlan) -> Iterator[Remedy]:
    """Yield the edited model, if there is one, and then the session options that avoid the faults."""
    if plan.model:
        yield _of_edits(task, search, plan)
    if search.comparison.samples:
        yield from _of_options(search)


def _of_edits(task: Task, search: Search, plan: EditPlan) -> Remedy:
    """Return the remedy that is the model with the planned edits. It must give the unoptimized original's results."""
    on_provider = frozenset[int]().union(*(fault.nodes for fault in search.errors if fault.provider))

    def is_sound(sample: Sample) -> bool:
        # A node that a provider gets wrong may be wrong on the CPU too, for a new sample. A correct fix differs from
        # the baseline on such a sample, so the sample is left out.
        if not on_provider or sample in search.comparison.samples:
            return True
        return not is_wrong_on_cpu(task.runtime, on_provider, Case(search.model, (sample,)))

    edits = [edit.describe(search.model) for edit in plan.edits]
    return Remedy(plan.model, description=Fix(edits=edits), requirement=same_results(task, search.harmless, is_sound))


def _of_options(search: Search) -> list[Remedy]:
    """Return session options that disable the culprits, at the highest optimization level at which that is enough.

    A config entry of the user's that is a culprit is left out. The list has one remedy, or is empty if no level works.
    """
    candidate = search.comparison.candidate
    assert isinstance(candidate, Session)
    comparison = search.comparison.with_samples(required_samples(search))
    ascending = [Level.DISABLE, *comparison.runtime.levels]
    if search.excused:
        # The baseline is or may be wrong somewhere, and a lower level would bring that error back.
        levels = [candidate.level]
    else:
        levels = ascending[: ascending.index(candidate.level) + 1]
    culprits = {culprit for fault in search.errors for culprit in fault.culprits}
    candidate = candidate.with_settings(setting for setting in candidate.settings() if str(setting) not in culprits)
    for level in reversed(levels):
        repaired = search.repaired(candidate).at(level)
        mismatches = compare(comparison.against(without_faults(repaired, search.excused)), stop_early=True).mismatches
        if all(mismatch.is_excused_by(search.harmless) for mismatch in mismatches):
            return [Remedy(options=repaired.options)]
    return []
