"""Checks that a session gives the same results as it will be served: with threads, and on its later requests."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ortcheck.checks.base import Check
from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import CheckResult, Remedy, Results, SampleCoverage
from ortcheck.checks.serving import findings, races, rows, variation
from ortcheck.checks.serving.replay import Replay
from ortcheck.checks.task import Task
from ortcheck.compare.metrics.tolerance import for_optimizers
from ortcheck.config.session_options import SessionOptions
from ortcheck.isolate.case import Case
from ortcheck.repair.edits import edited
from ortcheck.repair.lowered import lowerings_at
from ortcheck.results import CPU, Finding, Fix


class ServingCheck(Check):
    """The check that threads, earlier requests, batching and padding do not change a request's result."""

    column = "serving"
    covers_conversions = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._replays: dict[object, tuple[Replay, list[rows.Request]]] = {}

    def prefetch(self, task: Task) -> None:
        if task.as_shipped.is_on_cpu and task.usual_samples:
            replay, _ = self._replay(task, task.as_shipped.options)
            replay.runs()

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        task = earlier.corrected(task)
        if not task.usual_samples:
            return None
        options = task.as_shipped.options
        if earlier.errors:  # the faulty optimizers will not be deployed
            options = earlier.options_without_faults or options
        task.progress("running it as a server would")
        replay, requests = self._replay(task, options)
        is_on_cpu = options.provider.name == CPU
        judgement = replay.judge()
        mismatches = judgement.mismatches if judgement else []
        # Threads change the rounding, so a small change is usual. Without a mismatch, one sample is enough to rule out
        # that earlier runs cause it.
        suspect = replay if mismatches else replace(replay, samples=list(replay.changed())[:1])
        if is_on_cpu and judgement and not task.runtime.uses_fresh_sessions and suspect.on_one_thread().changed():
            task.runtime.use_fresh_sessions()  # the ordinary trials shared a session too, so they cannot be trusted
        inconclusive = judgement.inconclusive if judgement else {}
        differed = {mismatch.sample: str(mismatch) for mismatch in mismatches if mismatch.sample}
        agreed = [sample for sample in replay.samples if sample not in differed and sample not in inconclusive]
        result = CheckResult(judged=SampleCoverage(agreed, differed, inconclusive))

        risk = races.find(replay) if is_on_cpu else None
        if risk and risk.mismatch and not (mismatches and replay.on_one_thread().varies()):
            found = variation.of_race(replay, mismatches[0] if mismatches else risk.mismatch, risk.nodes)
        elif mismatches:
            found = variation.explain(replay, mismatches[0])
        else:
            return _with_warnings(result, task, replay, requests, risk)
        error = findings.of_variation(task, options.level, found)
        return replace(result, findings=[error], remedies=partial(_remedies, task, found.nodes, found.options))

    def _replay(self, task: Task, options: SessionOptions) -> tuple[Replay, list[rows.Request]]:
        """Return the served session for a task, and the batched and padded requests that it also runs.

        They are cached, so that `prefetch` and `run` share them.
        """
        samples, settings = task.usual_samples, task.settings
        key = (task.model, options, *samples)
        with self._lock:
            if key not in self._replays:
                # These requests can only give warnings, which a fix does not depend on.
                requests = [] if task.is_proof and not settings.strict else rows.requests(task.model, samples)
                extras = []
                for request in requests:
                    extras += [sample for sample in (request.alone, request.surrounded) if sample not in samples]
                tolerance = for_optimizers(settings)
                replay = Replay(
                    task.runtime, task.model, options, samples, tolerance, settings.concurrency, extras=extras
                )
                self._replays[key] = replay, requests
            return self._replays[key]


def _with_warnings(
    result: CheckResult, task: Task, replay: Replay, requests: list[rows.Request], risk: races.Risk | None
) -> CheckResult:
    """Add the warnings about batches, padding and possible races to the result for a model whose runs repeat."""
    level = replay.options.level
    warnings: list[Finding] = []
    for request in requests:
        dependence = rows.dependence(replay, request)
        # One warning is enough for a node that mixes both rows and padding.
        finding = dependence and findings.of_dependence(task, level, dependence)
        if finding and all(finding.nodes != other.nodes for other in warnings):
            warnings.append(finding)
    if risk is None:
        return replace(result, findings=warnings)
    remedies = partial(_remedies, task, risk.nodes, replay.options.on_one_thread())
    return replace(result, findings=[findings.of_risk(task, level, risk.nodes), *warnings], remedies=remedies)


def _remedies(task: Task, nodes: frozenset[int], options: SessionOptions | None) -> Iterator[Remedy]:
    """Yield the options that stop the results from changing, and a model with the nodes rewritten if there is one."""
    if options:
        yield Remedy(options=options)
    if edits := lowerings_at(task.runtime, nodes, [Case(task.model, tuple(task.usual_samples))]):
        description = Fix(edits=[edit.describe(task.model) for edit in edits])
        yield Remedy(edited(task.model, edits), description=description, requirement=same_results(task))
