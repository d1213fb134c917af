"""Runs each level against the unoptimized model, and proposes edits and session options for its faults."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ortcheck.checks import faults
from ortcheck.checks.base import Check
from ortcheck.checks.baseline import CrossCheck, cross_check
from ortcheck.checks.levels import coverage, findings, remedies
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.compare.regions.branches import branches_not_taken
from ortcheck.errors import UncheckedError
from ortcheck.isolate.search import Search, find_faults
from ortcheck.repair import folding
from ortcheck.repair.fewest import EditPlan, fewest_edits
from ortcheck.results import Finding, Fix, Severity, Stage
from ortcheck.runtime.startup import require_provider

_NO_BASELINE = (
    "The optimizers could not be judged after a node at which the unoptimized run may be wrong, "
    "so no fix is offered for them."
)


class LevelsCheck(Check):
    """Does optimization change what the model computes?"""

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


def _beyond_limits(earlier: Results) -> list[Finding]:
    """List what other checks found wrong with the shipped options only. An optimizer is behind that."""
    return [found for result in earlier.all for found in result.findings if found.stage is Stage.SESSION]


def _search(task: Task, earlier: Results) -> CrossCheck:
    task.progress("running each optimization level")
    allows_trade_offs = not any(found.severity is Severity.ERROR for found in _beyond_limits(earlier))
    policy = replace(task.policy, allows_trade_offs=allows_trade_offs)
    comparisons = task.comparison(task.as_shipped, task.samples).against_each(task.sessions)
    return cross_check(find_faults(comparisons, policy, task.progress, task.unrepeatable), earlier)


def _with_folded_constants(task: Task, checked: CrossCheck, earlier: Results) -> CheckResult | None:
    """Judge the levels again, against a baseline whose kernels get stored constants. That model is the remedy too."""
    model = folding.folded(task.runtime, task.model, task.samples[0], checked.operators_to_fold)
    if model is None:
        return None
    corrected = task.on(model)
    again = _search(corrected, earlier)
    result = _result(corrected, replace(again, findings=checked.findings), earlier, may_repair=False)
    edit = f"stored the constant operands of {', '.join(sorted(checked.operators_to_fold))}"
    edits = [edit, "expanded the calls of the model's functions"] if task.model.proto.functions else [edit]
    remedy = Remedy(model, description=Fix(edits=edits), changes_results=True)
    return replace(result, corrected=corrected, remedies=lambda: [remedy])


def _result(task: Task, checked: CrossCheck, earlier: Results, *, may_repair: bool) -> CheckResult:
    search = checked.search
    may_repair = may_repair and bool(search.errors) and not task.settings.no_fix
    plan, notes = None, []
    if may_repair:
        task.progress("searching for a repair")
        try:
            plan = _plan(task, search)
        except UncheckedError as error:
            plan, notes = EditPlan(), [f"The search for a repair stopped early: {error}"]

    result = faults.result_of(task, search, Stage.SESSION, plan)
    has_fault = any(not fault.is_trade_off for fault in search.errors)
    result = replace(
        result,
        findings=[*checked.findings, *result.findings, *findings.of_narrow_provider(search)],
        unchecked=result.unchecked or findings.why_no_evidence(task.sampling, search.comparison.samples),
        remedies=partial(_remedies, task, search, plan) if plan else tuple,
        notes=[*findings.notes_on_task(task), *checked.notes, *notes, *result.notes],
        sound_options=search.repaired(search.comparison.candidate).options,
        has_blank_baseline=checked.has_blank_baseline,
        explained=_beyond_limits(earlier) if has_fault else (),
    )
    result = result if task.is_proof else _with_coverage(task, search, result)
    if not checked.is_baseline_unsound:
        return result
    levels = {level: state for level, state in result.levels.items() if state != "ok"}
    return replace(result, levels=levels, notes=[*result.notes, _NO_BASELINE])


def _plan(task: Task, search: Search) -> EditPlan:
    """A user who gives `--session` asks about options, so the model is edited only if it has other edits already."""
    is_about_options = task.shipped is not None and task.model is task.subject.model
    if is_about_options or not search.comparison.samples:
        return EditPlan()
    return fewest_edits(search)


def _remedies(task: Task, search: Search, plan: EditPlan) -> Iterator[Remedy]:
    if plan.model:
        yield remedies.of_edits(task, search, plan)
    if search.comparison.samples:
        yield from remedies.of_options(search)


def _with_coverage(task: Task, search: Search, result: CheckResult) -> CheckResult:
    untested = []
    with contextlib.suppress(UncheckedError):  # no verdict rests on it
        inlined = search.judgements[-1].baseline.graph or search.model
        untested = branches_not_taken(task.runtime, search.model, inlined, search.comparison.samples)
    return replace(result, levels=findings.level_states(search), coverage=coverage.of_search(search, untested))
