"""Says whether a float16 model's outputs are as right as honest rounding leaves them."""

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
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Float16Judge:
    """Compares candidates with the float32 run of a model."""

    baseline: Variant
    ties: Ties
    tolerance: Tolerance | None
    """The user's, which then decides alone."""

    @cached_property
    def measure(self) -> LossMeasure:
        """How far a candidate is from the float32 run."""
        return LossMeasure(self.baseline.runtime, self.baseline.model, is_half=True)

    def judge(self, candidate: Variant, samples: Sequence[Sample], limit: float = HALF_LIMIT) -> Judgement:
        """A label that a tie changed is right. A sample on which a tie reaches other outputs is in doubt."""
        comparison = Comparison(self.baseline, candidate, samples, self.tolerance or WithinLoss(self.measure, limit))
        judgement = compare(comparison)
        wrong = [found.sample for found in judgement.mismatches if found.sample and not found.failure]
        graph = candidate.product()
        if self.tolerance or not wrong or not isinstance(graph, Model):
            return judgement

        tied = {sample: self.ties.outputs_after(graph, sample, limit) for sample in wrong}
        if not any(tied.values()):
            return judgement
        losses, labels = self.measure.of(judgement.usual_runs), label_outputs(self.baseline.model)
        doubts = {}
        for sample in wrong:
            changed = [name for name in beyond(losses[sample], limit) if name in tied[sample] - labels]
            if changed:
                doubts[sample] = f"float16 rounding tips a close decision, which changes {changed[0]}"
        judgement = compare(replace(comparison, tolerance=WithinLoss(self.measure, limit, tied)))
        return replace(judgement, agreed=[one for one in judgement.agreed if one not in doubts], doubts=doubts)

    def worst_error(self, judgement: Judgement) -> float:
        """Return the largest finite loss of any output, on the samples that are not in doubt."""
        losses = self.measure.of(judgement.usual_runs)
        sizes = [loss.size for by_name in losses.values() for loss in by_name.values()]
        return float(max(filter(math.isfinite, sizes), default=0))
