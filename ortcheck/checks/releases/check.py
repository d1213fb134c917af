"""Compares two releases on one model. Each has had its own check of the levels, so they meet unoptimized."""

from collections.abc import Sequence
from dataclasses import replace

from ortcheck.checks.result import CheckResult, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.tolerance import ShareOfPeak, for_optimizers
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.by_node import MIN, differing_nodes
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.repair import timing
from ortcheck.results import Finding, Level, Severity, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.variants.session import AsWritten, Outputs

_MAX_SAMPLES = 3  # of those that differ; each takes a run of every node
_TIMED_RUNS = 3


def compare_releases(task: Task, older: Runtime, newer: Runtime) -> CheckResult:
    """Return a finding for each node that differs, in running order. Raises `UncheckedError` if that cannot be told.

    `task` supplies the model and the samples.
    """
    model, tolerance = task.model, for_optimizers(task.settings)
    samples = task.sampling.drawn.usual
    for runtime in (older, newer):
        samples = AsWritten(runtime, model).run(samples).accepted(samples)
    if not samples:
        raise UncheckedError("no sample runs on both.")
    unoptimized = compare(
        Comparison(Outputs(older, model), Outputs(newer, model), samples, tolerance or ShareOfPeak(MIN))
    )
    shipped = compare(replace(unoptimized.comparison, baseline=_shipped(task, older), candidate=_shipped(task, newer)))
    figure = largest_difference(older.version, [unoptimized, shipped])
    if (
        figure and shipped.mismatches
    ):  # the limit is for the unoptimized runs; each release's levels had their own check
        figure = replace(figure, limit=None)

    suspicions = _worth_tracing(task, unoptimized.mismatches)
    mismatches = next(filter(None, (differing_nodes(older, newer, model, one) for one in suspicions)), [])
    if tolerance and not mismatches:
        mismatches = suspicions[:1]
    differed = {mismatch.sample: str(mismatch) for mismatch in mismatches if mismatch.sample}
    # A sample that one of the releases rejects is a finding of that release.
    agreed = [sample for sample in task.sampling.drawn.usual if sample not in differed]
    outputs = {sample: unoptimized.baseline.outputs(sample) or {} for sample in samples}
    return CheckResult(
        findings=[_finding(task, older, mismatch) for mismatch in mismatches],
        judged=SampleCoverage(agreed, differed, outputs=outputs, source=model),
        differences=[figure] if figure else [],
    )


def _worth_tracing(task: Task, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """Pick the worst few, each of the user's samples, and the worst of each named size."""
    ranked = sorted(mismatches, key=lambda found: -found.effect.size)
    picked = ranked[:_MAX_SAMPLES] + [found for found in ranked if found.sample in task.sampling.given.samples]
    for size in task.sampling.named_sizes:
        picked += [found for found in ranked if found.sample and size.is_in(found.sample)][:1]
    return list(dict.fromkeys(picked))


def milliseconds(task: Task, runtime: Runtime) -> float | None:
    """One run with the options that ship, on the same sample for every release."""
    samples = task.sampling.drawn.usual
    return timing.milliseconds(_shipped(task, runtime), samples[0], _TIMED_RUNS) if samples else None


def _shipped(task: Task, runtime: Runtime) -> Outputs:
    on_runtime = replace(task, sampling=replace(task.sampling, runtime=runtime))
    return Outputs(runtime, task.model, on_runtime.as_shipped.options)


def _finding(task: Task, older: Runtime, mismatch: Mismatch) -> Finding:
    return Finding(
        Stage.RELEASE,
        Severity.ERROR,
        mismatch.kind,
        Level.DISABLE,
        nodes=list(tags.labels(task.model.proto, mismatch.nodes)),
        message=f"Against {older.version}, {mismatch}",
        sample=mismatch.sample.name if mismatch.sample else None,
    )
