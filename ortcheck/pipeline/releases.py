"""Compares two releases on one model. Each has had its own check of the levels, so they meet unoptimized."""

from dataclasses import dataclass, replace

from ortcheck.compare.by_node import LEAST, differing_nodes
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.tolerance import ShareOfPeak, given_in
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.pipeline.samples import shipped_options
from ortcheck.pipeline.task import Task
from ortcheck.repair import timing
from ortcheck.results import Finding, Level, Origin, OutputDifference, Severity, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten, Outputs

_MOST_SAMPLES = 3  # of those that differ; each takes a run of every node
_TIMED_RUNS = 3


@dataclass(frozen=True)
class Upgrade:
    """What changes from one release to a later one."""

    figure: OutputDifference | None
    findings: list[Finding]
    """One for each node that differs, in running order."""


def compare_releases(task: Task, older: Runtime, newer: Runtime) -> Upgrade:
    """`task` supplies the model and the samples. Raises `UncheckedError` where it cannot be told."""
    model, tolerance = task.subject.model, given_in(task.settings)
    samples = _usual_samples(task)
    for runtime in (older, newer):  # a sample that one of them rejects is that one's own finding
        samples = AsWritten(runtime, model).run(samples).accepted(samples)
    if not samples:
        raise UncheckedError("no sample runs on both.")
    unoptimized = compare(
        Comparison(Outputs(older, model), Outputs(newer, model), samples, tolerance or ShareOfPeak(LEAST))
    )
    shipped = compare(replace(unoptimized.comparison, reference=_shipped(task, older), candidate=_shipped(task, newer)))
    figure = largest_difference(older.version, [unoptimized, shipped])

    suspicions = sorted(unoptimized.mismatches, key=lambda mismatch: -mismatch.effect.size)
    for suspicion in suspicions[:_MOST_SAMPLES]:
        if mismatches := differing_nodes(older, newer, model, suspicion):
            return Upgrade(figure, [_finding(task, older, mismatch) for mismatch in mismatches])
    if tolerance and suspicions:
        return Upgrade(figure, [_finding(task, older, suspicions[0])])
    return Upgrade(figure, [])


def milliseconds(task: Task, runtime: Runtime) -> float | None:
    """One run with the options that ship, on the same sample for every release."""
    samples = _usual_samples(task)
    return timing.milliseconds(_shipped(task, runtime), samples[0], _TIMED_RUNS) if samples else None


def _usual_samples(task: Task) -> list[Sample]:
    return [sample for sample in task.sampling.drawn.accepted if sample.origin is not Origin.EDGE]


def _shipped(task: Task, runtime: Runtime) -> Outputs:
    return Outputs(runtime, task.subject.model, shipped_options(replace(task, runtime=runtime)))


def _finding(task: Task, older: Runtime, mismatch: Mismatch) -> Finding:
    return Finding(
        Stage.RELEASE,
        Severity.ERROR,
        mismatch.kind,
        Level.DISABLE,
        nodes=list(tags.labels(task.subject.model.proto, mismatch.nodes)),
        message=f"Against {older.version}, {mismatch}",
        sample=mismatch.sample.name if mismatch.sample else None,
    )
