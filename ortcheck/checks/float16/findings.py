"""Builds the findings of the float16 check, and its entry in the report's list of tools."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ortcheck.checks.float16.causes import Cause
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.float16_limits import LARGEST
from ortcheck.results import Finding, Float16Run, Kind, Level, Severity, Stage, TensorRange, ToolRun


def of_mismatches(mismatches: Sequence[Mismatch], causes: Sequence[Cause], severity: Severity) -> list[Finding]:
    """Return the findings for a wrong float16 model: one for each cause, or a single one if no cause is known.

    A model that does not load gets a finding for that failure too, before those of the causes.
    """
    worst = max(mismatches, key=lambda mismatch: mismatch.effect.size)
    finding = _of_mismatch(worst, severity)
    if worst.failure and (worst.is_before_run or not causes):
        message = "Once the model loads, float16 also makes its outputs wrong"
        later = replace(finding, kind=Kind.VALUES, message=message, sample=None)
        return [finding, *(_of_cause(later, cause) for cause in causes)]
    return [_of_cause(finding, cause) for cause in causes] or [finding]


def of_trade_off(mismatches: Sequence[Mismatch]) -> Finding:
    """Return the warning for a float16 error that is large, but comes mostly from normal rounding."""
    finding = _of_mismatch(max(mismatches, key=lambda mismatch: mismatch.effect.size), Severity.WARNING)
    advice = (
        "Most of this error is normal float16 rounding in MatMul, Conv and similar nodes that have weights. "
        "Pass --strict to treat it as an error and get a fix, or set your own limit with --atol."
    )
    return replace(finding, kind=Kind.PRECISION, explanation=advice)


def of_shipped_run(mismatch: Mismatch) -> Finding:
    """Return the error for a converted model that is wrong only with optimization enabled.

    It is used when the mismatch could not be traced to an optimizer.
    """
    finding = _of_mismatch(mismatch, Severity.ERROR)
    return replace(finding, level=mismatch.level, message=f"At level {mismatch.level}, {mismatch}")


def _of_mismatch(mismatch: Mismatch, severity: Severity) -> Finding:
    """Return a finding that describes what was observed, without a cause."""
    sample = mismatch.sample.name if mismatch.sample and not mismatch.is_before_run else None
    finding = Finding(Stage.FLOAT16, severity, mismatch.kind, Level.DISABLE, message=str(mismatch), sample=sample)
    if mismatch.failure:
        return replace(finding, nodes=[mismatch.failure.node] if mismatch.failure.node else [])
    message = f"With every float16 tensor rounded, {mismatch}"
    if mismatch.effect.flips and not (mismatch.effect.is_discrete or mismatch.effect.is_integer):
        message += ", because of NaN or infinite values"
    return replace(finding, message=message)


def _of_cause(finding: Finding, cause: Cause) -> Finding:
    """Return a copy of `finding` with the cause's nodes and explanation added."""
    start = cause.sites[0][0]
    explanation = f"The error starts at {start}: {cause.reason}."
    if not cause.tensors:
        explanation = f"{cause.reason}."
    elif len(cause.sites) > 1:
        explanation = f"This happens in {len(cause.sites)} similar places. The worst is {start}: {cause.reason}."
    nodes = list(chain.from_iterable(cause.sites))
    if len(nodes) == 1:
        explanation += " Keep this node in float32."
    else:
        explanation += " Keep these nodes, and any tensors between them, in float32."
    return replace(finding, culprits=[cause.trouble.value], nodes=nodes, explanation=explanation)


def summary(
    ranges: Sequence[TensorRange],
    *,
    was_converted: bool,
    is_named: bool,
    causes: Sequence[Cause] = (),
    error: float | None = None,
    tightest: TensorRange | None = None,
) -> ToolRun:
    """Build the float16 entry of the report's list of tools.

    `error` (the largest loss) and `tightest` (the tensor closest to overflowing) are given only for a model that
    passed.
    """
    faulty = set(chain.from_iterable(cause.tensors for cause in causes))
    run = Float16Run(
        was_converted=was_converted,
        error=error,
        largest_tensor=tightest.tensor if tightest else None,
        headroom=round(LARGEST / tightest.peak, 2) if tightest else None,
        ranges=[replace(found, is_faulty=found.tensor in faulty) for found in ranges],
    )
    return ToolRun(Stage.FLOAT16.value, {}, [], {}, is_named, float16=run)
