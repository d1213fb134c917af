"""Puts what the searches found into the report's words."""

from collections.abc import Sequence

from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.investigate import Investigation
from ortcheck.results import Finding


def finding(fault: Fault, model: Model) -> Finding:
    mismatch = fault.mismatch
    return Finding(
        stage=fault.optimizer.stage,
        severity="error" if fault.is_error else "warning",
        kind="precision" if fault.is_trade_off else mismatch.kind,
        level=fault.optimizer.level,
        culprits=list(fault.culprits),
        nodes=list(tags.labels(model.proto, fault.nodes)),
        message=message(mismatch),
        sample=mismatch.sample.name if mismatch.sample and not mismatch.is_before_run else None,
        setting=str(fault.setting) if fault.setting else None,
    )


def message(mismatch: Mismatch) -> str:
    if mismatch.failure:
        return mismatch.failure.summary
    rounding = (
        f"; rounding explains {mismatch.noise:.1g}" if mismatch.noise and mismatch.error.size < float("inf") else ""
    )
    if mismatch.tensor == mismatch.output or mismatch.effect.structural:
        return f"{mismatch.output} {mismatch.effect}{rounding}"
    effect = f"{mismatch.output} {mismatch.effect}" if mismatch.effect else "No output moves on this sample"
    return f"{effect}. At the site, {mismatch.tensor} {mismatch.error}{rounding}"


def level_states(investigation: Investigation) -> dict[str, str]:
    """`ok`, `warning`, or the kind of the first error at each level."""
    states = {}
    for optimizer in investigation.optimizers:
        mismatches = [mismatch for where, mismatch in investigation.first_look if where is optimizer]
        states[optimizer.level] = _state(mismatches, investigation)
    # Without a sample, a level that loads is not yet known to be right.
    return {level: state for level, state in states.items() if investigation.samples or state != "ok"}


def _state(mismatches: Sequence[Mismatch], investigation: Investigation) -> str:
    real = [s for s in mismatches if not s.is_among(investigation.unconfirmed)]
    errors = [s for s in real if investigation.strict or not s.is_edge]
    if any(fault.is_trade_off and not fault.is_error for fault in investigation.faults):
        errors = [s for s in errors if any(s.resembles(fault.mismatch) for fault in investigation.errors)]
    return errors[0].kind if errors and investigation.errors else "warning" if real else "ok"
