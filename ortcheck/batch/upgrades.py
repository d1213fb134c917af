"""Compares each of a model's releases with the one before, and says which is right where a second opinion can tell."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from ortcheck.batch import jobs
from ortcheck.batch.across import DoneJob
from ortcheck.batch.jobs import Progress
from ortcheck.errors import UncheckedError
from ortcheck.results import Finding, Result, Severity, Stage, Verdict

if TYPE_CHECKING:
    from ortcheck.pipeline.releases import Upgrade


def compare(checks: Sequence[DoneJob], progress: Progress) -> list[DoneJob]:
    """The same checks, with what the comparisons add. A release on which no sample ran is left out of those."""
    results = {job.subfolder: result for job, result in checks}
    ran = sorted(
        (check for check in checks if check.result.coverage.samples), key=lambda check: check.result.runtime.release
    )
    if len(ran) < 2:
        return list(checks)
    upgrades, times = _measure([job for job, _ in ran], progress)

    for ((old_job, _), (new_job, _)), upgrade in zip(pairwise(ran), upgrades, strict=True):
        if not isinstance(upgrade, str):
            for job, other in ((old_job, new_job), (new_job, old_job)):
                if disputed := _only_warned_of(upgrade.findings, results[job.subfolder], results[other.subfolder]):
                    again = jobs.run(replace(job, settings=replace(job.settings, disputed=disputed)), progress)
                    results[job.subfolder] = again if isinstance(again, Result) else results[job.subfolder]
    for ((old_job, _), (new_job, _)), upgrade in zip(pairwise(ran), upgrades, strict=True):
        results[new_job.subfolder] = _with(upgrade, results[old_job.subfolder], results[new_job.subfolder])
    return [DoneJob(job, replace(results[job.subfolder], milliseconds=times.get(job.subfolder))) for job, _ in checks]


def _measure(
    oldest_first: Sequence[jobs.Job], progress: Progress
) -> tuple[list["Upgrade | str"], dict[str, float | None]]:
    """For each release after the first, its upgrade or why there is none; and the time of each, by its folder."""
    from ortcheck.pipeline import releases
    from ortcheck.pipeline.task import Task

    newest = oldest_first[-1]
    upgrades: list[Upgrade | str] = []
    times: dict[str, float | None] = {}
    with jobs.opened(newest.target, newest.settings) as home:
        task = Task.open(newest.model, home, newest.settings, home.folder)
        for pair in pairwise(oldest_first):
            try:
                with contextlib.ExitStack() as stack:
                    runtimes = [
                        home if job is newest else stack.enter_context(jobs.opened(job.target, job.settings))
                        for job in pair
                    ]
                    progress(f"comparing onnxruntime {' with '.join(runtime.version for runtime in runtimes)}")
                    for job, runtime in zip(pair, runtimes, strict=True):
                        if job.subfolder not in times:
                            times[job.subfolder] = releases.milliseconds(task, runtime)
                    upgrades.append(releases.compare_releases(task, *runtimes))
            except UncheckedError as error:
                upgrades.append(str(error))
    return upgrades, times


def _kernel_findings(result: Result, nodes: Sequence[str]) -> list[Finding]:
    return [found for found in result.findings if found.stage is Stage.MODEL and set(nodes).intersection(found.nodes)]


def _only_warned_of(differing: Sequence[Finding], result: Result, other: Result) -> frozenset[str]:
    """The nodes where a release differs from their lowering, and so from another release that does not."""
    disputed: set[str] = set()
    for finding in differing:
        own = _kernel_findings(result, finding.nodes)
        if (
            own
            and all(found.severity is Severity.WARNING for found in own)
            and not _kernel_findings(other, finding.nodes)
        ):
            disputed.update(finding.nodes)
    return frozenset(disputed)


def _with(upgrade: "Upgrade | str", older: Result, newer: Result) -> Result:
    """The later release's result takes what changed."""
    if isinstance(upgrade, str):
        reason = newer.reason or f"it could not be compared with {older.runtime.version}: {upgrade}"
        return replace(
            newer, reason=reason, verdict=Verdict.UNCHECKED if newer.verdict is Verdict.PASS else newer.verdict
        )

    open_findings, settled = [], {}
    for finding in upgrade.findings:
        is_wrong = [
            any(found.severity is Severity.ERROR for found in _kernel_findings(result, finding.nodes))
            for result in (older, newer)
        ]
        if not any(is_wrong):
            open_findings.append(finding)
        elif not all(is_wrong):
            settled[finding.nodes[0]] = newer if is_wrong[0] else older
    newer = replace(
        newer,
        differences=[*newer.differences, *filter(None, [upgrade.figure])],
        notes=[*newer.notes, *(_who_is_right(older, newer, node, right) for node, right in list(settled.items())[:1])],
    )
    if not open_findings:
        return newer
    first = replace(
        open_findings[0],
        culprits=[newer.runtime.version],
        nodes=list(dict.fromkeys(node for finding in open_findings for node in finding.nodes)),
        explanation="No second opinion tells which of the two is right; --expected would.",
    )
    verdict = Verdict.BROKEN if newer.verdict is Verdict.BROKEN else Verdict.FAULT
    return replace(newer, findings=[*newer.findings, first], verdict=verdict)


def _who_is_right(older: Result, newer: Result, node: str, right: Result) -> str:
    return f"{older.runtime.version} and {newer.runtime.version} part at {node}, and {right.runtime.version} is right."
