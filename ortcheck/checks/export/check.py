"""Reports what is wrong with the model when optimization is disabled, and proposes the rules' rewrites as a fix."""

from dataclasses import replace

from ortcheck.checks.base import Check
from ortcheck.checks.export.diagnosis import Diagnosis, diagnose
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.config.session_options import DEFAULTS
from ortcheck.graph.model import Model
from ortcheck.repair.edits import edited
from ortcheck.report import figures
from ortcheck.results import Finding, Fix, Kind, Severity


class ExportCheck(Check):
    """The check that the unoptimized model loads, runs on the required inputs and uses no wrong kernel."""

    column = "model"
    is_prerequisite = True
    depends_on_options = False

    def run(self, task: Task, earlier: Results) -> CheckResult:
        diagnosis = diagnose(task.sampling, task.shipped or DEFAULTS)
        remedy = _remedy(task, diagnosis)
        repaired = remedy.model if remedy else None
        findings = [_with_drawings(finding, task.model, repaired) for finding in diagnosis.findings]
        unchecked = None
        if not diagnosis.is_broken:
            unchecked = diagnosis.undecided or _why_size_untried(task)
        return CheckResult(
            findings=findings,
            unchecked=unchecked,
            remedies=lambda: [remedy] if remedy else [],
            corrected=_corrected(task, diagnosis),
        )


def _remedy(task: Task, diagnosis: Diagnosis) -> Remedy | None:
    """Return the model with the diagnosis's edits applied. Return None if there are no edits, or under `--no-fix`."""
    if not diagnosis.edits or task.settings.no_fix:
        return None
    return Remedy(
        edited(task.model, diagnosis.edits),
        description=Fix(edits=[edit.describe(task.model) for edit in diagnosis.edits]),
        changes_results=True,
        changes_declarations=any(edit.site.kind is not Kind.VALUES for edit in diagnosis.edits),
    )


def _corrected(task: Task, diagnosis: Diagnosis) -> Task | None:
    """Return the task with the nodes that give wrong results rewritten, or None if none is or the rewrite fails.

    Later checks use this task as their baseline. Otherwise an optimizer that avoids a wrong kernel would be blamed.
    """
    edits = diagnosis.edits_of_wrong_results
    if not edits or not task.sampling.drawn.accepted:
        return None
    corrected = task.on(edited(task.model, edits))
    return None if corrected.sampling.drawn.failure else corrected


def _why_size_untried(task: Task) -> str | None:
    """Return a message if no sample runs at one of the sizes requested with `--dim` or `--shape`, or else None."""
    drawn = task.sampling.drawn
    for size in task.sampling.named_sizes:
        if drawn.usual and not any(map(size.is_in, drawn.usual)):
            return f"no sample could be generated that runs at {size.option}; give --inputs of that size."
    return None


def _with_drawings(finding: Finding, model: Model, repaired: Model | None) -> Finding:
    """Return an error with drawings of its nodes added. Return a warning unchanged."""
    if finding.severity is Severity.WARNING:
        return finding
    return replace(finding, drawings=figures.of_defect(finding, model, repaired))
