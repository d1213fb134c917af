"""Turns the checks' results into the verdict. This is the only module that can decide on `pass`.

A pass covers only what was judged. So a check that found no error must also show that it judged each of the user's
samples and each size requested with `--dim` or `--shape`, on outputs that could have revealed a fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare import evidence
from ortcheck.report.render.words import count
from ortcheck.results import Finding, Origin, OutputDifference, Severity, Stage, Verdict
from ortcheck.runtime.trial import Sample


@dataclass(frozen=True)
class Gaps:
    """Messages about what the checks did not judge."""

    reasons: list[str]
    """The gaps that keep the model from passing."""
    notes: list[str]
    """The gaps that are reported but do not affect the verdict."""


def decide(findings: Sequence[Finding], why_unchecked: str | None) -> Verdict:
    """Return the verdict for a list of findings. An error decides it even if something else went unchecked."""
    stages = {finding.stage for finding in findings if finding.severity is Severity.ERROR}
    if Stage.MODEL in stages:
        return Verdict.BROKEN
    if stages:
        return Verdict.FAULT
    return Verdict.UNCHECKED if why_unchecked else Verdict.PASS


def state(findings: Sequence[Finding], why_unchecked: str | None) -> str:
    """Return a check's cell in the table of results: the kind of its first error, `unchecked`, `warning` or `ok`."""
    for finding in findings:
        if finding.severity is Severity.ERROR:
            return finding.kind
    if why_unchecked:
        return Verdict.UNCHECKED
    return "warning" if findings else "ok"


def gaps(task: Task, checks: Sequence[Check], results: Results) -> Gaps:
    """Collect what each check left unjudged, split into reasons that prevent a pass and mere notes."""
    general, of_options, optional, notes = [], [], [], []
    for check in checks:
        result = results.by_check.get(check)
        if result is None:
            continue
        reason = why_unchecked(task, result)
        if reason is None:
            notes += _inconclusive_notes(check, result)
        elif result.is_optional:
            optional.append((check.name or check.column.capitalize(), reason))
        elif check.name:
            of_options.append(f"{check.name} was not checked: {reason}")
        else:
            general.append(reason)
    notes += [f"{name} was not checked: {reason}" for name, reason in optional if reason not in general]
    # A problem that stops one of the basic checks usually stops all later checks too, so report only the first.
    reasons = general[:1] or of_options
    if not reasons and not results.errors:
        skipped = [check for check in checks if check.is_requested and check not in results.by_check]
        reasons = [f"{check.name or 'the model'} was not checked." for check in skipped]
        reasons += filter(None, map(_unexplained_difference, results.all))
    return Gaps(reasons, notes)


def _unexplained_difference(result: CheckResult) -> str | None:
    """Return a message if a check measured a difference beyond its limit but has no finding, or else None.

    Without this, the report could show a pass together with a difference that exceeds the limit.
    """
    beyond = next(filter(_is_beyond_limit, result.differences), None)
    if beyond is None or result.findings:
        return None
    return f"the difference in {beyond.output} (against {beyond.against}) exceeds its limit, but no cause was found."


def why_unchecked(task: Task, result: CheckResult) -> str | None:
    """Return why a check is incomplete or covered too little for a pass, or None if it is not.

    Sample coverage is not examined for a check that found errors.
    """
    if result.unchecked or result.errors:
        return result.unchecked
    return why_not_covered(task, result.judged) if result.judged else None


def why_not_covered(task: Task, coverage: SampleCoverage) -> str | None:
    """Return why the judged samples are not enough for a pass, or None if they are.

    They must include each of the user's samples, a sample of each requested size, and a sample that is not an edge
    case. If only outputs were compared, those must not be constant, empty or NaN throughout.
    """
    judged = set(coverage.judged)
    usual = task.sampling.drawn.usual  # only samples that ran: a required sample that fails is a separate error
    for sample in usual:
        is_exempt = coverage.is_for_expected_only and sample not in task.sampling.given.expected
        if sample.origin is Origin.GIVEN and sample not in judged and not is_exempt:
            return _why_not_judged([sample], coverage)
    sizes = [] if coverage.is_for_expected_only else task.sampling.named_sizes
    for size in sizes:
        of_this_size = list(filter(size.is_in, usual))
        # A check may have drawn samples of its own, so any of this size will do.
        if of_this_size and not any(size.is_in(sample) and sample.origin is not Origin.EDGE for sample in judged):
            return f"at {size.option}, {_why_not_judged(of_this_size, coverage)}"

    # If some samples are inconclusive, at least one must really agree. One that differs with a warning is not enough.
    evidential = coverage.agreed if coverage.inconclusive else coverage.judged
    if all(sample.origin is Origin.EDGE for sample in evidential):
        return _why_not_judged([*coverage.inconclusive, *usual], coverage)
    if not task.settings.needs_evidence:
        return None
    export = task.settings.export
    if export and (frozen := export.maybe_frozen - task.model.index.value_dependent):
        return (
            f"{min(frozen)} is a constant in the file, but in PyTorch it depends on the inputs through a Python value, "
            "as from .item(); compute it with tensors only, or give --inputs that change it."
        )
    outputs = {sample: values for sample, values in coverage.outputs.items() if sample.origin is not Origin.EDGE}
    if reason := evidence.why_no_evidence(task.model, outputs, coverage.source):
        return reason
    for size in sizes:
        at_size = {sample: values for sample, values in outputs.items() if size.is_in(sample)}
        if reason := evidence.why_nothing_compared(task.model, at_size):
            return f"at {size.option}, {reason}"
    return None


def _why_not_judged(samples: Sequence[Sample], coverage: SampleCoverage) -> str:
    """Return a message about the first inconclusive sample or, if none is, that the first sample was not judged."""
    for sample in samples:
        if sample in coverage.inconclusive:
            return f"the result on {sample.name} is inconclusive: {coverage.inconclusive[sample]}."
    return f"{samples[0].name} was not judged." if samples else "no sample was judged."


def _is_beyond_limit(difference: OutputDifference) -> bool:
    size = difference.loss if difference.limit_on == "loss" else difference.error
    return size is not None and difference.limit is not None and size > difference.limit


def _inconclusive_notes(check: Check, result: CheckResult) -> list[str]:
    """Return a list with one note that counts a check's inconclusive samples, or an empty list if there are none."""
    if not (result.judged and result.judged.inconclusive):
        return []
    sample, why = next(iter(result.judged.inconclusive.items()))
    for_whom = f" for {check.name}" if check.name else ""
    samples = count(len(result.judged.inconclusive), "sample")
    return [f"{samples} could not be judged{for_whom}. On {sample.name}, {why}."]
