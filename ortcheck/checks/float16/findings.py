"""The findings of the float16 check, and its entry among the tools."""

from collections.abc import Sequence
from dataclasses import replace

from ortcheck.checks.float16.causes import Cause
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.half_limits import LARGEST
from ortcheck.results import Finding, Float16Run, Kind, Level, Severity, Stage, TensorRange, ToolRun


def of_mismatches(mismatches: Sequence[Mismatch], causes: Sequence[Cause], severity: Severity) -> list[Finding]:
    """Return one finding for a converted model that fails, and one for each cause of wrong values."""
    worst = max(mismatches, key=lambda mismatch: mismatch.effect.size)
    seen = _of_mismatch(worst, severity)
    if worst.failure and (worst.is_before_run or not causes):
        later = replace(seen, kind=Kind.VALUES, message="Once the model runs, this changes its outputs", sample=None)
        return [seen, *(_of_cause(later, cause) for cause in causes)]
    return [_of_cause(seen, cause) for cause in causes] or [seen]


def of_trade_off(mismatches: Sequence[Mismatch]) -> Finding:
    """Return the warning for an error that is normal rounding, but large."""
    seen = _of_mismatch(max(mismatches, key=lambda mismatch: mismatch.effect.size), Severity.WARNING)
    advice = "It is mostly the rounding of the products with weights. With --strict or --atol, ortcheck cures it."
    return replace(seen, kind=Kind.PRECISION, explanation=advice)


def of_shipped_run(mismatch: Mismatch) -> Finding:
    """Return the error for a converted model that is wrong only with optimization on, where no optimizer was found."""
    seen = _of_mismatch(mismatch, Severity.ERROR)
    return replace(seen, level=mismatch.level, message=f"At level {mismatch.level}, {mismatch}")


def _of_mismatch(mismatch: Mismatch, severity: Severity) -> Finding:
    sample = mismatch.sample.name if mismatch.sample and not mismatch.is_before_run else None
    seen = Finding(Stage.FLOAT16, severity, mismatch.kind, Level.DISABLE, message=str(mismatch), sample=sample)
    if mismatch.failure:
        return replace(seen, nodes=[mismatch.failure.node] if mismatch.failure.node else [])
    by_what = (
        ", by NaN or infinity"
        if mismatch.effect.flips and not (mismatch.effect.is_discrete or mismatch.effect.is_integer)
        else ""
    )
    return replace(seen, message=f"With every float16 tensor rounded, {mismatch}{by_what}")


def _of_cause(seen: Finding, cause: Cause) -> Finding:
    start = cause.sites[0][0]
    explanation = f"It starts at {start}: {cause.reason}."
    if not cause.tensors:
        explanation = f"{cause.reason}."
    elif len(cause.sites) > 1:
        explanation = f"Of {len(cause.sites)} alike sites, the worst is {start}: {cause.reason}."
    nodes = [label for site in cause.sites for label in site]
    return replace(seen, culprits=[cause.trouble.value], nodes=nodes, explanation=explanation)


def summary(
    ranges: Sequence[TensorRange],
    *,
    was_converted: bool,
    is_named: bool,
    causes: Sequence[Cause] = (),
    error: float | None = None,
    tightest: TensorRange | None = None,
) -> ToolRun:
    """Build the report's entry. `error` and the tensor with the least headroom are those of a model that is right."""
    faulty = {tensor for cause in causes for tensor in cause.tensors}
    run = Float16Run(
        was_converted=was_converted,
        error=error,
        largest_tensor=tightest.tensor if tightest else None,
        headroom=round(LARGEST / tightest.peak, 2) if tightest else None,
        ranges=[replace(found, is_faulty=found.tensor in faulty) for found in ranges],
    )
    return ToolRun(Stage.FLOAT16.value, {}, [], {}, is_named, float16=run)
