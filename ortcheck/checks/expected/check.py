"""Compares the model with `--expected`, unoptimized and with the options that it ships with.

The limits are wide, so a trade-off that the levels tolerate can be what takes a model beyond one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare import expected
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.difference import GROSS, compare_outputs
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.report.findings import beyond_limit_as_shipped
from ortcheck.results import Finding, Kind, Level, OutputDifference, Severity, Stage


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
        compared = {name for outputs in task.sampling.given.expected.values() for name in outputs}
        return CheckResult(
            findings=_findings(task, unoptimized, shipped, earlier),
            judged=replace(SampleCoverage.of(unoptimized), is_for_given_only=True),
            differences=_differences(judgements),
            right_only_as_shipped=compared if unoptimized.mismatches and not shipped.mismatches else (),
        )


def _findings(task: Task, unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    if unoptimized.mismatches:
        return _wrong_unoptimized(unoptimized, shipped, earlier)
    if task.settings.export:  # the export helper's margins are measured unoptimized
        return []
    if beyond := beyond_limit_as_shipped(shipped.mismatches, "--expected", Severity.ERROR):
        return beyond
    if isinstance(unoptimized.comparison.tolerance, expected.FrameworkTolerance):
        return _gross_loss(task, unoptimized) or _gross_loss(task, shipped)
    return []


def _wrong_unoptimized(unoptimized: Judgement, shipped: Judgement, earlier: Results) -> list[Finding]:
    mismatch = unoptimized.mismatches[0]
    if any(found.stage is Stage.MODEL and found.kind is mismatch.kind for found in earlier.errors):
        return []  # a rule has explained it
    explanation = "No node was found that explains it."
    if not shipped.mismatches:
        explanation = f"At level {shipped.comparison.candidate.level} it is as expected."
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR,
        mismatch.kind,
        Level.DISABLE,
        message=f"{mismatch}, compared with --expected",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation=explanation,
    )
    return [finding]


def _differences(judgements: Sequence[Judgement]) -> list[OutputDifference]:
    figure = largest_difference("expected", judgements)
    if figure is None:
        return []
    comparison = judgements[0].comparison
    if isinstance(comparison.tolerance, expected.FrameworkTolerance):
        # Another sample may take a branch in another precision.
        limit = max(comparison.tolerance.limit(sample, figure.output) for sample in comparison.samples)
        figure = replace(figure, limit=limit)
    return [figure]


def _gross_loss(task: Task, judgement: Judgement) -> list[Finding]:
    level = judgement.comparison.candidate.level
    for sample in judgement.candidate.accepted(judgement.comparison.samples):
        differences = compare_outputs(
            judgement.reference.outputs(sample) or {}, judgement.candidate.outputs(sample) or {}
        )
        output, worst = max(differences.items(), key=lambda item: item[1].loss)
        if worst.loss > GROSS:
            finding = Finding(
                Stage.MODEL if level is Level.DISABLE else Stage.SESSION,
                Severity.ERROR if task.settings.strict else Severity.WARNING,
                Kind.PRECISION,
                level,
                message=f"{output} is {worst.loss:.2g} from --expected in relative L2; a trade-off ends at {GROSS}",
                sample=sample.name,
                explanation="Give the float model as --reference to find the layers that do it.",
            )
            return [finding]
    return []
