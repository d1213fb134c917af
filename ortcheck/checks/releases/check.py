"""Compares a model's results on two releases of ONNX Runtime, and finds the nodes that differ.

The findings come from the unoptimized runs, because the levels check has already covered each release's optimizers.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ortcheck.checks.result import CheckResult, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.tolerance import MaxRelativeError, for_optimizers
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.by_node import MIN_RELEASE_DIFFERENCE, differing_nodes
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.repair import timing
from ortcheck.results import Cost, Finding, Kind, Level, Result, Severity, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.variants.session import AsWritten, Outputs

_MAX_WORST_SAMPLES = 3  # tracing a differing sample is expensive: it runs every node separately
_TIMED_RUNS = 3  # more runs would give a steadier time, but they are repeated for every release


def compare_releases(task: Task, older: Runtime, newer: Runtime) -> CheckResult:
    """Compare the task's model on two releases, and return a finding for each node that differs, in graph order.

    Raise `UncheckedError` if the comparison cannot be made, for example because no sample runs on both releases.
    """
    model, tolerance = task.model, for_optimizers(task.settings)
    samples = task.sampling.drawn.usual
    for runtime in (older, newer):
        samples = AsWritten(runtime, model).run(samples).accepted(samples)
    if not samples:
        raise UncheckedError("no sample runs on both releases.")
    unoptimized = compare(
        Comparison(
            Outputs(older, model), Outputs(newer, model), samples, tolerance or MaxRelativeError(MIN_RELEASE_DIFFERENCE)
        )
    )
    shipped = compare(replace(unoptimized.comparison, baseline=_shipped(task, older), candidate=_shipped(task, newer)))
    figure = largest_difference(older.version, [unoptimized, shipped])
    if figure and shipped.mismatches:
        # The limit applies only to the unoptimized runs, and this figure includes the optimized ones.
        figure = replace(figure, limit=None)

    to_trace = _worth_tracing(task, unoptimized.mismatches)
    mismatches: Sequence[Mismatch] = []
    for output_mismatch in to_trace:
        mismatches = differing_nodes(older, newer, model, output_mismatch)
        if mismatches:
            break
    if tolerance and not mismatches:  # an output beyond the user's tolerance counts even if no single node differs
        mismatches = to_trace[:1]
    differed = {mismatch.sample: str(mismatch) for mismatch in mismatches if mismatch.sample}
    # A sample that one release rejects counts as agreeing here, because that release's own check reports it.
    agreed = [sample for sample in task.sampling.drawn.usual if sample not in differed]
    outputs = {sample: unoptimized.baseline.outputs(sample) or {} for sample in samples}
    return CheckResult(
        findings=[_finding(task, older, mismatch) for mismatch in mismatches],
        judged=SampleCoverage(agreed, differed, outputs=outputs, source=model),
        differences=[figure] if figure else [],
    )


def _worth_tracing(task: Task, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """Select the mismatches to trace to a node: the largest few, all on given samples, and one per requested size."""
    ranked = sorted(mismatches, key=lambda found: -found.effect.size)
    picked = ranked[:_MAX_WORST_SAMPLES] + [found for found in ranked if found.sample in task.sampling.given.samples]
    for size in task.sampling.named_sizes:
        picked += [found for found in ranked if found.sample and size.is_in(found.sample)][:1]
    return list(dict.fromkeys(picked))


def measure(task: Task, runtime: Runtime) -> tuple[float | None, Cost | None]:
    """Return the time of one run on `runtime` with the shipped options, and the session's load time and peak memory.

    Every release is measured on the same sample. Both results are None if it does not run.
    """
    samples = task.sampling.drawn.usual
    return timing.measure(_shipped(task, runtime), samples[0], _TIMED_RUNS) if samples else (None, None)


def optimization_changes(older: Result, newer: Result) -> list[str]:
    """Return a note on the fusions and constant foldings that the newer release loses or gains, if there are any."""
    states = {*older.levels.values(), *newer.levels.values()}
    if not states.isdisjoint({Kind.LOAD_ERROR, Kind.CRASH, Kind.HANG}):
        return []  # there may be no optimized graph to count in
    before, after = older.coverage, newer.coverage
    changes = {
        "no longer fuses {}": Counter(before.fused) - Counter(after.fused),
        "now fuses {}": Counter(after.fused) - Counter(before.fused),
        "no longer folds {} into constants": Counter(after.unfolded) - Counter(before.unfolded),
        "now folds {} into constants": Counter(before.unfolded) - Counter(after.unfolded),
    }
    clauses = []
    for template, counts in changes.items():
        if counts:
            clauses.append(template.format(", ".join(f"{number} {operator}" for operator, number in counts.items())))
    if not clauses:
        return []
    changed = "; ".join(clauses)
    return [f"{newer.model}: compared with {older.runtime.version}, {newer.runtime.version} {changed}."]


def _shipped(task: Task, runtime: Runtime) -> Outputs:
    """Return the task's model with the session options that it would ship with on the given release."""
    on_runtime = replace(task, sampling=replace(task.sampling, runtime=runtime))
    return Outputs(runtime, task.model, on_runtime.as_shipped.options)


def _finding(task: Task, older: Runtime, mismatch: Mismatch) -> Finding:
    return Finding(
        Stage.RELEASE,
        Severity.ERROR,
        mismatch.kind,
        Level.DISABLE,
        nodes=list(tags.labels(task.model.proto, mismatch.nodes)),
        message=f"Against ONNX Runtime {older.version}, {mismatch}",
        sample=mismatch.sample.name if mismatch.sample else None,
    )
