"""One check of one model, from its samples to its `Result`."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.errors import UncheckedError, UnsupportedError
from ortcheck.graph.load import size_on_disk
from ortcheck.graph.save import save
from ortcheck.pipeline import running, verdict
from ortcheck.pipeline.fix import Fixes, fix
from ortcheck.pipeline.proof import Draft
from ortcheck.repair import timing
from ortcheck.results import FINDINGS, PRIVATE, Coverage, Finding, Result, Severity, Verdict


def check(task: Task) -> Result:
    """Run every check that applies, reach the verdict, and write the fixes and reproducers to the task's folder."""
    checks = running.select(task)
    try:
        results = running.run(task, checks)
    except UncheckedError as error:
        lacks = error.lack if isinstance(error, UnsupportedError) else None
        return replace(_result(task, [], str(error)), lacks=lacks)

    fixes = fix(Draft(task, checks, results)) if results.errors and not task.settings.no_fix else Fixes()
    result = _report(task, checks, results, fixes)
    if result.verdict is Verdict.PASS:
        result = replace(result, tested_files=_write_tested(task, results))
    return _with_costs(task, result) if task.settings.is_one_of_several else result


def _write_tested(task: Task, results: Results) -> list[str]:
    files = {name: model for part in results.all for name, model in part.files.items()}
    for name, model in files.items():
        save(model, task.folder / name)
    return list(files)


def _with_costs(task: Task, result: Result) -> Result:
    """Add the size and the speed, by which the user chooses among several conversions of one model."""
    samples, milliseconds = task.sampling.drawn.usual, None
    with contextlib.suppress(UncheckedError):  # no verdict rests on it
        milliseconds = timing.milliseconds(task.as_shipped, samples[0]) if samples else None
    return replace(result, milliseconds=milliseconds, size_bytes=size_on_disk(task.subject.path, task.model))


def _result(task: Task, findings: list[Finding], reason: str | None) -> Result:
    subject = task.subject
    decided = verdict.decide(findings, reason)
    notes = task.sampling.given.notes
    return Result(str(subject.path), subject.sha256, subject.runtime, decided, reason, findings=findings, notes=notes)


def _report(task: Task, checks: Sequence[Check], results: Results, fixes: Fixes) -> Result:
    """Put the sections of all checks together. Nothing is run any more."""
    gaps = verdict.gaps(task, checks, results)
    parts = results.all
    result = _result(task, _findings([*parts, *fixes.discovered], task.folder), " ".join(gaps.reasons) or None)
    coverage = next((part.coverage for part in parts if part.coverage), Coverage())
    return replace(
        result,
        levels={level: state for part in parts for level, state in part.levels.items()},
        fixes=fixes.proved,
        tools=[part.tool for part in parts if part.tool],
        coverage=replace(coverage, patterns=[pattern for part in parts for pattern in part.patterns]),
        notes=[*result.notes, *(note for part in parts for note in part.notes), *gaps.notes, *fixes.notes],
        profiles=[profile for part in parts for profile in part.profiles],
        differences=[difference for part in parts for difference in part.differences],
        layers=[layer for part in parts for layer in part.layers],
    )


def _findings(parts: Sequence[CheckResult], folder: Path) -> list[Finding]:
    """List the findings, errors first, and write their reproducers."""
    explained = [finding for part in parts for finding in part.explained]
    writers = {id(finding): write for part in parts for finding, write in part.reproducers}
    listed = [finding for part in parts for finding in part.findings if finding not in explained]
    found = []
    for number, finding in enumerate(sorted(listed, key=lambda finding: finding.severity is Severity.WARNING), 1):
        if write := writers.get(id(finding)):
            real_values = write(folder / PRIVATE / str(number))
            reproducer = f"{PRIVATE if real_values else FINDINGS}/{number}"
            os.renames(folder / PRIVATE / str(number), folder / reproducer)
            finding = replace(finding, reproducer=reproducer, real_values=real_values)
        found.append(finding)
    return found
