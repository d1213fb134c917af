"""Counts the labels that a quantized or float16 model changes, in label outputs or as top classes of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortcheck.compare.metrics import labels
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample

# Among fewer labels, the fraction that changes varies too much by chance to be compared with the limit on its own.
_MIN_LABELS_ALONE = 100
# A sample with fewer labels than that fails on its own only at this many times the limit.
_SMALL_SAMPLE_FACTOR = 4
# A class needs this many labels before it can count as lost, since a few can all change by chance.
_MIN_CLASS_SIZE = 8
# A class counts as lost, however rare it is, if more than this fraction of its labels changed.
_LOST_CLASS_SHARE = 0.75


@dataclass(frozen=True)
class Labels:
    """The baseline's and the candidate's labels for one sample, with a mask of the labels that were near ties."""

    want: Array
    got: Array
    is_tie: Array

    @property
    def is_changed(self) -> Array:
        """A mask of the labels that differ and were not near ties."""
        return np.asarray((self.want != self.got) & ~self.is_tie)


def shares(by_sample: Mapping[Sample, Labels], pool: Sequence[Array], noun: str) -> dict[Sample, tuple[float, str]]:
    """Return the fraction of labels that changed and a description of it, for each sample in which any changed.

    `pool` holds the baseline's labels of all samples, and `noun` is what the description calls them. Unchanged
    background labels are not counted, since they can be nearly all of a segmentation mask.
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
            discounted = share / _SMALL_SAMPLE_FACTOR if counted[sample] > _SMALL_SAMPLE_FACTOR else 0
            share = max(overall, discounted)
        found[sample] = share, f"changes in {share:.0%} of {which}"
        for label, lost_share in lost.items():
            if lost_share > found[sample][0] and (by_sample[sample].want == label).any():
                found[sample] = lost_share, f"loses {lost_share:.0%} of class {label}"
    return found


def _lost_classes(samples: Sequence[Labels]) -> dict[object, float]:
    """Return the classes that lose most of their labels, each with the fraction lost.

    The loss of a rare class would not be noticeable in the fraction of all labels that changed.
    """
    wanted = np.concatenate([one.want.ravel() for one in samples])
    sizes = dict(zip(*np.unique(wanted, return_counts=True), strict=True))
    changed = np.unique(np.concatenate([one.want[one.is_changed] for one in samples]), return_counts=True)
    lost: dict[object, float] = {}
    for label, count in zip(*changed, strict=True):
        if sizes.get(label, 0) < _MIN_CLASS_SIZE:
            continue
        share = count / sizes[label]
        if share > _LOST_CLASS_SHARE:
            lost[label] = float(share)
    return lost
