"""Decides whether a speed-for-accuracy trade-off loses too much accuracy.

Some ONNX Runtime defaults give up accuracy on purpose, such as rounding the activations of a 4-bit MatMul. A small loss
from such a default is only a warning. A loss beyond the limits in this module is a fault.
"""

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
"""A test of whether an output's error is too large.

Its arguments are the loss with the trade-off, the loss without it, the difference with it, and the difference without
it. Each test below also requires twice the error without the trade-off, so that other rounding is not blamed on it.
"""


def is_gross(loss: Loss, remaining: Loss, *_: Difference) -> bool:
    """Return True if the loss exceeds `GROSS` and twice the `remaining` loss that is there without the trade-off.

    This is the limit for a trade-off that a session config entry controls. A new NaN is an infinite loss.
    """
    return loss.size > max(GROSS, 2 * remaining.size)


def is_visible(loss: Loss, remaining: Loss, error: Difference, remaining_error: Difference) -> bool:
    """Return True if the error is too large for a lossy optimizer, which should cost about one quantization step.

    The max error must exceed `VISIBLE_IF_QUANTIZED` and twice the error without the optimizer. Labels and large losses
    are decided by `is_gross`.
    """
    if error.is_discrete or loss.size > GROSS:
        return is_gross(loss, remaining)
    return error.peak > max(VISIBLE_IF_QUANTIZED, 2 * remaining_error.peak)


def is_slight(error: Difference) -> bool:
    """Return True if an error is small enough to be the intended loss of a lossy optimizer."""
    return error.loss <= GROSS and (error.is_discrete or error.peak <= VISIBLE_IF_QUANTIZED)


@dataclass(frozen=True)
class TradeOff:
    """Three runs of the same samples: unoptimized, optimized with the trade-off, and optimized without it."""

    measure: LossMeasure
    baseline: Outcome
    lossy: Outcome
    precise: Outcome

    def sample_beyond_limit(self, samples: Sequence[Sample], limit: Limit) -> Sample | None:
        """Return a sample on which the trade-off moves an output beyond the limit, or None if the loss is acceptable.

        One sample that the user gave is enough. Generated samples count only if more than half of them exceed the
        limit, because random inputs saturate a quantized model more than real data does.
        """
        usual = [sample for sample in self.baseline.accepted(samples) if sample.origin is not Origin.EDGE]
        lossy_runs, precise_runs = self._runs(self.lossy, usual), self._runs(self.precise, usual)
        lossy_losses, precise_losses = self.measure.of(lossy_runs), self.measure.of(precise_runs)
        too_far = []
        for sample in usual:
            for name, loss in lossy_losses[sample].items():
                error = self._error(name, *lossy_runs[sample])
                remaining_error = self._error(name, *precise_runs[sample])
                if limit(loss, precise_losses[sample].get(name, Loss()), error, remaining_error):
                    too_far.append(sample)
                    break
        if given := [sample for sample in too_far if sample.origin is Origin.GIVEN]:
            return given[0]
        generated = [sample for sample in usual if sample.origin is Origin.ORDINARY]
        return too_far[0] if 2 * len(too_far) > len(generated) else None

    def _runs(self, outcome: Outcome, samples: Sequence[Sample]) -> Runs:
        """Pair the baseline's outputs with those of `outcome` for each sample."""
        return {sample: (self.baseline.outputs(sample) or {}, outcome.outputs(sample) or {}) for sample in samples}

    @cached_property
    def _labels(self) -> frozenset[str]:
        return label_outputs(self.measure.model)

    def _error(self, name: str, want: Values, got: Values) -> Difference:
        """Return the difference in one output, marked as discrete if the output holds labels in any type."""
        error = difference_of(want[name], got.get(name))
        return replace(error, is_discrete=True) if name in self._labels else error
