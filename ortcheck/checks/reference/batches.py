"""Compares a model that has a dynamic batch size with a reference whose batch size is fixed at 1.

A batch is split into single rows. The reference runs each row, and its outputs are concatenated and compared with the
converted model's outputs for the whole batch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from ortcheck.checks.reference import failing
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.interface import Bridge
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.metrics.difference import VISIBLE, difference_of
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rows import first_dependent_node
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten
from ortcheck.variants.variant import Recorded, Variant

_STACKED_ROWS = 3  # the size of a batch that is made from single samples


@dataclass(frozen=True)
class Batch:
    """A sample with a batch size above 1, together with each of its rows as a separate sample."""

    sample: Sample
    rows: Sequence[Sample]


def all_rows(batches: Iterable[Batch]) -> list[Sample]:
    """Return the single rows of all the batches, in order."""
    return list(chain.from_iterable(batch.rows for batch in batches))


def split(runtime: Runtime, reference: Bridge, samples: Sequence[Sample]) -> list[Batch]:
    """Split each sample with a batch size above 1 into rows, and return the batches whose rows the reference runs."""
    found = []
    for sample in samples:
        axes = {name: axis for name, axis in reference.batch_axes.items() if name in sample.values}
        count = max((sample.values[name].shape[axis] for name, axis in axes.items()), default=0)
        if count > 1:
            found.append(Batch(sample, [_row(sample, axes, count, row) for row in range(count)]))
    rows = all_rows(found)
    accepted = set(runtime.run(reference.model, rows).accepted(rows)) if rows else set()
    return [batch for batch in found if accepted.issuperset(batch.rows)]


def _row(sample: Sample, axes: Mapping[str, int], count: int, row: int) -> Sample:
    """Return one row of a sample with batch size `count`, as a sample with batch size 1."""
    values = dict(sample.values)
    for name, axis in axes.items():
        if values[name].shape[axis] == count:  # another input may be broadcast to every row
            values[name] = np.take(values[name], [row], axis)
    return Sample(f"{sample.name}, row {row + 1}", values, sample.origin)


def stack(runtime: Runtime, reference: Bridge, converted: Model, samples: Sequence[Sample]) -> list[Batch]:
    """Concatenate a few samples that the reference runs into one batch, and return it as a list of one.

    This covers batches when the reference rejects the sizes of the converted model's own samples. The list is empty if
    no batch can be made, or if either model rejects it.
    """
    axes = reference.batch_axes
    if not axes or not samples:
        return []
    first = samples[0].values
    same_shape = []
    for sample in samples:
        if all(np.shape(sample.values[name]) == np.shape(first[name]) for name in axes):
            same_shape.append(sample)
    parts = same_shape[:_STACKED_ROWS]
    stacked = {}
    for name, axis in axes.items():
        stacked[name] = np.concatenate([part.values[name] for part in parts], axis)
    sample = Sample(f"a batch of {len(parts)}", {**first, **stacked})
    return split(runtime, reference, AsWritten(runtime, converted).run([sample]).accepted([sample]))


def row_by_row(variant: Variant, converted: Model, batches: Sequence[Batch]) -> tuple[Recorded, dict[Sample, str]]:
    """Run `variant` on each row of the batches, and concatenate its outputs to match those of `converted`.

    Return the recorded outputs for each batch, and the inconclusive batches with the reason for each. A batch is
    inconclusive if one of its outputs cannot be concatenated; that output is left out.
    """
    if not batches:
        return Recorded(variant.runtime, variant.model), {}
    runs = variant.run(all_rows(batches))
    actual = AsWritten(variant.runtime, converted).run([batch.sample for batch in batches])
    index = converted.index
    outputs, inconclusive = {}, {}
    for batch in batches:
        rows = [runs.outputs(row) or {} for row in batch.rows]
        whole = actual.outputs(batch.sample) or {}
        names = [name for name in index.outputs if name in index.value_dependent]
        joined = {}
        for name in names:
            joined[name] = _joined(converted, name, [row.get(name) for row in rows], whole.get(name))
        if missing := [name for name, value in joined.items() if value is None]:
            inconclusive[batch.sample] = (
                f"the reference only runs a batch size of 1, and its values of {missing[0]} "
                "cannot be concatenated into a batch"
            )
        outputs[batch.sample] = {name: value for name, value in joined.items() if value is not None}
    return Recorded(variant.runtime, variant.model, outputs=outputs), inconclusive


def against_rows(
    comparison: Comparison, converted: Model, batches: Sequence[Batch]
) -> tuple[Comparison, dict[Sample, str]]:
    """Return `comparison` changed to compare whole batches with the reference's concatenated row outputs.

    The second result holds the inconclusive batches, with the reason for each.
    """
    recorded, inconclusive = row_by_row(comparison.baseline, converted, batches)
    return replace(comparison, baseline=recorded, samples=list(recorded.outputs)), inconclusive


def _joined(converted: Model, name: str, rows: Sequence[Any], whole: Any) -> Any:
    """Combine the per-row values of one output into a batch, or return None if it is not known how.

    `whole` is the converted model's value of that output for the whole batch.
    """
    joined = _along_batch_axis(converted, name, rows, whole)
    # A detector lists the boxes of all images together, often with each image's index, which is 0 in every row.
    if converted.index.is_sized_by_values(name) and difference_of(joined, whole).size > VISIBLE:
        return None
    return joined


def _along_batch_axis(converted: Model, name: str, rows: Sequence[Any], whole: Any) -> Any:
    """Concatenate the per-row values of one output along its batch axis, or return None if that fails."""
    if all(isinstance(row, list) and len(row) == 1 for row in rows):  # one item for each row, as ZipMap gives
        if isinstance(whole, list) and len(whole) != len(rows):
            return None
        return [row[0] for row in rows]
    if not all(isinstance(row, np.ndarray) for row in rows):
        return None
    shape = rows[0].shape
    if isinstance(whole, np.ndarray) and whole.ndim == len(shape):
        grown = [axis for axis, size in enumerate(shape) if whole.shape[axis] != size]
        if not grown and not any(difference_of(rows[0], row) for row in rows):
            return rows[0]  # the output does not depend on the batch
    else:
        grown = []
    # A faulty model may have lost its batch axis, so its declared shape is consulted too.
    declared = shapes.dims(converted.types.get(name)) or []
    dynamic = [axis for axis, (dim, size) in enumerate(zip(declared, shape, strict=False)) if size == 1 != dim]
    grown_from_one = [axis for axis in grown if shape[axis] == 1]
    likely_axes = grown_from_one or grown or dynamic
    if not likely_axes:
        return None
    try:
        return np.concatenate(rows, likely_axes[0])
    except ValueError:  # the rows differ in another size too
        return None


def locate(files: Files, batch: Batch, mismatch: Mismatch) -> Divergence:
    """Find the first node whose result for the first row of `batch` depends on the other rows.

    If no such node is found, the returned divergence has no location.
    """
    position = first_dependent_node(files.runtime, files.converted, batch.sample, batch.rows[0], mismatch.effect.size)
    if position is None:
        return Divergence(mismatch)
    pairing = Pairing.of_equals(*files.sides(batch.rows[0]))
    return Divergence(mismatch, pairing, failing.next_pairs(pairing, position))
