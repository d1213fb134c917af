"""Compares the model's outputs with `--expected`, both unoptimized and with the options that it ships with.

The second comparison is needed because a precision trade-off that the levels check tolerates can still take an output
beyond the limit for `--expected`.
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
from ortcheck.compare.metrics.labels import label_outputs
from ortcheck.compare.metrics.loss import WithinLoss
from ortcheck.report.findings import beyond_limit_as_shipped
from ortcheck.results import Finding, Level, OutputDifference, Severity, Stage


class ExpectedCheck(Check):
    """The check that the model gives the outputs that the source framework gave."""

    name = "--expected"
    column = "expected"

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
    """Return the names of the outputs that match `--expected` with the shipped options, but not unoptimized."""
    if not unoptimized.mismatches or any(found.failure for found in shipped.mismatches):
        return set()
    return unoptimized.outputs_beyond_tolerance() - shipped.outputs_beyond_tolerance()


def _findings(task: Task, unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    """Return the findings for the unoptimized run or, if that matches `--expected`, for the shipped options."""
    if unoptimized.mismatches:
        return _wrong_unoptimized(task, unoptimized, shipped, earlier)
    if task.settings.export:  # the tolerances of `ortcheck.torch.export` apply only to the unoptimized run
        return []
    return beyond_limit_as_shipped(shipped.mismatches, "--expected", Severity.ERROR)


def _wrong_unoptimized(task: Task, unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    """Return the finding that the unoptimized model differs from `--expected`, unless an earlier one explains that."""
    mismatch = unoptimized.mismatches[0]
    if any(found.stage is Stage.MODEL and found.kind is mismatch.kind for found in earlier.errors):
        return []  # a rule has already reported the cause
    explanation = "ortcheck could not trace the difference to a node."
    if mismatch.description:
        explanation = (
            "That is more than the model's reduced precision explains. "
            "Pass the float model as --reference to find the layers that cause it."
        )
    if not shipped.mismatches:
        explanation = f"At optimization level {shipped.comparison.candidate.level}, the outputs match."
    nodes = []
    samples = [mismatch.sample] if mismatch.sample else []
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
    """Return the largest difference from `--expected` for the report, with the limit that applies to it.

    The list is empty if nothing was compared. For a quantized or float16 output, the difference is measured as a loss.
    """
    figure = largest_difference("expected", judgements)
    comparison = judgements[0].comparison
    tolerance = comparison.tolerance
    if figure is None or not isinstance(tolerance, expected.FrameworkTolerance):
        return [figure] if figure else []
    # Samples can take branches that compute in different precisions, so report the most lenient limit.
    limit = max(tolerance.limit(sample, figure.output) for sample in comparison.samples)
    if limit == VISIBLE:
        is_label = figure.output in label_outputs(tolerance.model)  # a label's distance means nothing
        return [figure if is_label else replace(figure, limit=limit)]
    lossy = WithinLoss(tolerance.measure(limit), limit)
    as_lossy = [replace(one, comparison=replace(one.comparison, tolerance=lossy)) for one in judgements]
    return [largest_difference("expected", as_lossy) or figure]
