"""Compares a model's results on each ONNX Runtime release with those on the release before it.

Where two releases differ at a node, each release's own findings may show which one is wrong: a kernel that failed its
cross-check, or outputs that do not match `--expected`. If nothing does, the newer release gets a finding.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

from ortcheck.batch import jobs
from ortcheck.batch.across import DoneJob
from ortcheck.config import accepted
from ortcheck.errors import UncheckedError
from ortcheck.progress import Progress
from ortcheck.results import Cost, Finding, Origin, OutputDifference, Result, Severity, Stage, Verdict


class Upgrade(NamedTuple):
    """The differences in a model's results between one release and the next."""

    findings: Sequence[Finding] = ()
    """A finding for each node whose results differ, in execution order."""
    differences: Sequence[OutputDifference] = ()
    unchecked: str | None = None
    """The reason why the two releases could not be compared, if they could not."""


def compare(checks: Sequence[DoneJob], progress: Progress) -> tuple[list[DoneJob], list[str]]:
    """Compare one model's results on consecutive releases, leaving out releases that ran no sample.

    Return the jobs with the comparisons' findings and timings added, and notes that say which release is correct.
    """
    results = {job.subfolder: result for job, result in checks}
    by_release = sorted(checks, key=lambda check: check.result.runtime.release)
    ran = [job for job, result in by_release if result.coverage.samples]
    if len(ran) < 2:
        return list(checks), []
    from ortcheck.checks.releases.check import optimization_changes

    upgrades, times = _measure(ran, progress)
    steps = list(zip(pairwise(ran), upgrades, strict=True))

    # If a release got only a warning about a kernel, and also differs from its neighbour there, check it again with
    # that evidence, which can turn the warning into an error.
    for (older, newer), upgrade in steps:
        for job, other in ((older, newer), (newer, older)):
            if disputed := _disputed_nodes(upgrade.findings, results[job.subfolder], results[other.subfolder]):
                again = jobs.run(replace(job, settings=replace(job.settings, disputed=disputed)), progress)
                if isinstance(again, Result):
                    results[job.subfolder] = again

    notes = []
    for (older, newer), upgrade in steps:
        before, after = results[older.subfolder], results[newer.subfolder]
        before, after = (
            _with_expected_mismatch_located(upgrade, before, after),
            _with_expected_mismatch_located(upgrade, after, before),
        )
        results[older.subfolder] = before
        results[newer.subfolder] = _with_upgrade(upgrade, before, after, newer)
        notes += _who_is_right(upgrade, before, after)
        notes += optimization_changes(before, after)
    timed = []
    for job, _ in checks:
        milliseconds, cost = times.get(job.subfolder, (None, None))
        timed.append(DoneJob(job, replace(results[job.subfolder], milliseconds=milliseconds, cost=cost)))
    return timed, notes


def _measure(
    oldest_first: Sequence[jobs.Job], progress: Progress
) -> tuple[list[Upgrade], dict[str, tuple[float | None, Cost | None]]]:
    """Run the model on each two consecutive releases, and compare them.

    Return an `Upgrade` for each release after the first, and each release's run time and cost by job subfolder.
    """
    from ortcheck.checks.releases import check as releases
    from ortcheck.checks.task import Task
    from ortcheck.pipeline import verdict

    newest = oldest_first[-1]
    upgrades: list[Upgrade] = []
    times: dict[str, tuple[float | None, Cost | None]] = {}
    with jobs.opened(newest.target, newest.settings) as newest_runtime:
        # The newest runtime stays open throughout, because it owns the model and the samples.
        task = Task.open(newest.model, newest_runtime, newest.settings, newest_runtime.folder)
        for pair in pairwise(oldest_first):
            try:
                with contextlib.ExitStack() as stack:
                    runtimes = []
                    for job in pair:
                        if job is newest:
                            runtimes.append(newest_runtime)
                        else:
                            runtimes.append(stack.enter_context(jobs.opened(job.target, job.settings)))
                    progress(f"comparing onnxruntime {' with '.join(runtime.version for runtime in runtimes)}")
                    for job, runtime in zip(pair, runtimes, strict=True):
                        if job.subfolder not in times:
                            times[job.subfolder] = releases.measure(task, runtime)
                    result = releases.compare_releases(task, *runtimes)
                    upgrades.append(Upgrade(result.findings, result.differences, verdict.why_unchecked(task, result)))
            except UncheckedError as error:
                upgrades.append(Upgrade(unchecked=str(error)))
    return upgrades, times


def _with_expected_mismatch_located(upgrade: Upgrade, result: Result, other: Result) -> Result:
    """Return `result` with its `--expected` mismatches attributed to the nodes where it differs from `other`.

    That is done only if the `other` release gives the expected outputs. Otherwise `result` is returned unchanged.
    """
    if not _matches_expected(other):
        return result
    given = {sample.name for sample in result.coverage.samples if sample.origin == Origin.GIVEN}
    nodes = _distinct_nodes(found for found in upgrade.findings if found.sample in given)
    explanation = f"onnxruntime {other.runtime.version} gives the expected outputs, and differs from this release here."
    findings = []
    for found in result.findings:
        if nodes and _is_expected_mismatch(found):
            findings.append(replace(found, nodes=nodes, explanation=explanation))
        else:
            findings.append(found)
    return replace(result, findings=findings)


def _matches_expected(result: Result) -> bool:
    """Return True if the release was compared with `--expected`, and gives those outputs."""
    is_compared = any(difference.against == "expected" for difference in result.differences)
    return is_compared and not any(map(_is_expected_mismatch, result.findings))


def _distinct_nodes(findings: Iterable[Finding]) -> list[str]:
    """Return the nodes that the findings name, in order and without repeats."""
    return list(dict.fromkeys(chain.from_iterable(found.nodes for found in findings)))


def _is_expected_mismatch(finding: Finding) -> bool:
    """Return True if the finding says that the model's outputs do not match `--expected`."""
    return finding.stage is Stage.MODEL and bool(finding.outputs)


def _kernel_findings(result: Result, nodes: Sequence[str]) -> list[Finding]:
    """Return the result's findings about the unoptimized model that involve any of `nodes`."""
    return [found for found in result.findings if found.stage is Stage.MODEL and set(nodes).intersection(found.nodes)]


def _disputed_nodes(differing: Sequence[Finding], result: Result, other: Result) -> frozenset[str]:
    """Return the nodes that differ between two releases, where `result` has only warnings and `other` has nothing.

    Such a warning says that a kernel disagrees with the same operator written in simpler operators. The other release
    is independent evidence that the kernel is wrong.
    """
    disputed: set[str] = set()
    for finding in differing:
        own = _kernel_findings(result, finding.nodes)
        has_only_warnings = bool(own) and all(found.severity is Severity.WARNING for found in own)
        if has_only_warnings and not _kernel_findings(other, finding.nodes):
            disputed.update(finding.nodes)
    return frozenset(disputed)


def _is_wrong_at(finding: Finding, result: Result) -> bool:
    """Return True if the release's own check has an error, even an accepted one, at the finding's nodes."""
    return any(
        found.severity is Severity.ERROR or found.is_accepted for found in _kernel_findings(result, finding.nodes)
    )


def _with_upgrade(upgrade: Upgrade, older: Result, newer: Result, job: jobs.Job) -> Result:
    """Return the newer release's result with the comparison added, and its verdict updated.

    Nodes that differ where neither release is known to be wrong become one new finding.
    """
    from ortcheck.pipeline import verdict

    reason = None
    # If --expected shows that only the older release is wrong, the newer one need not agree with it.
    if upgrade.unchecked and not (older.verdict is Verdict.BROKEN and _matches_expected(newer)):
        reason = f"this release could not be compared with {older.runtime.version}: {upgrade.unchecked}"
    own: list[Finding] = []
    unsettled = [found for found in upgrade.findings if not (_is_wrong_at(found, older) or _is_wrong_at(found, newer))]
    if unsettled:
        explanation = "It is not known which of the two releases is correct"
        if job.settings.expected:
            explanation += ", even with --expected."
        else:
            explanation += "; give --expected outputs to decide."
        finding = replace(
            unsettled[0], culprits=[newer.runtime.version], nodes=_distinct_nodes(unsettled), explanation=explanation
        )
        accept = job.settings.accept
        own.append(accepted.read(accept).for_model(job.model).marked(finding) if accept else finding)
    findings = [*newer.findings, *own]
    return replace(
        newer,
        verdict=verdict.decide(findings, newer.reason or reason),
        reason=newer.reason or reason,
        checks={**newer.checks, "upgrade": verdict.state(own, reason)},
        findings=findings,
        differences=[*newer.differences, *upgrade.differences],
    )


def _who_is_right(upgrade: Upgrade, older: Result, newer: Result) -> list[str]:
    """Return a note about the first differing node at which exactly one release is wrong, or an empty list."""
    for finding in upgrade.findings:
        right = [result for result in (older, newer) if not _is_wrong_at(finding, result)]
        if len(right) == 1:
            both = f"{older.runtime.version} and {newer.runtime.version}"
            return [f"{newer.model}: {both} diverge at {finding.nodes[0]}, and {right[0].runtime.version} is correct."]
    return []
