"""An output that is cast for the comparison can overflow just as the converted file's does, and so seem to agree."""

from collections.abc import Mapping

import numpy as np

from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.compare.metrics.difference import GROSS, Difference, difference_of
from ortcheck.compare.mismatch import Mismatch
from ortcheck.results import Kind, Origin


def overflows(files: Files, uncast: Mapping[str, str]) -> list[Divergence]:
    """One for the first output whose type cannot hold the reference's values. `uncast` is that of the `Bridge`."""
    if not uncast:
        return []
    samples = [sample for sample in files.samples if sample.origin is not Origin.EDGE]
    for sample, values in files.runtime.probe(files.reference, samples, [*uncast, *uncast.values()]).items():
        for output, source in uncast.items():
            wide, narrow = values[source], values[output]
            lost = difference_of(wide, narrow.astype(wide.dtype))
            if lost.flips or lost.overall > GROSS:
                peak = np.abs(wide[np.isfinite(wide)]).max()
                effect = Difference(Kind.DTYPE, f"is {narrow.dtype}, which cannot hold the reference's {peak:.3g}")
                return [Divergence(Mismatch(Kind.DTYPE, sample, tensor=output, output=output, effect=effect))]
    return []
