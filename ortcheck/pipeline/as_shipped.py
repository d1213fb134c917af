"""Holds `--expected`, and a lossy file's reference, against the options that the model ships with too.

Their limits are wide, so a trade-off that the levels tolerate can be what takes a model beyond one.
"""

from dataclasses import replace

from ortcheck.compare.comparison import Judgement
from ortcheck.compare.difference import GROSS, compare_outputs
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.diagnose import expected
from ortcheck.pipeline.samples import shipped_options
from ortcheck.pipeline.task import Task
from ortcheck.report.checked import Held
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.variants.session import AsWritten


def hold_expected(task: Task) -> Held:
    """That the model matches with optimization off is part of its diagnosis."""
    comparison = expected.comparison(task.sampling)
    if comparison is None:
        return Held()
    unoptimized = compare(comparison)
    options = shipped_options(task)
    shipped = compare(comparison.against(AsWritten(task.runtime, task.subject.model, options)))
    figure = largest_difference("expected", [unoptimized, shipped])
    tolerance = comparison.tolerance
    if figure and isinstance(tolerance, expected.FrameworkTolerance):
        figure = replace(figure, limit=tolerance.limit(comparison.samples[0], figure.output))

    if unoptimized.mismatches or task.settings.export:  # the export helper's margins are measured unoptimized
        return Held(figure)
    if beyond := beyond_the_limit(shipped, "--expected"):
        return Held(figure, beyond)
    if isinstance(tolerance, expected.FrameworkTolerance):
        return Held(figure, warning=_gross_loss(task, unoptimized) or _gross_loss(task, shipped))
    return Held(figure)


def beyond_the_limit(shipped: Judgement, against: str) -> Finding | None:
    """For a model that is within it unoptimized. A level that fails is found with the levels."""
    for mismatch in shipped.mismatches:
        if mismatch.sample and mismatch.sample.origin is Origin.GIVEN and not mismatch.failure:
            return Finding(
                Stage.SESSION,
                Severity.ERROR,
                mismatch.kind,
                mismatch.level,
                message=f"{mismatch}, compared with {against}",
                sample=mismatch.sample.name,
                explanation="With optimization off it is within the limit.",
            )
    return None


def _gross_loss(task: Task, judgement: Judgement) -> Finding | None:
    level = judgement.comparison.candidate.level
    for sample in judgement.candidate.accepted(judgement.comparison.samples):
        differences = compare_outputs(
            judgement.reference.outputs(sample) or {}, judgement.candidate.outputs(sample) or {}
        )
        output, worst = max(differences.items(), key=lambda item: item[1].loss)
        if worst.loss > GROSS:
            return Finding(
                Stage.MODEL if level is Level.DISABLE else Stage.SESSION,
                Severity.ERROR if task.settings.strict else Severity.WARNING,
                Kind.PRECISION,
                level,
                message=f"{output} is {worst.loss:.2g} from --expected in relative L2; a trade-off ends at {GROSS}",
                sample=sample.name,
                explanation="Give the float model as --reference to find the layers that do it.",
            )
    return None
