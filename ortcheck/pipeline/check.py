"""Checks one model from start to finish, and assembles its `Result`."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.errors import Interrupted, UncheckedError, UnsupportedError
from ortcheck.graph.load import is_ort_format, size_on_disk
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.pipeline import running, verdict
from ortcheck.pipeline.early import EarlyVerdict
from ortcheck.pipeline.fix import Fixes, fix
from ortcheck.pipeline.proof import Draft
from ortcheck.repair import timing
from ortcheck.results import (
    FINDINGS,
    PRIVATE,
    Coverage,
    Finding,
    LayerDamage,
    Level,
    OutputDifference,
    PatternCount,
    Profile,
    Result,
    Severity,
    Verdict,
)

_STOPPED = "The check was stopped with Ctrl-C, so it may have missed further faults, and no fix was written."


def check(task: Task) -> Result:
    """Run every check that applies, write fixes and reproducers to the task's folder, and return the result.

    Ctrl-C raises `Interrupted` with the result so far, if that already has an error.
    """
    early = EarlyVerdict(task.subject, task.progress)
    task = replace(task, announce=early.announce)
    checks = running.select(task)
    try:
        return _check(task, checks, early.finished)
    except KeyboardInterrupt as stop:
        if isinstance(stop, Interrupted) or not early.results.errors:
            raise
        shutil.rmtree(task.folder, ignore_errors=True)  # a fix may be half written
        raise Interrupted([_report(task, checks, early.results, Fixes(notes=[_STOPPED]))]) from None


def _check(task: Task, checks: Sequence[Check], finished: dict[object, CheckResult]) -> Result:
    """Run the checks, adding each result to `finished`, and then find the fixes."""
    used_fresh_sessions = task.runtime.uses_fresh_sessions
    try:
        results = running.run(task, checks, finished)
    except UncheckedError as error:
        if task.runtime.uses_fresh_sessions != used_fresh_sessions:
            return check(task.restarted())
        lacks = error.lack if isinstance(error, UnsupportedError) else None
        return replace(_result(task, [], str(error)), lacks=lacks)
    if task.runtime.uses_fresh_sessions != used_fresh_sessions:
        # The model's results depend on earlier runs, so whatever was measured in shared sessions is void.
        return check(task.restarted())

    can_fix = not (task.settings.no_fix or is_ort_format(task.subject.path))
    fixes = fix(Draft(task, checks, results)) if can_fix and results.errors else Fixes()
    result = _report(task, checks, results, fixes)
    if result.verdict is Verdict.PASS:
        result = replace(result, tested_files=_write_tested(task, results))
    return (
        _with_costs(task, result) if task.settings.shares_reference and not is_ort_format(task.subject.path) else result
    )


def _write_tested(task: Task, results: Results) -> list[str]:
    """Write the converted models that passed to the results folder, and return their file names."""
    files: dict[str, Model] = {}
    for part in results.all:
        files.update(part.files)
    for name, model in files.items():
        save(model, task.folder / name)
    return list(files)


def _with_costs(task: Task, result: Result) -> Result:
    """Return the result with the model's size and run time, which help to choose among several conversions."""
    samples, milliseconds = task.sampling.drawn.usual, None
    with contextlib.suppress(UncheckedError):  # the verdict does not depend on the timing
        milliseconds = timing.milliseconds(task.as_shipped, samples[0]) if samples else None
    return replace(result, milliseconds=milliseconds, size_bytes=size_on_disk(task.subject.path, task.model))


def _result(task: Task, findings: list[Finding], reason: str | None) -> Result:
    """Build a result with only the verdict and the findings. `reason` says why something went unchecked, if it did."""
    subject = task.subject
    decided = verdict.decide(findings, reason)
    notes = task.sampling.given.notes
    return Result(str(subject.path), subject.sha256, subject.runtime, decided, reason, findings=findings, notes=notes)


def _report(task: Task, checks: Sequence[Check], results: Results, fixes: Fixes) -> Result:
    """Combine the checks' results and the fixes into the model's result, and write the reproducers. No model is run."""
    gaps = verdict.gaps(task, checks, results)
    parts = results.all
    result = _result(task, _findings([*parts, *fixes.discovered], task.folder), " ".join(gaps.reasons) or None)
    coverage = next((part.coverage for part in parts if part.coverage), Coverage())

    levels: dict[Level, str] = {}
    notes = list(result.notes)
    patterns: list[PatternCount] = []
    profiles: list[Profile] = []
    differences: list[OutputDifference] = []
    layers: list[LayerDamage] = []
    for part in parts:
        levels.update(part.levels)
        notes += part.notes
        patterns += part.patterns
        profiles += part.profiles
        differences += part.differences
        layers += part.layers
    states = {}
    for check in checks:
        if check.column and (own := results.by_check.get(check)):
            states[check.column] = verdict.state(own.findings, verdict.why_unchecked(task, own))
    return replace(
        result,
        levels=levels,
        checks=states,
        level_costs=next((dict(part.costs) for part in parts if part.costs), {}),
        fixes=fixes.proved,
        targets=[part.target for part in parts if part.target],
        tools=[part.tool for part in parts if part.tool],
        coverage=replace(coverage, patterns=patterns),
        notes=[*notes, *gaps.notes, *fixes.notes],
        profiles=profiles,
        differences=differences,
        layers=layers,
    )


def _findings(parts: Sequence[CheckResult], folder: Path) -> list[Finding]:
    """Write the reproducers into `folder`, and return the findings, errors first, with their reproducers' paths.

    A finding that another check's finding replaces is left out.
    """
    explained: list[Finding] = []
    writers = {}
    for part in parts:
        explained += part.explained
        for finding, writer in part.reproducers:
            writers[id(finding)] = writer
    listed = []
    for part in parts:
        listed += [finding for finding in part.findings if finding not in explained]
    listed.sort(key=lambda finding: finding.severity is Severity.WARNING)

    found = []
    for number, finding in enumerate(listed, 1):
        if write := writers.get(id(finding)):
            # A reproducer is written to the private folder, and moves out if it holds none of the user's values.
            real_values = write(folder / PRIVATE / str(number))
            reproducer = f"{PRIVATE if real_values else FINDINGS}/{number}"
            os.renames(folder / PRIVATE / str(number), folder / reproducer)
            finding = replace(finding, reproducer=reproducer, real_values=real_values)
        found.append(finding)
    return found
