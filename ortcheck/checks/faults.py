"""Turns a fault search into a `CheckResult`. The checks of optimization levels and of offline tools share this."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ortcheck.checks.fault_runs import fault_runs_of
from ortcheck.checks.result import CheckResult, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import VISIBLE, worst_output
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search, find_faults
from ortcheck.repair.fewest import EditPlan
from ortcheck.report import bug_report, figures, findings
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.variants.session import Session
from ortcheck.variants.unpadded import Padding

_ONLY_PADDING = "On these samples, the outputs change only at positions that the mask marks as padding."
_FLOAT16_ROUNDING = (
    "No single node is far off, but float16 rounding adds up there. Generated inputs exaggerate this; "
    "only real --inputs show whether it matters."
)
_ONLY_OPTIMIZED = (
    "The converted model is right with optimization disabled. ONNX Runtime's optimizers break it when it is loaded."
)


def result_of(task: Task, search: Search, stage: Stage, plan: EditPlan | None = None) -> CheckResult:
    """Build a check's result from a fault search: the findings, their reproducers and the sample coverage.

    `plan` holds the edits of a fix, and is None if no fix was searched for.
    """
    found, reproducers = [], []
    for fault in _faults_to_report(search, plan):
        finding = findings.of_fault(fault, stage, search.model, plan.rules.get(fault) if plan else None)
        if not task.is_proof and _moves_only_padding(task, search, fault):
            finding = replace(finding, explanation=f"{_ONLY_PADDING} {finding.explanation or ''}".rstrip())
        # Warnings about a fix under verification never reach the report, so they need no reproducer.
        is_reported = fault.is_error or not task.is_proof
        if is_reported and (fault_runs := fault_runs_of(fault, search, plan)):
            finding = replace(finding, drawings=figures.of_fault(fault, fault_runs))
            if fault.real_values is not None:
                write = partial(bug_report.write, fault=fault, fault_runs=fault_runs, finding=finding)
                reproducers.append((finding, write))
        found.append(finding)
    figure = largest_difference("unoptimized" if stage is Stage.SESSION else str(stage), search.judgements)
    return CheckResult(
        findings=[*found, *_float16_rounding(search)],
        judged=None if search.policy.only_warns else _coverage(search),
        unchecked=None if search.is_decided else _why_incomplete(task, search),
        differences=[figure] if figure else [],
        notes=_caveats(search),
        reproducers=reproducers,
        profiles=figures.profile(search),
    )


def _float16_rounding(search: Search) -> list[Finding]:
    """Return a list with one warning for the largest difference that was accepted as float16 rounding, if any was."""
    accepted = [mismatch for judgement in search.judgements for mismatch in judgement.float16_rounding]
    if not accepted:
        return []
    worst = max(accepted, key=lambda mismatch: mismatch.effect.size)
    finding = Finding(
        Stage.SESSION,
        Severity.WARNING,
        Kind.PRECISION,
        worst.level,
        message=str(worst),
        explanation=_FLOAT16_ROUNDING,
        sample=worst.sample.name if worst.sample else None,
        provider=search.comparison.candidate.options.provider.name,
    )
    return [finding]


def search_as_shipped(task: Task, product: Model, options: SessionOptions) -> Search:
    """Search for faults that ONNX Runtime's optimizers cause in the converted model `product`, on the CPU."""
    proto = walk.copy(product.proto)
    tags.renew(proto)  # the nodes that the conversion added have no tags yet
    model = replace(product, proto=proto)
    candidate = Session(task.runtime, model, replace(options, provider=Provider()), is_exact=True)
    comparison = task.comparison(candidate, task.usual_samples).on(model)
    return find_faults([comparison], task.policy, task.progress)


def result_as_shipped(task: Task, search: Search, stage: Stage) -> CheckResult:
    """Build a check's result from the errors that `search_as_shipped` found.

    Warnings, such as precision trade-offs, are dropped: the levels check reports those.
    """
    result = result_of(task, replace(search, faults=search.errors), stage)
    explained = {id(finding): replace(finding, explanation=_ONLY_OPTIMIZED) for finding in result.findings}
    reproducers = [(explained[id(finding)], write) for finding, write in result.reproducers]
    return replace(result, findings=list(explained.values()), reproducers=reproducers)


def level_states(search: Search) -> dict[Level, str]:
    """Return the state of each optimization level: `ok`, `warning`, or the kind of its first error."""
    states = {}
    for judgement in search.judgements:
        candidate = judgement.comparison.candidate
        at_level = [mismatch for mismatch in search.mismatches if mismatch.level is candidate.level]
        mismatches = [mismatch for mismatch in at_level if not mismatch.is_excused_by(search.harmless)]
        if errors := _errors_among(mismatches, search):
            states[candidate.level] = errors[0].kind.value
        elif mismatches or judgement.float16_rounding:
            states[candidate.level] = "warning"
        elif search.comparison.samples:  # with no samples, a level that loads is not known to be right
            states[candidate.level] = "ok"
    return states


def _errors_among(mismatches: Sequence[Mismatch], search: Search) -> list[Mismatch]:
    """Return the mismatches that count as errors, leaving out those caused only by a tolerated trade-off."""
    if not search.errors:
        return []
    errors = list(filter(search.policy.is_error, mismatches))
    if not search.tolerated:
        return errors

    def belongs_to_an_error(mismatch: Mismatch) -> bool:
        return any(mismatch.resembles(fault.mismatch) for fault in search.errors)

    return list(filter(belongs_to_an_error, errors))


def _moves_only_padding(task: Task, search: Search, fault: Fault) -> bool:
    """Return True if the fault visibly changes outputs, but only at positions that a mask marks as padding."""
    masks = task.sampling.masks
    if not masks or fault.mismatch.kind is not Kind.VALUES:
        return False
    padding = Padding(search.model, masks)
    moves = False
    for judgement in search.judgements:
        for sample, (want, got) in judgement.ordinary_outputs.items():
            moves |= worst_output(want, got)[1].size > VISIBLE
            if worst_output(padding.hidden(sample, want), padding.hidden(sample, got))[1].size > VISIBLE:
                return False
    return moves and not fault.mismatch.is_on_edge_sample


def _coverage(search: Search) -> SampleCoverage:
    """Sort the search's samples into agreeing, differing and inconclusive.

    A sample with only a warning or a harmless difference counts as agreeing, because the search went on past those.
    """
    baseline = search.judgements[-1].baseline
    errors = [mismatch for mismatch in search.mismatches if search.errors and search.policy.is_error(mismatch)]
    differed = {mismatch.sample: str(mismatch) for mismatch in errors if mismatch.sample}
    inconclusive = {sample: why for sample, why in search.inconclusive.items() if sample not in differed}
    others = {*differed, *inconclusive, *search.skipped}
    agreed = [sample for sample in baseline.accepted(search.comparison.samples) if sample not in others]
    if search.comparison.tolerance is None:
        # Graph regions were compared, so the outputs need not vary. `Search.why_incomplete` checks the regions.
        return SampleCoverage(agreed, differed, inconclusive)
    usual = [sample for sample in agreed if sample.origin is not Origin.EDGE]
    outputs = {sample: baseline.outputs(sample) or {} for sample in usual}
    return SampleCoverage(agreed, differed, inconclusive, outputs, search.model)


def _faults_to_report(search: Search, plan: EditPlan | None) -> list[Fault]:
    """List the search's faults and those found only while planning the repair, errors first."""
    faults = list(search.faults)
    if plan:
        known: set[str] = set()
        for fault in faults:
            known.update(fault.culprits)
        faults += [fault for fault in plan.later_faults if not known.issuperset(fault.culprits)]
    return sorted(faults, key=lambda fault: not fault.is_error)


def _why_incomplete(task: Task, search: Search) -> str | None:
    """Return why the search may have missed a fault, or None if it was complete."""
    if not task.settings.needs_evidence:
        return search.interruption
    try:
        return search.why_incomplete()
    except UncheckedError as error:
        return str(error)


def _caveats(search: Search) -> list[str]:
    """Return notes on the limits of the search that do not affect the verdict."""
    notes = []
    if search.harmless and not search.policy.only_warns:
        notes.append(
            "An intermediate tensor changed, but this is not counted as a fault: no output changed, "
            "and the nodes around it give the right result when they run on their own."
        )
    unsplit = [judgement.comparison.candidate for judgement in search.judgements if judgement.is_by_outputs_alone]
    if unsplit:
        notes.append(
            f"Only the outputs were compared for {unsplit[0]}, because its intermediate tensors could not be compared."
        )
    if search.interruption and (search.errors or search.policy.only_warns):
        notes.append(f"The search stopped early, so there may be more faults: {search.interruption}")
    return notes
