"""Compares each of a model's releases with the one before, and says which is right where a second opinion can tell."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ortcheck.batch import jobs
from ortcheck.batch.across import DoneJob
from ortcheck.batch.jobs import ProgressCallback
from ortcheck.config import accepted
from ortcheck.errors import UncheckedError
from ortcheck.results import Finding, Origin, OutputDifference, Result, Severity, Stage


class Upgrade(NamedTuple):
    """What changes from one release to the next."""

    findings: Sequence[Finding] = ()
    """One for each node that differs, in running order."""
    differences: Sequence[OutputDifference] = ()
    unchecked: str | None = None


def compare(checks: Sequence[DoneJob], progress: ProgressCallback) -> tuple[list[DoneJob], list[str]]:
    """The same checks with what the comparisons add, and notes on who is right. A release must have run a sample."""
    results = {job.subfolder: result for job, result in checks}
    by_release = sorted(checks, key=lambda check: check.result.runtime.release)
    ran = [job for job, result in by_release if result.coverage.samples]
    if len(ran) < 2:
        return list(checks), []
    upgrades, times = _measure(ran, progress)
    steps = list(zip(pairwise(ran), upgrades, strict=True))

    # A release that only got a warning is checked again, with its neighbour as the second voice.
    for (older, newer), upgrade in steps:
        for job, other in ((older, newer), (newer, older)):
            if disputed := _only_warned_of(upgrade.findings, results[job.subfolder], results[other.subfolder]):
                again = jobs.run(replace(job, settings=replace(job.settings, disputed=disputed)), progress)
                if isinstance(again, Result):
                    results[job.subfolder] = again

    notes = []
    for (older, newer), upgrade in steps:
        before, after = results[older.subfolder], results[newer.subfolder]
        before, after = _located(upgrade, before, after), _located(upgrade, after, before)
        results[older.subfolder] = before
        results[newer.subfolder] = _with(upgrade, before, after, newer)
        notes += _who_is_right(upgrade, before, after)
    timed = [DoneJob(job, replace(results[job.subfolder], milliseconds=times.get(job.subfolder))) for job, _ in checks]
    return timed, notes


def _measure(
    oldest_first: Sequence[jobs.Job], progress: ProgressCallback
) -> tuple[list[Upgrade], dict[str, float | None]]:
    """Return the upgrade to each release after the first, and the time of each release by its folder."""
    from ortcheck.checks.releases import check as releases
    from ortcheck.checks.task import Task
    from ortcheck.pipeline import verdict

    newest = oldest_first[-1]
    upgrades: list[Upgrade] = []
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
                    result = releases.compare_releases(task, *runtimes)
                    upgrades.append(Upgrade(result.findings, result.differences, verdict.why_unchecked(task, result)))
            except UncheckedError as error:
                upgrades.append(Upgrade(unchecked=str(error)))
    return upgrades, times


def _located(upgrade: Upgrade, result: Result, other: Result) -> Result:
    """If only this release misses `--expected`, the nodes at which the two differ on those samples are its fault."""
    is_compared = any(difference.against == "expected" for difference in other.differences)
    if not is_compared or any(map(_is_unexpected, other.findings)):
        return result
    given = {sample.name for sample in result.coverage.samples if sample.origin == Origin.GIVEN}
    nodes = list(dict.fromkeys(node for found in upgrade.findings if found.sample in given for node in found.nodes))
    explanation = f"onnxruntime {other.runtime.version} gives the expected outputs, and differs from this release here."
    findings = [
        replace(found, nodes=nodes, explanation=explanation) if nodes and _is_unexpected(found) else found
        for found in result.findings
    ]
    return replace(result, findings=findings)


def _is_unexpected(finding: Finding) -> bool:
    return finding.stage is Stage.MODEL and bool(finding.outputs)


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


def _is_wrong_at(finding: Finding, result: Result) -> bool:
    return any(
        found.severity is Severity.ERROR or found.is_accepted for found in _kernel_findings(result, finding.nodes)
    )


def _with(upgrade: Upgrade, older: Result, newer: Result, job: jobs.Job) -> Result:
    """Add the figure to the later release's result, and a finding for the nodes where neither is known to be wrong."""
    from ortcheck.pipeline import verdict

    findings, reason = list(newer.findings), newer.reason
    if upgrade.unchecked and not reason:
        reason = f"it could not be compared with {older.runtime.version}: {upgrade.unchecked}"
    unsettled = [found for found in upgrade.findings if not (_is_wrong_at(found, older) or _is_wrong_at(found, newer))]
    if unsettled:
        finding = replace(
            unsettled[0],
            culprits=[newer.runtime.version],
            nodes=list(dict.fromkeys(node for found in unsettled for node in found.nodes)),
            explanation="No second opinion tells which of the two is right"
            + (", and neither does --expected." if job.settings.expected else "; --expected would."),
        )
        accept = job.settings.accept
        findings.append(accepted.read(accept).for_model(job.model).marked(finding) if accept else finding)
    return replace(
        newer,
        verdict=verdict.decide(findings, reason),
        reason=reason,
        findings=findings,
        differences=[*newer.differences, *upgrade.differences],
    )


def _who_is_right(upgrade: Upgrade, older: Result, newer: Result) -> list[str]:
    """A sentence on the first node at which just one of them is wrong, if there is one."""
    for finding in upgrade.findings:
        right = [result for result in (older, newer) if not _is_wrong_at(finding, result)]
        if len(right) == 1:
            both = f"{older.runtime.version} and {newer.runtime.version}"
            return [f"{newer.model}: {both} part at {finding.nodes[0]}, and {right[0].runtime.version} is right."]
    return []
