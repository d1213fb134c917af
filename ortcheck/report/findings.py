"""Puts what a search found into the report's terms."""

from collections.abc import Sequence

from ortcheck.compare.largest import largest_difference
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import short_name
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search
from ortcheck.results import Finding, Kind, Level, Severity, Stage
from ortcheck.rules import Rule


def of_fault(fault: Fault, stage: Stage, model: Model, rule: Rule | None) -> Finding:
    """`rule` is the one that cured it, if any."""
    mismatch = fault.mismatch
    return Finding(
        stage=stage,
        severity=Severity.ERROR if fault.is_error else Severity.WARNING,
        kind=Kind.PRECISION if fault.is_trade_off else mismatch.kind,
        level=mismatch.level,
        culprits=list(fault.culprits),
        nodes=list(tags.labels(model.proto, fault.nodes)),
        message=str(mismatch),
        sample=mismatch.sample.name if mismatch.sample and not mismatch.is_before_run else None,
        setting=str(fault.setting) if fault.setting else None,
        explanation=rule.explanation if rule else _whose(fault, model),
        provider=fault.provider,
    )


def _whose(fault: Fault, model: Model) -> str | None:
    """For a fault that the CPU does not have."""
    if fault.provider is None:
        return None
    provider = short_name(fault.provider)
    if fault.culprits:
        return f"It takes both: {provider} is right without this step, and the CPU is right with it."
    operators = ", ".join(sorted(tags.operators(model.proto, fault.nodes)))
    return f"No optimizer is to blame: {provider} goes wrong on this {operators or 'model'}, and the CPU does not."


def of_narrow_provider(search: Search) -> Finding:
    """A trade-off of the whole provider, which has no place in the model."""
    candidate = search.comparison.candidate
    figure = largest_difference("", search.judgements)
    assert figure
    amount = "differs" if figure.error is None else f"is off by {figure.error:.2g} of its peak"
    return Finding(
        Stage.SESSION,
        Severity.ERROR if search.policy.strict else Severity.WARNING,
        Kind.PRECISION,
        candidate.level,
        message=f"{figure.output} {amount}",
        explanation="It computes float32 with fewer bits, as TF32 and float16 do. Its options may switch that off.",
        provider=candidate.options.provider.name,
    )


def level_states(search: Search) -> dict[Level, str]:
    """`ok`, `warning`, or the kind of the first error at each level."""
    states = {}
    for candidate in search.candidates:
        at_level = [mismatch for mismatch in search.mismatches if mismatch.level is candidate.level]
        mismatches = [mismatch for mismatch in at_level if not mismatch.is_among(search.harmless)]
        if errors := _errors_among(mismatches, search):
            states[candidate.level] = errors[0].kind.value
        elif mismatches:
            states[candidate.level] = "warning"
        elif search.comparison.samples:  # without one, a level that loads is not yet known to be right
            states[candidate.level] = "ok"
    return states


def _errors_among(mismatches: Sequence[Mismatch], search: Search) -> list[Mismatch]:
    if not search.errors:
        return []
    errors = list(filter(search.policy.is_error, mismatches))
    if search.tolerated:  # some of them are only the trade-off
        return [mismatch for mismatch in errors if any(mismatch.resembles(fault.mismatch) for fault in search.errors)]
    return errors
