"""The list of checks, and the loop that runs them on one model."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ortcheck.checks.base import Check
from ortcheck.checks.expected.check import ExpectedCheck
from ortcheck.checks.export.check import ExportCheck
from ortcheck.checks.float16.check import Float16Check
from ortcheck.checks.fusions.check import FusionsCheck
from ortcheck.checks.levels.check import LevelsCheck
from ortcheck.checks.reference.check import ReferenceCheck
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.checks.tools.check import ToolCheck
from ortcheck.errors import UncheckedError

CHECKS: tuple[type[Check], ...] = (
    ExportCheck,
    ReferenceCheck,
    ExpectedCheck,
    LevelsCheck,
    ToolCheck,
    Float16Check,
    FusionsCheck,
)
"""In running order, which is also the order in which their remedies go into a fixed model."""


def select(task: Task) -> list[Check]:
    """Return the checks that the settings ask for."""
    return [check for kind in CHECKS for check in kind.select(task)]


def run(task: Task, checks: Sequence[Check], known: Mapping[object, CheckResult] | None = None) -> Results:
    """Run the checks in order, except those whose result is `known`.

    Raises `UncheckedError` if the samples cannot be run, or a prerequisite cannot be completed.
    """
    by_check = dict(known or {})
    pending = [check for check in checks if check not in by_check]
    _run_unoptimized(task)
    beside = ThreadPoolExecutor(len(pending) or 1)
    try:
        prefetching = [beside.submit(_prefetch, check, task) for check in pending]
        for check in pending:
            if result := _run_one(check, task, Results(dict(by_check))):
                by_check[check] = result
        for future in prefetching:
            future.result()
    finally:
        beside.shutdown(wait=False)  # on Ctrl-C, closing the runtime ends what still runs
    return Results(by_check)


def _run_unoptimized(task: Task) -> None:
    """Draw the samples. Meanwhile another core loads the highest level, which is needed whatever they show."""
    task.progress("running it unoptimized")
    highest, given = task.as_shipped, task.sampling.given.samples

    def load_highest() -> None:
        if highest.is_on_cpu and given and not task.is_proof:
            highest.run(given)
        elif highest.is_on_cpu:  # only for its graph, as the samples are not known yet
            task.runtime.run(highest.model, (), highest.options, save=True)

    task.runtime.map(lambda job: job(), [lambda: task.sampling.drawn, load_highest])


def _prefetch(check: Check, task: Task) -> None:
    with contextlib.suppress(UncheckedError):  # it is raised again when the check runs
        check.prefetch(task)


def _run_one(check: Check, task: Task, earlier: Results) -> CheckResult | None:
    try:
        result = check.run(task, earlier)
    except UncheckedError as error:
        if check.is_prerequisite:
            raise
        return CheckResult(unchecked=str(error), is_optional=not check.is_requested)
    return result and _with_accepted(task, result)


def _with_accepted(task: Task, result: CheckResult) -> CheckResult:
    """Turn known errors into warnings. The check must then cover its samples like any that found no error."""
    marked = {id(finding): task.subject.accepted.marked(finding) for finding in result.findings}
    reproducers = [(marked[id(finding)], write) for finding, write in result.reproducers if id(finding) in marked]
    return replace(result, findings=list(marked.values()), reproducers=reproducers)
