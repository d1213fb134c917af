"""Convert the faults and mismatches of a search into findings for the report."""

from collections.abc import Sequence

from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import TARGETS, short_name
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.results import Finding, Kind, Severity, Stage
from ortcheck.rules import Rule


def of_fault(fault: Fault, stage: Stage, model: Model, rule: Rule | None) -> Finding:
    """Build the finding for a fault. `rule` is the rule that repaired it, if any, and supplies the explanation."""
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
        exception=mismatch.failure.exception if mismatch.failure else None,
    )


def _whose(fault: Fault, model: Model) -> str | None:
    """Explain whether the provider alone or the provider with an optimizer causes a fault. None on the CPU."""
    if fault.provider is None:
        return None
    provider = short_name(fault.provider)
    host = "this machine" if provider in TARGETS else "the CPU"
    if fault.culprits:
        return f"The fault needs both: {provider} is correct without this optimizer, and {host} is correct with it."
    operators = sorted(tags.operators(model.proto, fault.nodes)) or ["model"]
    what = f"this {operators[0]}" if len(operators) == 1 else f"these nodes ({', '.join(operators)})"
    return f"No optimizer is to blame: {provider} gets {what} wrong, and {host} does not."


def beyond_limit_as_shipped(mismatches: Sequence[Mismatch], against: str, severity: Severity) -> list[Finding]:
    """Return a finding for a model that meets a limit unoptimized, but exceeds it with its deployed options.

    Failures to load or run are skipped, as the check of the optimization levels reports those.
    """
    for mismatch in mismatches:
        if mismatch.sample and not mismatch.failure:
            finding = Finding(
                Stage.SESSION,
                severity,
                mismatch.kind,
                mismatch.level,
                message=f"{mismatch}, compared with {against}",
                sample=mismatch.sample.name,
                explanation="With optimization disabled, the model is within the limit.",
            )
            return [finding]
    return []
