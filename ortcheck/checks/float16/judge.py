"""Decides whether a float16 model's outputs differ from the float32 run by more than normal rounding error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ortcheck.checks.float16.ties import Ties
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.labels import label_outputs
from ortcheck.compare.metrics.loss import HALF_LIMIT, LossMeasure, WithinLoss, beyond
from ortcheck.compare.metrics.tolerance import Tolerance
from ortcheck.compare.rounding.activations import RoundingLimit
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import Rounded
from ortcheck.variants.unpadded import Unpadded
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Float16Judge:
    """A comparison of float16 models with one float32 baseline, which allows for near ties in decisions."""

    baseline: Unpadded
    ties: Ties
    tolerance: Tolerance | None
    """The user's `--atol` and `--rtol`. If set, they replace the loss limit, and near ties are not excused."""

    @cached_property
    def measure(self) -> LossMeasure:
        """The metric for the loss: an output's error against the float32 run, relative to the output's spread."""
        return LossMeasure(self.baseline.runtime, self.baseline.model, is_half=True)

    def judge(self, candidate: Variant, samples: Sequence[Sample], limit: float = HALF_LIMIT) -> Judgement:
        """Compare `candidate` with the float32 run on `samples`, allowing each output a loss of up to `limit`.

        A label that changed only because rounding flipped a near tie, as in an ArgMax, counts as correct. If such a
        flip changes any other kind of output, the sample is inconclusive.
        """
        if not isinstance(candidate, Unpadded):
            candidate = Unpadded.of(_without_activation_rounding(candidate, samples), self.baseline.padding)
        comparison = Comparison(self.baseline, candidate, samples, self.tolerance or WithinLoss(self.measure, limit))
        judgement = compare(comparison)
        wrong = [found.sample for found in judgement.mismatches if found.sample and not found.failure]
        graph = candidate.product()
        if self.tolerance or not wrong or not isinstance(graph, Model):
            return judgement

        # For each wrong sample, the outputs that depend on a flipped near tie.
        tied = {sample: self.ties.outputs_after(graph, sample, limit) for sample in wrong}
        if not any(tied.values()):
            return judgement
        losses, labels = self.measure.of(judgement.ordinary_outputs), label_outputs(self.baseline.model)
        inconclusive = {}
        for sample in wrong:
            changed = [name for name in beyond(losses[sample], limit) if name in tied[sample] - labels]
            if changed:
                inconclusive[sample] = (
                    f"float16 rounding flips a close decision, such as a near tie, and changes {changed[0]}"
                )
        judgement = compare(replace(comparison, tolerance=WithinLoss(self.measure, limit, tied)))
        agreed = [sample for sample in judgement.agreed if sample not in inconclusive]
        return replace(judgement, agreed=agreed, inconclusive=inconclusive)

    def worst_error(self, judgement: Judgement) -> float:
        """Return the largest finite loss of any output in `judgement.ordinary_outputs`, or 0 if there is none."""
        losses = self.measure.of(judgement.ordinary_outputs)
        sizes = [loss.size for by_name in losses.values() for loss in by_name.values()]
        return float(max(filter(math.isfinite, sizes), default=0))


def _without_activation_rounding(candidate: Variant, samples: Sequence[Sample]) -> Variant:
    """Return the candidate with the 8-bit rounding of MatMulNBits switched off, as it is in the baseline.

    A model that runs as shipped is returned unchanged if it is far worse than that rounding explains, so that it fails.
    """
    model = candidate.model
    if model.without_activation_rounding is model:
        return candidate
    limit = RoundingLimit(candidate.runtime, model, samples)
    if not isinstance(candidate, Rounded) and limit.far_exceeded_on(candidate.run(samples)):
        return candidate
    return candidate.on(model.without_activation_rounding)
