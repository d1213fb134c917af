"""The two remedies for an optimizer's fault: edits of the model, and session options."""

from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import Remedy
from ortcheck.checks.task import Task
from ortcheck.compare.judge import compare
from ortcheck.isolate.case import Case
from ortcheck.isolate.search import Search, without_faults
from ortcheck.repair.fewest import EditPlan, binding_samples
from ortcheck.repair.lowered import is_wrong_on_cpu
from ortcheck.results import Fix, Level
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Session


def of_edits(task: Task, search: Search, plan: EditPlan) -> Remedy:
    """Return the model with the planned edits."""
    on_provider = frozenset(tag for fault in search.errors if fault.provider for tag in fault.nodes)

    def is_sound(sample: Sample) -> bool:
        # A node that is hard for a provider may be too hard for the CPU on a new sample. A right fix differs there.
        if not on_provider or sample in search.comparison.samples:
            return True
        return not is_wrong_on_cpu(task.runtime, on_provider, Case(search.model, (sample,)))

    edits = [edit.describe(search.model) for edit in plan.edits]
    return Remedy(plan.model, description=Fix(edits=edits), requirement=same_results(task, search.harmless, is_sound))


def of_options(search: Search) -> list[Remedy]:
    """Return the options of the highest level at which leaving out the culprits is enough, if there is one."""
    candidate = search.comparison.candidate
    assert isinstance(candidate, Session)
    comparison = search.comparison.with_samples(binding_samples(search))
    ascending = [Level.DISABLE, *comparison.runtime.levels]
    # A lower level would bring back what is wrong with the baseline.
    levels = [candidate.level] if search.excused else ascending[: ascending.index(candidate.level) + 1]
    for level in reversed(levels):
        repaired = search.repaired(candidate).at(level)
        mismatches = compare(comparison.against(without_faults(repaired, search.excused)), stop_early=True).mismatches
        if all(mismatch.is_among(search.harmless) for mismatch in mismatches):
            return [Remedy(options=repaired.options)]
    return []
