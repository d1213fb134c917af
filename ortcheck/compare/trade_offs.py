"""Tells a trade-off, which gives up a little accuracy on purpose, from one that goes too far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ortcheck.compare.metrics.difference import GROSS, VISIBLE_IF_QUANTIZED, Difference, difference_of
from ortcheck.compare.metrics.labels import label_outputs
from ortcheck.compare.metrics.loss import Loss, LossMeasure
from ortcheck.compare.metrics.tolerance import Runs
from ortcheck.results import Origin
from ortcheck.runtime.trial import Outcome, Sample, Values

Limit = Callable[[Loss, Loss, Difference, Difference], bool]
"""Whether an output is too far off, given its loss and its difference, each with and then without the trade-off."""


def is_gross(loss: Loss, remaining: Loss, *_: Difference) -> bool:
    """For what a setting trades: a loss of over a tenth, or any new NaN."""
    return loss.size > max(GROSS, 2 * remaining.size)


def is_visible(loss: Loss, remaining: Loss, error: Difference, remaining_error: Difference) -> bool:
    """For what a lossy optimizer trades, which should be about one step of a quantizer."""
    if error.is_discrete or loss.size > GROSS:
        return is_gross(loss, remaining)
    return error.peak > max(VISIBLE_IF_QUANTIZED, 2 * remaining_error.peak)


def is_slight(error: Difference) -> bool:
    """Return True if one sample's error may be that of such an optimizer."""
    return error.loss <= GROSS and (error.is_discrete or error.peak <= VISIBLE_IF_QUANTIZED)


@dataclass(frozen=True)
class TradeOff:
    """Three runs of the same samples: unoptimized, with the trade-off, and optimized without it."""

    measure: LossMeasure
    baseline: Outcome
    lossy: Outcome
    precise: Outcome

    def goes_too_far(self, samples: Sequence[Sample], limit: Limit) -> Sample | None:
        """Return a sample on which the trade-off itself, and not other rounding, moves an output beyond the limit.

        One sample of the user's is enough. Of invented ones it takes most, as noise saturates more than real data.
        """
        usual = [sample for sample in self.baseline.accepted(samples) if sample.origin is not Origin.EDGE]
        runs = [self._runs(outcome, usual) for outcome in (self.lossy, self.precise)]
        losses = [self.measure.of(one) for one in runs]
        too_far = []
        for sample in usual:
            for name in losses[0][sample]:
                errors = [self._error(name, *one[sample]) for one in runs]
                if limit(losses[0][sample][name], losses[1][sample].get(name, Loss()), *errors):
                    too_far.append(sample)
                    break
        if given := [sample for sample in too_far if sample.origin is Origin.GIVEN]:
            return given[0]
        generated = [sample for sample in usual if sample.origin is Origin.ORDINARY]
        return too_far[0] if 2 * len(too_far) > len(generated) else None

    def _runs(self, outcome: Outcome, samples: Sequence[Sample]) -> Runs:
        return {sample: (self.baseline.outputs(sample) or {}, outcome.outputs(sample) or {}) for sample in samples}

    @cached_property
    def _labels(self) -> frozenset[str]:
        return label_outputs(self.measure.model)

    def _error(self, name: str, want: Values, got: Values) -> Difference:
        error = difference_of(want[name], got.get(name))
        return replace(error, is_discrete=True) if name in self._labels else error
