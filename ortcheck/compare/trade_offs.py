"""Tells a trade-off, which gives up a little accuracy on purpose, from one that goes too far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ortcheck.compare.difference import GROSS, VISIBLE_IF_QUANTIZED, Difference, difference_of
from ortcheck.compare.labels import label_outputs
from ortcheck.results import Origin
from ortcheck.runtime.trial import Outcome, Sample

Limit = Callable[[Difference, Difference], bool]
"""Whether an output's error is too much, given the error that remains without the trade-off."""


def is_gross(error: Difference, remaining: Difference) -> bool:
    """For what a setting trades: a tenth in norm, a tenth of the labels, or any new NaN."""
    return error.loss > max(GROSS, 2 * remaining.loss)


def is_visible(error: Difference, remaining: Difference) -> bool:
    """For what a lossy optimizer trades, which should be about one step of a quantizer."""
    if error.is_discrete or error.loss > GROSS:
        return is_gross(error, remaining)
    return error.peak > max(VISIBLE_IF_QUANTIZED, 2 * remaining.peak)


@dataclass(frozen=True)
class TradeOff:
    """Three runs of the same samples: unoptimized, with the trade-off, and optimized without it."""

    reference: Outcome
    lossy: Outcome
    precise: Outcome

    def goes_too_far(self, samples: Sequence[Sample], limit: Limit) -> Sample | None:
        """A sample on which the trade-off itself, and not other rounding, moves an output beyond the limit.

        One sample of the user's is enough. Of invented ones it takes most, as noise saturates more than real data.
        """
        for sample in samples:
            if sample.origin == Origin.GIVEN and self._exceeds(sample, limit):
                return sample
        invented = [sample for sample in samples if sample.origin == Origin.ORDINARY]
        too_far = [sample for sample in invented if self._exceeds(sample, limit)]
        return too_far[0] if 2 * len(too_far) > len(invented) else None

    @cached_property
    def _labels(self) -> frozenset[str]:
        return label_outputs(self.reference.graph) if self.reference.graph else frozenset()

    def _exceeds(self, sample: Sample, limit: Limit) -> bool:
        want = self.reference.outputs(sample) or {}
        lossy = self.lossy.outputs(sample) or {}
        precise = self.precise.outputs(sample) or {}
        for name in want:
            errors = [_error(want[name], run.get(name), holds_labels=name in self._labels) for run in (lossy, precise)]
            if limit(*errors):
                return True
        return False


def _error(want: Any, got: Any, *, holds_labels: bool) -> Difference:
    error = difference_of(want, got)
    if holds_labels and error and not error.structural:
        return replace(error, is_discrete=True, share=float(np.mean(want != got)))
    return error
