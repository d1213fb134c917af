"""Compares lists that the model itself sorts or filters, such as a detector's boxes, whatever their order.

The least rounding swaps two rows with near scores, or moves one across the threshold, and every row after it shifts.
So each row is matched with the nearest one of the other list, and a row without a match weighs as much as its score
lies above the cut-off.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ortcheck.compare.metrics.tolerance import Runs
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample, Values

_SELECTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "TopK"})
_MAX_WORK = 1 << 28  # rows times rows times columns, for one list
_MAX_COLUMNS_APART = 16  # of more, such as class scores or a mask, no single one needs to match
_MAX_ID_COLUMNS = 2  # more columns of whole numbers are coordinates
_MIN_ROWS_TO_JUDGE = 3


@dataclass(frozen=True)
class Matching:
    """How well the lists of one sample match."""

    error: float
    """Of the rows that have a match, as a share of each column's spread."""
    unmatched: float
    """The share without a match, over all samples. 0 if this sample has none, and infinite if too few rows tell."""


def outputs_in_lists(model: Model, names: Iterable[str]) -> list[str]:
    """Return the outputs that follow a selection by value."""
    index = model.index
    selections = {i for i in index.working if index.nodes[i].op_type in _SELECTING}
    selections = {i for i in selections if index.nodes[i].output[0] in index.value_dependent}
    return [name for name in names if selections and not selections.isdisjoint(index.ancestors([name]))]


def match(runs: Runs, names: Sequence[str], limit: float, column_limit: float) -> dict[Sample, Matching]:
    """Match the rows of these outputs, side by side. Empty if they are no lists of the same rows."""
    lists = _lists(runs, names)
    exact = np.concatenate([want for pairs in lists.values() for want, _ in pairs]) if lists else np.zeros(0)
    if not exact.size:
        return {}
    columns = _Columns(exact, limit, column_limit)

    errors, missed = {}, {}
    total = missed_rows = 0.0
    for sample, pairs in lists.items():
        distances = [columns.distances(*pair) for want, got in pairs for pair in ((want, got), (got, want))]
        distance = np.concatenate(distances)
        weight = columns.weights(np.concatenate([rows for pair in pairs for rows in pair]))
        is_matched = np.isfinite(distance)
        errors[sample] = float(np.sqrt(np.mean(np.square(distance[is_matched])))) if is_matched.any() else 0
        missed[sample] = float(weight[~is_matched].sum())
        total, missed_rows = total + float(weight.sum()), missed_rows + np.count_nonzero(weight[~is_matched])

    share = sum(missed.values()) / total if total else 0
    if missed_rows < _MIN_ROWS_TO_JUDGE and share > limit / 2:
        share = math.inf
    return {sample: Matching(errors[sample], share if missed[sample] else 0) for sample in lists}


class _Columns:
    """What the exact rows of all samples say about each column."""

    def __init__(self, exact: Array, limit: float, column_limit: float) -> None:
        self._limit, self._column_limit = limit, column_limit
        is_whole = np.asarray((exact == np.rint(exact)).all(axis=0))
        self._is_id = is_whole & (np.count_nonzero(is_whole) <= _MAX_ID_COLUMNS)
        self._is_score = ~is_whole & (exact.min(axis=0) >= 0) & (exact.max(axis=0) <= 1)
        self._is_score &= np.count_nonzero(self._is_score) == 1  # of several, some may be coordinates
        magnitude, spread = np.sqrt(np.mean(np.square(exact), axis=0)), exact.std(axis=0)
        self._scale = np.where(self._is_score | (spread == 0) | (len(exact) < 8), magnitude, spread)
        self._scale[self._scale == 0] = 1
        scores = exact[:, self._is_score]
        self._cut_off = float(scores.min()) if scores.size and np.ptp(scores) else 0

    def distances(self, rows: Array, others: Array) -> Array:
        """Return each row's distance from the nearest of the others, or infinity if none is near."""
        found = np.full(len(rows), np.inf)
        for position, row in enumerate(rows if len(others) else ()):
            gaps = np.abs(others - row) / self._scale
            distance = np.sqrt(np.mean(np.square(gaps), axis=1))
            is_near = (distance <= self._limit) & ~gaps[:, self._is_id].any(axis=1)
            if row.size <= _MAX_COLUMNS_APART:
                is_near &= gaps.max(axis=1) <= self._column_limit
            found[position] = distance[is_near].min(initial=np.inf)
        return found

    def weights(self, rows: Array) -> Array:
        """A row at the cut-off is a near tie, and weighs nothing."""
        if not self._is_score.any():
            return np.ones(len(rows))
        return np.asarray(np.maximum(rows[:, self._is_score][:, 0] - self._cut_off, 0))


def _lists(runs: Runs, names: Sequence[str]) -> dict[Sample, list[tuple[Array, Array]]]:
    """Return the exact and the lossy list for each entry of each sample's batch, with the outputs as columns."""
    sides = [side for pair in runs.values() for side in pair]
    if not all(_is_finite_array(side.get(name)) for side in sides for name in names):
        return {}
    names = [name for name in names if any(side[name].shape not in ((), (1,)) for side in sides)]  # not a count
    if not names:
        return {}
    has_batch = _has_batch_axis(runs, names)
    try:
        lists = {
            sample: list(zip(*(_rows(side, names, has_batch=has_batch) for side in pair), strict=True))
            for sample, pair in runs.items()
        }
    except ValueError:
        return {}
    pairs = [pair for by_entry in lists.values() for pair in by_entry]
    is_one_table = len({rows.shape[1] for pair in pairs for rows in pair}) == 1
    return lists if is_one_table and all(want.size * len(got) <= _MAX_WORK for want, got in pairs) else {}


def _has_batch_axis(runs: Runs, names: Sequence[str]) -> bool:
    """Tell `[batch, rows, ...]` from `[rows, ...]`."""
    shapes = [side[name].shape for pair in runs.values() for side in pair for name in names]
    if min(map(len, shapes)) < 2 or any(
        len(want[name]) != len(got[name]) for want, got in runs.values() for name in names
    ):
        return False
    # In one table of two axes, the second holds a row's columns unless its length varies.
    is_one_table = len(names) == 1 and len(shapes[0]) == 2
    return not is_one_table or len({shape[1] for shape in shapes}) > 1


def _rows(outputs: Values, names: Sequence[str], *, has_batch: bool) -> Array:
    """Return `[batch, rows, columns]`. Raises `ValueError` if the outputs have different numbers of rows."""
    arrays = [outputs[name] if has_batch else outputs[name][np.newaxis] for name in names]
    tables = [array.reshape(*array.shape[:2], math.prod(array.shape[2:])) for array in arrays]
    return np.concatenate(tables, axis=2, dtype=np.float64)


def _is_finite_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and bool(np.isfinite(value).all())
