"""Compares each optimization level with the unoptimized model, and proposes edits and session options as fixes."""

import contextlib
from dataclasses import replace
from functools import partial

from ortcheck.checks import faults, remedies
from ortcheck.checks.base import Check
from ortcheck.checks.baseline import CrossCheck, cross_check
from ortcheck.checks.levels import coverage, findings
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.compare.regions.branches import branches_not_taken
from ortcheck.errors import UncheckedError
from ortcheck.isolate.search import Search, find_faults
from ortcheck.repair import folding
from ortcheck.repair.fewest import EditPlan, fewest_edits
from ortcheck.report.findings import of_fault
from ortcheck.results import Finding, Fix, Severity, Stage
from ortcheck.runtime.startup import require_provider

_NO_BASELINE = (
    "The unoptimized model may be wrong at one of its nodes. The optimizers could not be judged after that node, "
    "so no fix is offered for them."
)


class LevelsCheck(Check):
    """The check that graph optimization does not change what the model computes."""

    covers_conversions = True

    def prefetch(self, task: Task) -> None:
        samples = list(task.sampling.drawn.accepted)
        task.run_again()
        *lower, highest = task.sessions
        if samples and highest.is_on_cpu and not task.is_proof:
            task.runtime.map(lambda level: level.run(samples), [highest, *lower])

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        if earlier.errors and not task.sampling.drawn.accepted:
            return None
        task = earlier.corrected(task)
        placement = require_provider(task.runtime, task.model, task.as_shipped.options)
        checked = _search(task, earlier)
        result = _with_folded_constants(task, checked, earlier) if checked.operators_to_fold else None
        if result is None:
            may_repair = not (earlier.is_baseline_wrong or checked.is_baseline_unsound)
            result = _result(task, checked, earlier, may_repair=may_repair)
        return replace(result, coverage=result.coverage and replace(result.coverage, placement=placement))


def _earlier_session_findings(earlier: Results) -> list[Finding]:
    """List the earlier checks' findings that occur only with the shipped options, and so come from an optimizer."""
    session_findings = []
    for result in earlier.all:
        session_findings += [found for found in result.findings if found.stage is Stage.SESSION]
    return session_findings


def _search(task: Task, earlier: Results) -> CrossCheck:
    """Find the faults of every level, and remove those in which the baseline is the wrong side."""
    task.progress("running each optimization level")
    # If the shipped options exceed the limit of `--expected` or `--reference`, a precision trade-off may be the cause.
    allows_trade_offs = not any(found.severity is Severity.ERROR for found in _earlier_session_findings(earlier))
    policy = replace(task.policy, allows_trade_offs=allows_trade_offs)
    comparisons = task.comparison(task.as_shipped, task.samples).against_each(task.sessions)
    return cross_check(find_faults(comparisons, policy, task.progress, task.unrepeatable), earlier)


def _with_folded_constants(task: Task, checked: CrossCheck, earlier: Results) -> CheckResult | None:
    """Check the levels again on a copy of the model in which the inconsistent kernels' constant inputs are folded.

    That copy is also the remedy. Return None if there is nothing to fold.
    """
    model = folding.folded(task.runtime, task.model, task.samples[0], checked.operators_to_fold)
    if model is None:
        return None
    corrected = task.on(model)
    again = _search(corrected, earlier)
    result = _result(corrected, replace(again, findings=checked.findings), earlier, may_repair=False)
    edits = [f"folded the constant inputs of {', '.join(sorted(checked.operators_to_fold))} into initializers"]
    if task.model.proto.functions:
        edits.append("inlined the model's functions")
    remedy = Remedy(model, description=Fix(edits=edits), changes_results=True)
    return replace(result, corrected=corrected, remedies=lambda: [remedy])


def _result(task: Task, checked: CrossCheck, earlier: Results, *, may_repair: bool) -> CheckResult:
    """Build the check's result from a cross-checked search. If `may_repair`, also search for edits that fix it."""
    search = checked.search
    may_repair = may_repair and bool(search.errors) and not task.settings.no_fix
    plan, notes = None, []
    if may_repair:
        task.announce(
            [*checked.findings, *(of_fault(fault, Stage.SESSION, search.model, None) for fault in search.errors)]
        )
        task.progress("searching for a repair")
        try:
            plan = _plan(task, search)
        except UncheckedError as error:
            plan, notes = EditPlan(), [f"The search for a repair stopped early: {error}"]

    result = faults.result_of(task, search, Stage.SESSION, plan)
    has_fault = any(not fault.is_trade_off for fault in search.errors)
    result = replace(
        result,
        findings=[*checked.findings, *result.findings, *findings.of_reduced_precision_provider(search)],
        unchecked=result.unchecked or findings.why_no_evidence(task.sampling, search.comparison.samples),
        remedies=partial(remedies.of_search, task, search, plan) if plan else tuple,
        notes=[*findings.notes_on_task(task), *checked.notes, *notes, *result.notes],
        options_without_faults=search.repaired(search.comparison.candidate).options,
        has_uniform_baseline=checked.has_uniform_baseline,
        explained=_earlier_session_findings(earlier) if has_fault else (),
    )
    if not task.is_proof:
        result = _with_coverage(task, search, result)
    if not checked.is_baseline_unsound:
        return result
    # Agreeing with a baseline that may be wrong does not show that a level is right.
    levels = {level: state for level, state in result.levels.items() if state != "ok"}
    return replace(result, levels=levels, notes=[*result.notes, _NO_BASELINE])


def _plan(task: Task, search: Search) -> EditPlan:
    """Search for the fewest edits of the model that remove the search's errors.

    The plan is empty if there are no samples. It is also empty under `--session`, where the user is asking about
    options, unless the model has other edits already.
    """
    is_about_options = task.shipped is not None and task.model is task.subject.model
    if is_about_options or not search.comparison.samples:
        return EditPlan()
    return fewest_edits(search)


def _with_coverage(task: Task, search: Search, result: CheckResult) -> CheckResult:
    """Return the result with the report's state of each level and its summary of what was tested."""
    untested = []
    with contextlib.suppress(UncheckedError):  # the verdict does not depend on the list of untested branches
        inlined = search.judgements[-1].baseline.graph or search.model
        untested = branches_not_taken(task.runtime, search.model, inlined, search.comparison.samples)
    return replace(result, levels=faults.level_states(search), coverage=coverage.of_search(search, untested))
