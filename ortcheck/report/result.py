"""Builds the `Result` of one check, and writes the reproducers and `session.json` that it refers to."""

from dataclasses import replace
from pathlib import Path

from ortcheck.compare.largest import largest_difference
from ortcheck.errors import UnsupportedError
from ortcheck.repair.edits import edited
from ortcheck.report import bug_report, coverage, figures, findings, fixes, float16, fusions, reference
from ortcheck.report.checked import Checked, StageCheck
from ortcheck.results import Finding, OutputDifference, Result, Severity, Stage, Verdict


def build_result(checked: Checked, folder: Path) -> Result:
    """It runs no model."""
    subject = checked.subject
    defects = _defects(checked)
    found = [finding for finding in defects if finding.severity is Severity.ERROR]
    for stage in checked.stages:
        found += _faults(stage, checked, folder, first_number=len(found) + 1)
    found += [finding for finding in defects if finding.severity is Severity.WARNING]
    found += reference.findings(checked.reference)
    found += _as_shipped(checked)
    found += fusions.findings(checked.fusions)
    found += float16.findings(checked.float16)
    reason = _why_unchecked(checked)
    tools = [*(stage.tool for stage in checked.stages), float16.run(checked.float16)]
    notes = checked.notes + checked.reference.notes + [note for stage in checked.stages for note in stage.notes]
    offered = [
        reference.fix(checked.reference),
        checked.defect_fix,
        checked.fusions.fix,
        *(fixes.of_stage(stage, subject, folder) for stage in checked.stages),
        float16.fix(checked.float16),
    ]
    result = Result(
        model=str(subject.path),
        sha256=subject.sha256,
        runtime=subject.runtime,
        verdict=_verdict(found, reason),
        reason=reason,
        lacks=checked.stopped.lack if isinstance(checked.stopped, UnsupportedError) else None,
        findings=found,
        fixes=[fix for fix in offered if fix],
        tools=[tool for tool in tools if tool],
        notes=notes + checked.fusions.notes + float16.notes(checked.float16),
        profiles=[profile for stage in checked.stages if stage.search for profile in figures.profile(stage.search)],
        differences=_differences(checked),
        layers=reference.layers(checked.reference),
    )
    for stage in checked.stages:
        if stage.stage is Stage.SESSION and stage.search:
            tested = coverage.of_search(stage.search, stage.branches_not_taken)
            tested = replace(tested, patterns=fusions.patterns(checked.fusions), placement=stage.placement)
            result = replace(result, levels=findings.level_states(stage.search), coverage=tested)
    return result


def _verdict(found: list[Finding], why_unchecked: str | None) -> Verdict:
    """An error that was seen stands, whatever else went unchecked."""
    stages = {finding.stage for finding in found if finding.severity is Severity.ERROR}
    if Stage.MODEL in stages:
        return Verdict.BROKEN
    if stages:
        return Verdict.FAULT
    return Verdict.UNCHECKED if why_unchecked else Verdict.PASS


def _why_unchecked(checked: Checked) -> str | None:
    """What kept the levels unchecked mostly did the same to all that follows."""
    if checked.stopped:
        return str(checked.stopped)
    reasons = {stage.stage: stage.unchecked for stage in checked.stages}
    reasons |= {Stage.FLOAT16: checked.float16.unchecked, Stage.FUSION: checked.fusions.unchecked}
    reasons[Stage.REFERENCE] = checked.reference.unchecked
    return reasons.get(Stage.SESSION) or " ".join(filter(None, reasons.values())) or None


def _differences(checked: Checked) -> list[OutputDifference]:
    """A tool's entry bears its name."""
    figures_of_stages = []
    for stage in checked.stages:
        against = "unoptimized" if stage.stage is Stage.SESSION else str(stage.stage)
        figures_of_stages.append(largest_difference(against, stage.search.judgements) if stage.search else None)
    found = [checked.reference.held.figure, checked.expected.figure, *figures_of_stages, checked.float16.figure]
    return [figure for figure in found if figure]


def _as_shipped(checked: Checked) -> list[Finding]:
    """A fault of an optimizer has its own finding, which says more."""
    searches = [stage.search for stage in checked.stages if stage.stage is Stage.SESSION and stage.search]
    if any(not fault.is_trade_off for search in searches for fault in search.errors):
        return []
    held = (checked.expected, checked.reference.held)
    return [finding for one in held for finding in (one.only_as_shipped, one.warning) if finding]


def _defects(checked: Checked) -> list[Finding]:
    if checked.diagnosis is None:
        return []
    model = checked.subject.model
    repaired = edited(model, checked.diagnosis.edits) if checked.defect_fix else None
    found = []
    for finding in checked.diagnosis.findings:
        drawings = figures.of_defect(finding, model, repaired) if finding.severity is Severity.ERROR else []
        found.append(replace(finding, drawings=drawings))
    return found


def _faults(stage: StageCheck, checked: Checked, folder: Path, first_number: int) -> list[Finding]:
    rules = stage.repair.plan.rules if stage.repair else {}
    found = []
    for number, (fault, exhibit) in enumerate(stage.exhibits.items(), first_number):
        finding = findings.of_fault(fault, stage.stage, checked.subject.model, rules.get(fault))
        if exhibit and fault.real_values is not None:
            reproducer = f"findings/{number}"
            real_values = bug_report.write(folder / reproducer, fault, exhibit, finding)
            finding = replace(finding, reproducer=reproducer, real_values=real_values)
        if exhibit:
            finding = replace(finding, drawings=figures.of_fault(fault, exhibit))
        found.append(finding)
    if stage.search and stage.trades_precision:
        found.append(findings.of_narrow_provider(stage.search))
    return found
