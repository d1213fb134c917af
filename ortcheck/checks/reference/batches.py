"""Compares a model that takes any batch with a reference that is fixed at a batch of 1, which is run row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcheck.checks.reference import failing
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.interface import Bridge
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.metrics.difference import VISIBLE, difference_of
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values
from ortcheck.variants.recorded import Recorded
from ortcheck.variants.session import AsWritten
from ortcheck.variants.variant import Variant

_STACKED_ROWS = 3
_TENSORS_PER_PROBE = 32
_SHARE_OF_EFFECT = 0.1  # a tensor that moves by less than this share of what the output does is not the cause


@dataclass(frozen=True)
class Batch:
    """A sample of several rows, and each row as a sample of its own."""

    sample: Sample
    rows: Sequence[Sample]


def split(runtime: Runtime, reference: Bridge, samples: Sequence[Sample]) -> list[Batch]:
    """Return the samples of several rows whose single rows the reference runs."""
    found = []
    for sample in samples:
        axes = {name: axis for name, axis in reference.batch_axes.items() if name in sample.values}
        count = max((sample.values[name].shape[axis] for name, axis in axes.items()), default=0)
        if count > 1:
            found.append(Batch(sample, [_row(sample, axes, count, row) for row in range(count)]))
    rows = [row for batch in found for row in batch.rows]
    accepted = set(runtime.run(reference.model, rows).accepted(rows)) if rows else set()
    return [batch for batch in found if accepted.issuperset(batch.rows)]


def _row(sample: Sample, axes: Mapping[str, int], count: int, row: int) -> Sample:
    values = dict(sample.values)
    for name, axis in axes.items():
        if values[name].shape[axis] == count:  # another input may be broadcast to every row
            values[name] = np.take(values[name], [row], axis)
    return Sample(f"{sample.name}, row {row + 1}", values, sample.origin)


def stack(runtime: Runtime, reference: Bridge, converted: Model, samples: Sequence[Sample]) -> list[Batch]:
    """Make a batch of samples that the reference runs, for a model whose own samples have sizes that it refuses."""
    axes = reference.batch_axes
    if not axes or not samples:
        return []
    first = samples[0].values
    alike = [one for one in samples if all(np.shape(one.values[name]) == np.shape(first[name]) for name in axes)]
    parts = alike[:_STACKED_ROWS]
    stacked = {name: np.concatenate([one.values[name] for one in parts], axis) for name, axis in axes.items()}
    sample = Sample(f"a batch of {len(parts)}", {**first, **stacked})
    return split(runtime, reference, AsWritten(runtime, converted).run([sample]).accepted([sample]))


def row_by_row(variant: Variant, converted: Model, batches: Sequence[Batch]) -> tuple[Recorded, dict[Sample, str]]:
    """Run a variant on the rows, and join its outputs as the converted model has them.

    An output that cannot be joined is left out, and its batch is returned as a doubt too.
    """
    if not batches:
        return Recorded(variant.runtime, variant.model), {}
    runs = variant.run([row for batch in batches for row in batch.rows])
    actual = AsWritten(variant.runtime, converted).run([batch.sample for batch in batches])
    index = converted.index
    outputs, doubts = {}, {}
    for batch in batches:
        rows = [runs.outputs(row) or {} for row in batch.rows]
        whole = actual.outputs(batch.sample) or {}
        names = [name for name in index.outputs if name in index.value_dependent]
        joined = {name: _joined(converted, name, [row.get(name) for row in rows], whole.get(name)) for name in names}
        if missing := [name for name, value in joined.items() if value is None]:
            doubts[batch.sample] = f"the reference takes one row at a time, and the rows of {missing[0]} do not join"
        outputs[batch.sample] = {name: value for name, value in joined.items() if value is not None}
    return Recorded(variant.runtime, variant.model, outputs=outputs), doubts


def against_rows(
    comparison: Comparison, converted: Model, batches: Sequence[Batch]
) -> tuple[Comparison, dict[Sample, str]]:
    """Turn a comparison into that of the whole batches with the reference's rows. Also return the doubts."""
    recorded, doubts = row_by_row(comparison.baseline, converted, batches)
    return replace(comparison, baseline=recorded, samples=list(recorded.outputs)), doubts


def _joined(converted: Model, name: str, rows: Sequence[Any], whole: Any) -> Any:
    """Join the rows of an output. None if it is not known how."""
    joined = _along_batch_axis(converted, name, rows, whole)
    # A detector lists the boxes of all images together, often with each image's index, which is 0 in every row.
    if converted.index.is_sized_by_values(name) and difference_of(joined, whole).size > VISIBLE:
        return None
    return joined


def _along_batch_axis(converted: Model, name: str, rows: Sequence[Any], whole: Any) -> Any:
    if all(isinstance(row, list) and len(row) == 1 for row in rows):  # one item for each row, as ZipMap gives
        return [row[0] for row in rows] if not isinstance(whole, list) or len(whole) == len(rows) else None
    if not all(isinstance(row, np.ndarray) for row in rows):
        return None
    shape = rows[0].shape
    if isinstance(whole, np.ndarray) and whole.ndim == len(shape):
        grown = [axis for axis, size in enumerate(shape) if whole.shape[axis] != size]
        if not grown and not any(difference_of(rows[0], row) for row in rows):
            return rows[0]  # it does not follow the batch at all
    else:
        grown = []
    # A wrong model may have lost its batch, so what it declares counts too.
    declared = shapes.dims(converted.types.get(name)) or []
    dynamic = [axis for axis, (dim, size) in enumerate(zip(declared, shape, strict=False)) if size == 1 != dim]
    axis = next(iter([axis for axis in grown if shape[axis] == 1] or grown or dynamic), None)
    try:
        return None if axis is None else np.concatenate(rows, axis)
    except ValueError:  # the rows differ in another size too
        return None


def locate(files: Files, batch: Batch, mismatch: Mismatch) -> Divergence:
    """Find the first node whose result for the first row depends on the other rows."""
    model, index = files.converted, files.converted.index
    names = [name for i in index.working for name in index.nodes[i].output if name in index.value_dependent]
    least = _SHARE_OF_EFFECT * min(mismatch.effect.size, 1)
    for start in range(0, len(names), _TENSORS_PER_PROBE):
        some = names[start : start + _TENSORS_PER_PROBE]
        values = files.runtime.probe(model, [batch.sample, batch.rows[0]], some)
        whole, alone = values.get(batch.sample, {}), values.get(batch.rows[0], {})
        for name in some:
            if _change_of_first_row(alone, whole, name, len(batch.rows)) > least:
                pairing = Pairing.of_equals(*files.sides(batch.rows[0]))
                return Divergence(mismatch, pairing, failing.next_pairs(pairing, index.producer[name]))
    return Divergence(mismatch)


def _change_of_first_row(alone: Values, whole: Values, name: str, rows: int) -> float:
    """Return how far a tensor's first row moves in a batch, or 0 if that row cannot be picked out."""
    one, many = alone.get(name), whole.get(name)
    if not (isinstance(one, np.ndarray) and isinstance(many, np.ndarray) and one.ndim == many.ndim and one.size):
        return 0
    grown = [axis for axis, size in enumerate(one.shape) if many.shape[axis] != size]
    if not grown:
        return difference_of(one, many).size
    axis = grown[0]
    if len(grown) > 1 or many.shape[axis] != rows * one.shape[axis]:
        return 0
    # The batch may have been merged into another axis, before it or after it.
    picks = np.arange(one.shape[axis])
    return min(difference_of(one, np.take(many, places, axis)).size for places in (picks, rows * picks))
