"""Pairs renamed outputs with the reference's by their values, when their declared shapes allow several pairings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcheck.checks.reference.batches import Batch
from ortcheck.checks.reference.interface import Bridge
from ortcheck.compare.metrics.difference import difference_of
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten

_MAX_DISTANCE = 0.5  # a relative L2 error; unrelated tensors of the same scale are about 1.4 apart


def paired_by_value(
    runtime: Runtime, reference: Bridge, converted: Model, samples: Sequence[Sample], batched: Sequence[Batch]
) -> tuple[dict[str, str], list[str]]:
    """Run both models, and pair each ambiguous output with the reference output whose values are closest.

    Return the reference's output name for each ambiguous output, and the outputs whose partner is only a guess. A
    guessed output is close to none of the reference's, so it is wrong whichever partner it gets.
    """
    provisional = reference.ambiguous_outputs
    usual = [sample for sample in samples if sample.origin is not Origin.EDGE] + [batch.rows[0] for batch in batched]
    theirs, ours = runtime.run(reference.model, usual), AsWritten(runtime, converted).run(usual)
    runs = [(theirs.outputs(one) or {}, ours.outputs(one) or {}) for one in ours.accepted(theirs.accepted(usual))]
    if not runs:  # no sample runs on both models, which the caller reports
        return dict(provisional), []

    # In the adapted reference, each output has the name of its provisional partner.
    distances = {}
    for name in provisional:
        for other in provisional:
            distances[name, other] = float(np.median([_distance(want[other], got[name]) for want, got in runs]))
    # Take the closest pairs first. If two are equally close, prefer the provisional pair.
    pairs: dict[str, str] = {}
    for name, other in sorted(distances, key=lambda pair: (distances[pair], pair[0] != pair[1])):
        if name not in pairs and other not in pairs.values() and distances[name, other] <= _MAX_DISTANCE:
            pairs[name] = other

    # An output that matches none is wrong. Its partner is known if it is the only one left of its shape.
    left = [name for name in provisional if name not in pairs]
    guessed = []
    for name in left:
        free = [other for other in provisional if other not in pairs.values()]
        same_shape = []
        for other in free:
            if any(_is_alike(want[other], got[name]) for want, got in runs):
                same_shape.append(other)
        options = same_shape or free
        pairs[name] = name if name in options else options[0]
        if len(options) > 1:
            guessed += [name, *options]
    return {name: provisional[other] for name, other in pairs.items()}, [name for name in left if name in guessed]


def _is_alike(want: Any, got: Any) -> bool:
    """Return True if two outputs are tensors of one shape, both float or both not, or are the same other type."""
    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
        return bool(want.shape == got.shape and (want.dtype.kind == "f") == (got.dtype.kind == "f"))
    return type(want) is type(got)


def _distance(want: Any, got: Any) -> float:
    """Return the relative L2 error between two outputs, or the fraction that differs for labels.

    The result is infinite if the outputs cannot be compared.
    """
    if not _is_alike(want, got):
        return math.inf
    if isinstance(want, np.ndarray) and want.dtype.kind in "fiu" and got.dtype.kind in "fiu":
        want = want.astype(got.dtype)
    difference = difference_of(want, got)
    return math.inf if difference.structural else difference.loss
