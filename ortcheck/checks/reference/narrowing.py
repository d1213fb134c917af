"""Detects an output whose type in the converted model is too narrow for the reference's values.

The reference's output is cast to that type for the comparison. It then overflows in the same way as the converted
model's, so the two would seem to agree.
"""

from collections.abc import Mapping

import numpy as np

from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.compare.metrics.difference import GROSS, Difference, difference_of
from ortcheck.compare.mismatch import Mismatch
from ortcheck.results import Kind, Origin


def overflows(files: Files, uncast: Mapping[str, str]) -> list[Divergence]:
    """Return a divergence for the first output whose type cannot hold the reference's values, or an empty list.

    `uncast` maps each output that is cast for the comparison to the tensor before the Cast.
    """
    if not uncast:
        return []
    samples = [sample for sample in files.samples if sample.origin is not Origin.EDGE]
    for sample, values in files.runtime.probe(files.reference, samples, [*uncast, *uncast.values()]).items():
        for output, source in uncast.items():
            wide, narrow = values[source], values[output]
            lost = difference_of(wide, narrow.astype(wide.dtype))
            if lost.flips or lost.overall > GROSS:
                peak = np.abs(wide[np.isfinite(wide)]).max()
                text = f"is {narrow.dtype}, which cannot hold the reference's values of up to {peak:.3g}"
                effect = Difference(Kind.DTYPE, text)
                return [Divergence(Mismatch(Kind.DTYPE, sample, tensor=output, output=output, effect=effect))]
    return []
