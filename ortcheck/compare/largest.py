"""The figure that a report gives for a comparison, whether it passed or not."""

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
    """Return the worst difference of these candidates, or None if none ran. Edge samples and doubts are left out."""
    tolerance = judgements[0].comparison.tolerance
    runs = {judgement: judgement.usual_runs for judgement in judgements}
    found = []
    for want, got in (pair for by_sample in runs.values() for pair in by_sample.values()):
        differences = compare_outputs(want, got)
        found += [(name, differences[name]) for name in scores.read_by_users(differences)]
    if not found:
        return None

    # `--atol` and `--rtol` give huge values no peak of their own.
    def error_of(difference: Difference) -> float:
        return difference.overall if isinstance(tolerance, AllClose) and difference.size < math.inf else difference.size

    loss = _worst_loss(judgements)
    if loss and loss[1].size:  # the figures are those of the output that is nearest to its limit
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
    found = []
    for judgement in judgements:
        if isinstance(tolerance := judgement.comparison.tolerance, WithinLoss):
            found.append(worst_loss(tolerance.losses(judgement.usual_runs)))
    return max(found, key=lambda item: item[1].size, default=None)


def _as_share(tolerance: AllClose, difference: Difference) -> float | None:
    """What it allows at the output's peak."""
    if not difference.overall:
        return None
    peak = difference.absolute / difference.overall
    return _rounded(tolerance.atol / peak + tolerance.rtol)


def _rounded(value: float) -> float | None:
    return float(f"{value:.3g}") if math.isfinite(value) else None
