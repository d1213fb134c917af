"""Says when finding no fault is no pass. A sample that exercises nothing, or cannot be judged, is no evidence."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from ortcheck.compare.measurement import Activity, Measurement
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample, Values


class Tested:
    """Keeps track of the rewritten regions that some sample has given something to work on."""

    def __init__(self, samples: Sequence[Sample], outputs: Sequence[Values]) -> None:
        """`outputs` are the reference's, for each sample."""
        self._is_real = any(sample.origin == Origin.GIVEN for sample in samples)
        self._outputs = outputs
        self._activities: dict[str, Activity] = {}

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Take in one sample. Each region keeps the most that it has had."""
        for measurement in measurements:
            before = self._activities.get(measurement.tensor, Activity.NAN)
            self._activities[measurement.tensor] = max(before, measurement.activity)

    def why_too_little(self) -> str | None:
        """The reason for `unchecked`, if there is one so far."""
        if only_nan := self._regions_with(Activity.NAN):
            return _why_idle(only_nan[0], "NaN")
        flat = self._regions_with(Activity.FLAT)
        if not flat or self._is_real:
            return None
        # A trained network may have a few layers that are dead for every input. Those are like branches not taken.
        if len(flat) >= len(self._regions_with(Activity.VARIED)) or _are_all_alike(self._outputs):
            return _why_idle(flat[0], "one value throughout")
        return None

    def _regions_with(self, activity: Activity) -> list[str]:
        return [tensor for tensor, most in self._activities.items() if most is activity]


def _why_idle(tensor: str, what: str) -> str:
    return (
        f"even unoptimized, every sample brings only {what} to {tensor}, so its rewrite was never tested; "
        "give --inputs that are real."
    )


def _are_all_alike(runs: Sequence[Values]) -> bool:
    """Whether several samples give the same outputs, whatever their sizes."""
    if len(runs) < 2:
        return False
    first, *others = runs
    return all(_has_same_values(value, other.get(name)) for other in others for name, value in first.items())


def _has_same_values(one: object, other: object) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.size and other.size):
        return False
    return bool(one.flat[0] == other.flat[0]) and np.array_equal(np.unique(one), np.unique(other))


def why_no_numbers(runs: Collection[Values]) -> str | None:
    """The reason for `unchecked`, where an output held NaN against NaN on every sample."""
    for name in next(iter(runs), ()):
        floats = [run[name] for run in runs if isinstance(run[name], np.ndarray) and run[name].dtype.kind == "f"]
        filled = [array for array in floats if array.size]
        if filled and not any(np.isfinite(array).any() for array in filled):
            return f"even unoptimized, every sample gives only NaN or infinity in {name}; give --inputs that do not."
    return None


def decisive_doubt(doubts: Mapping[Sample, str], samples: Collection[Sample]) -> str | None:
    """The reason for `unchecked`, if one of the user's samples is in doubt, or every ordinary one."""
    usual = [sample for sample in samples if sample.origin != Origin.EDGE]
    in_doubt = [sample for sample in usual if sample in doubts]
    decisive = [sample for sample in in_doubt if sample.origin == Origin.GIVEN or len(in_doubt) == len(usual)]
    if not decisive:
        return None
    return f"it cannot be told whether {decisive[0].name} comes out right: {doubts[decisive[0]]}."
