"""Counts the labels that a lossy model changes, be they its outputs or the top classes of its scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortcheck.compare.metrics import labels
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample

_MIN_LABELS_ALONE = 100  # the share of fewer varies too much by chance to be held to the limit by itself
_LUCK = 4  # times the limit, for such a sample
_MIN_CLASS_SIZE = 8
_CLASS_IS_LOST = 0.75  # the share of its labels that changed


@dataclass(frozen=True)
class Labels:
    """One sample's labels."""

    want: Array
    got: Array
    is_tie: Array

    @property
    def is_changed(self) -> Array:
        """A near tie is no change."""
        return np.asarray((self.want != self.got) & ~self.is_tie)


def shares(by_sample: Mapping[Sample, Labels], pool: Sequence[Array], noun: str) -> dict[Sample, tuple[float, str]]:
    """Return the share that changed, in figures and in words, for each sample in which any did.

    `pool` has the exact labels of all samples. The background does not count, as it can be nearly all of a mask.
    """
    background = labels.background(pool)
    changed, counted = {}, {}
    for sample, one in by_sample.items():
        changed[sample] = int(np.count_nonzero(one.is_changed))
        is_foreground = (one.want != background) | (one.got != background)
        counted[sample] = one.want.size if background is None else int(np.count_nonzero(is_foreground))

    overall = sum(changed.values()) / max(sum(counted.values()), 1)
    which = f"its {noun}" if background is None else f"its {noun} other than {background}"
    lost = _lost_classes(list(by_sample.values()))
    found = {}
    for sample in filter(changed.__getitem__, by_sample):
        share = changed[sample] / counted[sample]
        if counted[sample] < _MIN_LABELS_ALONE:
            share = max(overall, share / _LUCK if counted[sample] > _LUCK else 0)
        found[sample] = share, f"changes in {share:.0%} of {which}"
        for label, lost_share in lost.items():
            if lost_share > found[sample][0] and (by_sample[sample].want == label).any():
                found[sample] = lost_share, f"loses {lost_share:.0%} of class {label}"
    return found


def _lost_classes(samples: Sequence[Labels]) -> dict[object, float]:
    """Find the classes that nearly vanish. A rare one would hide among the labels of the others."""
    wanted = np.concatenate([one.want.ravel() for one in samples])
    sizes = dict(zip(*np.unique(wanted, return_counts=True), strict=True))
    changed = np.unique(np.concatenate([one.want[one.is_changed] for one in samples]), return_counts=True)
    found = {
        label: count / sizes[label]
        for label, count in zip(*changed, strict=True)
        if sizes.get(label, 0) >= _MIN_CLASS_SIZE
    }
    return {label: float(share) for label, share in found.items() if share > _CLASS_IS_LOST}
