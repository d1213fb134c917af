"""Reports what is wrong with the model before any optimizer touches it, and proposes the rules' edits."""

from dataclasses import replace

from ortcheck.checks.base import Check
from ortcheck.checks.export.defects import Diagnosis, diagnose
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.graph.model import Model
from ortcheck.repair.edits import edited
from ortcheck.report import figures
from ortcheck.results import Finding, Fix, Kind, Severity


class ExportCheck(Check):
    """Does the model load, run where it must, and have right kernels, with optimization off?"""

    is_prerequisite = True
    depends_on_options = False

    def run(self, task: Task, earlier: Results) -> CheckResult:
        diagnosis = diagnose(task.sampling)
        remedy = _remedy(task, diagnosis)
        repaired = remedy.model if remedy else None
        return CheckResult(
            findings=[_with_drawings(finding, task.model, repaired) for finding in diagnosis.findings],
            unchecked=None if diagnosis.is_broken else diagnosis.undecided or _why_size_untried(task),
            remedies=lambda: [remedy] if remedy else [],
            corrected=_corrected(task, diagnosis),
        )


def _remedy(task: Task, diagnosis: Diagnosis) -> Remedy | None:
    if not diagnosis.edits or task.settings.no_fix:
        return None
    return Remedy(
        edited(task.model, diagnosis.edits),
        description=Fix(edits=[edit.describe(task.model) for edit in diagnosis.edits]),
        changes_results=True,
        changes_declarations=any(edit.site.kind is not Kind.VALUES for edit in diagnosis.edits),
    )


def _corrected(task: Task, diagnosis: Diagnosis) -> Task | None:
    """Rewrite the wrong kernels, or an optimizer that avoids one would get the blame."""
    edits = diagnosis.edits_of_wrong_results
    if not edits or not task.sampling.drawn.accepted:
        return None
    corrected = task.on(edited(task.model, edits))
    return None if corrected.sampling.drawn.failure else corrected


def _why_size_untried(task: Task) -> str | None:
    drawn = task.sampling.drawn
    for size in task.sampling.named_sizes:
        if drawn.usual and not any(map(size.is_in, drawn.usual)):
            return f"no sample could be made that runs at {size.option}; give --inputs of that size."
    return None


def _with_drawings(finding: Finding, model: Model, repaired: Model | None) -> Finding:
    if finding.severity is Severity.WARNING:
        return finding
    return replace(finding, drawings=figures.of_defect(finding, model, repaired))
