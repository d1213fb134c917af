"""Computes the largest output difference of a comparison, which the report shows whether or not it passed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ortcheck.compare.comparison import Judgement
from ortcheck.compare.metrics import scores
from ortcheck.compare.metrics.difference import Difference, compare_outputs
from ortcheck.compare.metrics.loss import Loss, WithinLoss, worst_loss
from ortcheck.compare.metrics.tolerance import AllClose
from ortcheck.results import OutputDifference


def largest_difference(against: str, judgements: Sequence[Judgement]) -> OutputDifference | None:
    """Return the report's figures for the output that differs most in any judgement, or None if no candidate ran.

    Edge-case and inconclusive samples are left out. `against` names the comparison in the report.
    """
    tolerance = judgements[0].comparison.tolerance
    runs = {judgement: judgement.ordinary_outputs for judgement in judgements}
    found = []
    for by_sample in runs.values():
        for want, got in by_sample.values():
            differences = compare_outputs(want, got)
            found += [(name, differences[name]) for name in scores.without_kv_cache(differences)]
    if not found:
        return None

    def error_of(difference: Difference) -> float:
        # `--atol` and `--rtol` do not put huge values on a separate scale, so the figure beside them must not either.
        if isinstance(tolerance, AllClose) and difference.size < math.inf:
            return difference.overall
        return difference.size

    loss = _worst_loss(judgements)
    if loss and loss[1].size:  # with a limit on the loss, report the output that has the largest loss
        found = [item for item in found if item[0] == loss[0]]
    output, worst = max(found, key=lambda item: error_of(item[1]))
    agreements = [scores.agreement(one.comparison.candidate.model, pairs.values()) for one, pairs in runs.items()]
    figure = OutputDifference(
        against,
        output,
        error=_rounded(error_of(worst)),
        relative_l2=_rounded(max(difference.loss for _, difference in found)),
        limit=_as_share(tolerance, worst) if isinstance(tolerance, AllClose) else None,
        top_class_agreement=min((share for share, _ in agreements if share is not None), default=None),
        kl_divergence=max((divergence for _, divergence in agreements if divergence is not None), default=None),
    )
    if loss is None or not isinstance(tolerance, WithinLoss):
        return figure
    return replace(figure, loss=_rounded(loss[1].size), limit=_rounded(tolerance.limit), limit_on="loss")


def _worst_loss(judgements: Sequence[Judgement]) -> tuple[str, Loss] | None:
    """Return the name and loss of the worst output, or None if no comparison has a `WithinLoss` tolerance."""
    found = []
    for judgement in judgements:
        if isinstance(tolerance := judgement.comparison.tolerance, WithinLoss):
            found.append(worst_loss(tolerance.losses(judgement.ordinary_outputs)))
    return max(found, key=lambda item: item[1].size, default=None)


def _as_share(tolerance: AllClose, difference: Difference) -> float | None:
    """Return the error that `--atol` and `--rtol` allow at an output's largest value, as a fraction of that value.

    The result is None if the output has no numeric error, from which that value would be recovered.
    """
    if not difference.overall:
        return None
    peak = difference.absolute / difference.overall
    return _rounded(tolerance.atol / peak + tolerance.rtol)


def _rounded(value: float) -> float | None:
    """Round to three significant digits. Return None for NaN and infinity, which JSON cannot hold."""
    return float(f"{value:.3g}") if math.isfinite(value) else None
