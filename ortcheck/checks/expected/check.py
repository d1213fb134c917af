"""Compares the model with `--expected`, unoptimized and with the options that it ships with.

A trade-off that the levels tolerate can be what takes a model beyond one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare import expected, repeatable
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.compare.metrics.loss import WithinLoss
from ortcheck.report.findings import beyond_limit_as_shipped
from ortcheck.results import Finding, Level, OutputDifference, Severity, Stage


class ExpectedCheck(Check):
    """Does the model give what the source framework gave?"""

    name = "--expected"

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        return [cls()] if task.sampling.given.expected else []

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        comparisons = [expected.comparison(task.sampling), expected.comparison(task.sampling, task.as_shipped.options)]
        judgements = [compare(comparison) for comparison in comparisons if comparison]
        if not judgements:
            return None
        unoptimized, shipped = judgements
        outputs = sorted(unoptimized.outputs_beyond_tolerance() | shipped.outputs_beyond_tolerance())
        return CheckResult(
            findings=[replace(found, outputs=outputs) for found in _findings(task, unoptimized, shipped, earlier)],
            judged=replace(SampleCoverage.of(unoptimized), is_for_expected_only=True),
            differences=_differences(judgements),
            right_only_as_shipped=_right_only_as_shipped(unoptimized, shipped),
        )


def _right_only_as_shipped(unoptimized: Judgement, shipped: Judgement) -> set[str]:
    if not unoptimized.mismatches or any(found.failure for found in shipped.mismatches):
        return set()
    return unoptimized.outputs_beyond_tolerance() - shipped.outputs_beyond_tolerance()


def _findings(task: Task, unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    if unoptimized.mismatches:
        return _wrong_unoptimized(task, unoptimized, shipped, earlier)
    if task.settings.export:  # the export helper's margins are measured unoptimized
        return []
    return beyond_limit_as_shipped(shipped.mismatches, "--expected", Severity.ERROR)


def _wrong_unoptimized(task: Task, unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    mismatch = unoptimized.mismatches[0]
    if any(found.stage is Stage.MODEL and found.kind is mismatch.kind for found in earlier.errors):
        return []  # a rule has explained it
    explanation = "No node was found that explains it."
    if mismatch.description:
        explanation = (
            "That is more than its precision explains. Give the float model as --reference to find the layers."
        )
    if not shipped.mismatches:
        explanation = f"At level {shipped.comparison.candidate.level} it is as expected."
    nodes, samples = [], list(filter(None, [mismatch.sample]))
    if samples and not task.is_proof and not repeatable.repeats_inside(task.runtime, task.model, samples):
        nodes = repeatable.first_unrepeated(task.runtime, task.model, samples[0])
        explanation = "This node's result changes from run to run, as when a kernel leaves its output unwritten."
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR,
        mismatch.kind,
        Level.DISABLE,
        nodes=nodes,
        message=f"{mismatch}, compared with --expected",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation=explanation,
    )
    return [finding]


def _differences(judgements: Sequence[Judgement]) -> list[OutputDifference]:
    figure = largest_difference("expected", judgements)
    comparison = judgements[0].comparison
    tolerance = comparison.tolerance
    if figure is None or not isinstance(tolerance, expected.FrameworkTolerance):
        return [figure] if figure else []
    # Another sample may take a branch in another precision.
    limit = max(tolerance.limit(sample, figure.output) for sample in comparison.samples)
    if limit == VISIBLE:
        return [replace(figure, limit=limit)]
    lossy = WithinLoss(tolerance.measure(limit), limit)
    as_lossy = [replace(one, comparison=replace(one.comparison, tolerance=lossy)) for one in judgements]
    return [largest_difference("expected", as_lossy) or figure]
