"""Puts the check in float16 into the report's terms."""

import math
from dataclasses import replace

from ortcheck.float16.causes import Cause
from ortcheck.float16.limits import LARGEST
from ortcheck.report.checked import Float16Check
from ortcheck.report.fixes import fixed_model_name
from ortcheck.report.render.words import count
from ortcheck.results import Finding, Fix, Float16Run, Kind, Level, Severity, Stage, ToolRun


def findings(checked: Float16Check) -> list[Finding]:
    """One for a converted model that fails, and one for each cause of wrong values."""
    if not checked.mismatches:
        return []
    worst = max(checked.mismatches, key=lambda mismatch: mismatch.effect.size)
    seen = Finding(
        Stage.FLOAT16,
        Severity.ERROR if checked.is_error else Severity.WARNING,
        worst.kind,
        Level.DISABLE,
        message=str(worst),
        sample=worst.sample.name if worst.sample and not worst.is_before_run else None,
    )
    if worst.failure:
        failed = replace(seen, nodes=[worst.failure.node] if worst.failure.node else [])
        later = replace(seen, kind=Kind.VALUES, message="Once the model runs, this changes its outputs", sample=None)
        if worst.is_before_run or not checked.causes:
            return [failed, *(_of_cause(later, cause) for cause in checked.causes)]
    else:
        by_what = ", by NaN or infinity" if worst.effect.flips and not worst.effect.is_discrete else ""
        seen = replace(seen, message=f"With every float16 tensor rounded, {worst}{by_what}")
    if checked.is_trade_off:
        advice = "It is mostly the rounding of the products with weights. With --strict or --atol, ortcheck cures it."
        return [replace(seen, kind=Kind.PRECISION, explanation=advice)]
    return [_of_cause(seen, cause) for cause in checked.causes] or [seen]


def _of_cause(seen: Finding, cause: Cause) -> Finding:
    start = cause.sites[0][0]
    explanation = f"It starts at {start}: {cause.reason}."
    if not cause.tensors:
        explanation = f"{cause.reason}."
    elif len(cause.sites) > 1:
        explanation = f"Of {len(cause.sites)} alike sites, the worst is {start}: {cause.reason}."
    nodes = [label for site in cause.sites for label in site]
    return replace(seen, culprits=[cause.trouble.value], nodes=nodes, explanation=explanation)


def fix(checked: Float16Check) -> Fix | None:
    """None if nothing was proved."""
    cure = checked.cure
    if cure is None:
        return None
    share = math.floor(1000 * cure.share_in_half) / 1000  # rounded down, so that 100% means all
    return Fix(
        tool=Stage.FLOAT16.value,
        model=fixed_model_name(Stage.FLOAT16),
        edits=[f"kept {count(cure.nodes_kept, 'node')} in float32, and {share:.1%} of the weights in float16"],
        new_samples=checked.new_samples,
        recipe=cure.recipe,
        proved_on=[cure.judgements[0].comparison.runtime.version],
        node_block_list=cure.node_block_list,
    )


def notes(checked: Float16Check) -> list[str]:
    """With a word on a fix that has no recipe."""
    if checked.cure and checked.was_converted and not checked.cure.recipe:
        own = (
            "ONNX Runtime's converter cannot write the fixed float16 model, so ortcheck did: run it again to remake it."
        )
        return [*checked.notes, own]
    return checked.notes


def run(checked: Float16Check) -> ToolRun | None:
    """None if nothing was run."""
    if checked.error is None and not checked.mismatches:
        return None
    faulty = {tensor for cause in checked.causes for tensor in cause.tensors}
    tightest = checked.tightest
    summary = Float16Run(
        was_converted=checked.was_converted,
        error=checked.error,
        largest_tensor=tightest.tensor if tightest else None,
        headroom=round(LARGEST / tightest.peak, 2) if tightest else None,
        ranges=[replace(found, is_faulty=found.tensor in faulty) for found in checked.ranges],
    )
    return ToolRun(Stage.FLOAT16.value, {}, [], {}, checked.is_named, float16=summary)
