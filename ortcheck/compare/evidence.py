"""Says when finding no fault is no pass. A sample that exercises nothing, or cannot be judged, is no evidence."""

from collections.abc import Collection, Mapping

import numpy as np

from ortcheck.compare.measurement import Activity, Measurement
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample, Values


def why_idle(measurement: Measurement) -> str:
    """The reason for `unchecked`, where no sample reached a rewritten region."""
    what = "NaN" if measurement.activity is Activity.NAN else "one value throughout"
    return (
        f"even unoptimized, every sample brings only {what} to {measurement.tensor}, so its rewrite was never tested; "
        "give --inputs that are real."
    )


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
