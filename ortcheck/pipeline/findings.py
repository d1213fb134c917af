"""Puts what the searches found into the report's words."""

from collections.abc import Sequence

from ortcheck.compare.mismatch import Symptom
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.investigate import Investigation
from ortcheck.results import Finding


def finding(fault: Fault, model: Model) -> Finding:
    symptom = fault.symptom
    return Finding(
        stage=fault.optimizer.stage,
        severity="error" if fault.is_error else "warning",
        kind="precision" if fault.is_trade_off else symptom.kind,
        level=fault.optimizer.level,
        culprits=list(fault.culprits),
        nodes=list(tags.labels(model.proto, fault.nodes)),
        message=message(symptom),
        sample=symptom.sample.name if symptom.sample and not symptom.is_before_run else None,
        setting=str(fault.setting) if fault.setting else None,
    )


def message(symptom: Symptom) -> str:
    if symptom.failure:
        return symptom.failure.plain
    rounding = f"; rounding explains {symptom.noise:.1g}" if symptom.noise and symptom.error.size < float("inf") else ""
    if symptom.tensor == symptom.output or symptom.effect.mismatch:
        return f"{symptom.output} {symptom.effect}{rounding}"
    effect = f"{symptom.output} {symptom.effect}" if symptom.effect else "No output moves on this sample"
    return f"{effect}. At the site, {symptom.tensor} {symptom.error}{rounding}"


def level_states(investigation: Investigation) -> dict[str, str]:
    """`ok`, `warning`, or the kind of the first error at each level."""
    states = {}
    for optimizer in investigation.optimizers:
        symptoms = [symptom for where, symptom in investigation.first_look if where is optimizer]
        states[optimizer.level] = _state(symptoms, investigation)
    # Without a sample, a level that loads is not yet known to be right.
    return {level: state for level, state in states.items() if investigation.samples or state != "ok"}


def _state(symptoms: Sequence[Symptom], investigation: Investigation) -> str:
    real = [s for s in symptoms if not s.is_among(investigation.unconfirmed)]
    errors = [s for s in real if investigation.strict or not s.is_edge]
    if any(fault.is_trade_off and not fault.is_error for fault in investigation.faults):
        errors = [s for s in errors if any(s.resembles(fault.symptom) for fault in investigation.errors)]
    return errors[0].kind if errors and investigation.errors else "warning" if real else "ok"
