"""The list of all checks, and the loop that runs them on one model."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ortcheck.checks.base import Check
from ortcheck.checks.decoder.check import DecoderCheck
from ortcheck.checks.expected.check import ExpectedCheck
from ortcheck.checks.export.check import ExportCheck
from ortcheck.checks.float16.check import Float16Check
from ortcheck.checks.fusions.check import FusionsCheck
from ortcheck.checks.levels.check import LevelsCheck
from ortcheck.checks.memory.check import MemoryCheck
from ortcheck.checks.reference.check import ReferenceCheck
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.saved.ort_format import OrtFormatCheck
from ortcheck.checks.saved.portability import PortabilityCheck
from ortcheck.checks.serving.check import ServingCheck
from ortcheck.checks.targets.check import TargetCheck
from ortcheck.checks.task import Task
from ortcheck.checks.tools.check import ToolCheck
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import is_ort_format

CHECKS: tuple[type[Check], ...] = (
    ExportCheck,
    ReferenceCheck,
    ExpectedCheck,
    PortabilityCheck,
    LevelsCheck,
    ServingCheck,
    DecoderCheck,
    MemoryCheck,
    TargetCheck,
    ToolCheck,
    Float16Check,
    FusionsCheck,
)
"""The checks in the order in which they run, which is also the order in which their remedies are applied."""


def select(task: Task) -> list[Check]:
    """Return the checks that the user's settings ask for, in the order in which they run."""
    checks: list[Check] = []
    for kind in [OrtFormatCheck] if is_ort_format(task.subject.path) else CHECKS:
        checks += kind.select(task)
    return checks


def run(task: Task, checks: Sequence[Check], known: dict[object, CheckResult] | None = None) -> Results:
    """Run the checks in order and return their results. A check whose result is in `known` is not run again.

    Each new result is added to `known` at once. Raise `UncheckedError` if the samples cannot be run, or if a
    prerequisite check cannot be completed.
    """
    by_check = {} if known is None else known
    pending = [check for check in checks if check not in by_check]
    _run_unoptimized(task)
    executor = ThreadPoolExecutor(len(pending) or 1)
    try:
        prefetching = [executor.submit(_prefetch, check, task) for check in pending]
        for check in pending:
            if result := _run_one(check, task, Results(dict(by_check))):
                task.announce(result.findings)
                by_check[check] = result
        for future in prefetching:
            future.result()
    finally:
        executor.shutdown(wait=False)  # do not block on Ctrl-C: closing the runtime stops the remaining work
    return Results(by_check)


def _run_unoptimized(task: Task) -> None:
    """Draw the samples and run the unoptimized model on them, while another core loads the highest level."""
    task.progress("running the unoptimized model")
    highest, given = task.as_shipped, task.sampling.given.samples

    def load_highest() -> None:
        if highest.is_on_cpu and given and not task.is_proof:
            highest.run(given)
        elif highest.is_on_cpu:  # only save the optimized graph, as the samples are not known yet
            task.runtime.run(highest.model, (), highest.options, save=True)

    task.runtime.map(lambda job: job(), [lambda: task.sampling.drawn, load_highest])


def _prefetch(check: Check, task: Task) -> None:
    with contextlib.suppress(UncheckedError):  # it is raised again when the check runs
        check.prefetch(task)


def _run_one(check: Check, task: Task, earlier: Results) -> CheckResult | None:
    """Run one check. Turn an `UncheckedError` into an unchecked result, unless the check is a prerequisite."""
    try:
        result = check.run(task, earlier)
    except UncheckedError as error:
        if check.is_prerequisite:
            raise
        return CheckResult(unchecked=str(error), is_optional=not check.is_requested)
    return result and _with_accepted(task, result)


def _with_accepted(task: Task, result: CheckResult) -> CheckResult:
    """Return the result with the errors that `--accept` lists turned into warnings.

    If no error is left, the verdict requires the same sample coverage as from a check that found none.
    """
    marked = {id(finding): task.subject.accepted.marked(finding) for finding in result.findings}
    reproducers = [(marked[id(finding)], write) for finding, write in result.reproducers if id(finding) in marked]
    return replace(result, findings=list(marked.values()), reproducers=reproducers)
