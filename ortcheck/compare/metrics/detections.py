"""Compares lists that the model sorts or filters, such as a detector's boxes, regardless of their order.

The smallest rounding error can swap two rows with similar scores or move a row across the threshold, and then every
later row shifts. So each row is matched with the nearest row of the other list. A row without a match is weighted by
how far its score is above the cut-off, which is taken to be the lowest score in the baseline.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ortcheck.compare.metrics.tolerance import Runs
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample, Values

_SELECTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "TopK"})
# The limit on rows * rows * columns for one list, since matching takes quadratic time. Longer lists are not matched.
_MAX_WORK = 1 << 28
# Up to this many columns, each must match by itself. Wider rows hold class scores or a mask, and match as a whole.
_MAX_COLUMNS_APART = 16
# Up to this many columns of whole numbers are ids, which must match exactly. More are taken to be coordinates.
_MAX_ID_COLUMNS = 2
# Fewer unmatched rows than this are too little evidence to give a meaningful fraction.
_MIN_ROWS_TO_JUDGE = 3


@dataclass(frozen=True)
class Matching:
    """The result of matching the candidate's rows with the baseline's rows for one sample."""

    error: float
    """The RMS error of the rows that have a match, relative to each column's spread."""
    unmatched: float
    """The score-weighted fraction of rows without a match, over all samples.

    It is 0 if this sample has no such row, and infinite if the fraction is large but comes from only one or two rows.
    """


def outputs_in_lists(model: Model, names: Iterable[str]) -> list[str]:
    """Return the named outputs that come after a data-dependent selection, such as TopK or NonMaxSuppression."""
    index = model.index
    selections = {i for i in index.working if index.nodes[i].op_type in _SELECTING}
    selections = {i for i in selections if index.nodes[i].output[0] in index.value_dependent}
    return [name for name in names if selections and not selections.isdisjoint(index.ancestors([name]))]


def match(runs: Runs, names: Sequence[str], limit: float, column_limit: float) -> dict[Sample, Matching]:
    """Join the named outputs as columns of one table, and return how well its rows match for each sample.

    The result is empty if the outputs do not form one table. Two rows match if their RMS distance is within `limit` and
    each column is within `column_limit`, both relative to the columns' spread.
    """
    lists = _lists(runs, names)
    if not lists:
        return {}
    exact = np.concatenate([want for want, _ in chain.from_iterable(lists.values())])
    if not exact.size:
        return {}
    columns = _Columns(exact, limit, column_limit)

    errors, missed = {}, {}
    total = missed_rows = 0.0
    for sample, pairs in lists.items():
        # Match in both directions, so that missing rows and extra rows both count.
        distances = []
        for want, got in pairs:
            distances += [columns.distances(want, got), columns.distances(got, want)]
        distance = np.concatenate(distances)
        weight = columns.weights(np.concatenate(list(chain.from_iterable(pairs))))
        is_matched = np.isfinite(distance)
        errors[sample] = float(np.sqrt(np.mean(np.square(distance[is_matched])))) if is_matched.any() else 0
        missed[sample] = float(weight[~is_matched].sum())
        total += float(weight.sum())
        missed_rows += np.count_nonzero(weight[~is_matched])

    share = sum(missed.values()) / total if total else 0
    if missed_rows < _MIN_ROWS_TO_JUDGE and share > limit / 2:
        share = math.inf
    return {sample: Matching(errors[sample], share if missed[sample] else 0) for sample in lists}


class _Columns:
    """The role (id, score or other) and the scale of each column, inferred from the baseline's rows of all samples."""

    def __init__(self, exact: Array, limit: float, column_limit: float) -> None:
        self._limit, self._column_limit = limit, column_limit
        is_whole = np.asarray((exact == np.rint(exact)).all(axis=0))
        self._is_id = is_whole & (np.count_nonzero(is_whole) <= _MAX_ID_COLUMNS)
        self._is_score = ~is_whole & (exact.min(axis=0) >= 0) & (exact.max(axis=0) <= 1)
        self._is_score &= np.count_nonzero(self._is_score) == 1  # if several fit, some may be coordinates
        magnitude, spread = np.sqrt(np.mean(np.square(exact), axis=0)), exact.std(axis=0)
        # A standard deviation needs several rows that differ. Otherwise, and for scores, the magnitude is the scale.
        self._scale = np.where(self._is_score | (spread == 0) | (len(exact) < 8), magnitude, spread)
        self._scale[self._scale == 0] = 1
        scores = exact[:, self._is_score]
        self._cut_off = float(scores.min()) if scores.size and np.ptp(scores) else 0

    def distances(self, rows: Array, others: Array) -> Array:
        """Return the distance from each of `rows` to the nearest of `others`, or infinity if none is close enough."""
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
        """Return the weight of each row: how far its score is above the cut-off, or 1 if there is no score column.

        A row at the cut-off is a near tie, so it has no weight.
        """
        if not self._is_score.any():
            return np.ones(len(rows))
        return np.asarray(np.maximum(rows[:, self._is_score][:, 0] - self._cut_off, 0))


def _lists(runs: Runs, names: Sequence[str]) -> dict[Sample, list[tuple[Array, Array]]]:
    """Return the baseline's and the candidate's table for each batch entry of each sample, with outputs as columns.

    The result is empty if the outputs are not finite, do not form one table, or are too large to match.
    """
    sides = list(chain.from_iterable(runs.values()))
    for side in sides:
        if not all(_is_finite_array(side.get(name)) for name in names):
            return {}
    # An output that is always a single number is a count of the rows, and not a column.
    names = [name for name in names if any(side[name].shape not in ((), (1,)) for side in sides)]
    if not names:
        return {}
    has_batch = _has_batch_axis(runs, names)
    lists = {}
    try:
        for sample, (want, got) in runs.items():
            want_rows = _rows(want, names, has_batch=has_batch)
            got_rows = _rows(got, names, has_batch=has_batch)
            lists[sample] = list(zip(want_rows, got_rows, strict=True))
    except ValueError:
        return {}
    pairs = list(chain.from_iterable(lists.values()))
    column_counts = {rows.shape[1] for rows in chain.from_iterable(pairs)}
    if len(column_counts) != 1 or any(want.size * len(got) > _MAX_WORK for want, got in pairs):
        return {}
    return lists


def _has_batch_axis(runs: Runs, names: Sequence[str]) -> bool:
    """Return True if the outputs appear to be shaped `[batch, rows, ...]` and not `[rows, ...]`."""
    shapes = []
    for side in chain.from_iterable(runs.values()):
        shapes += [side[name].shape for name in names]
    if min(map(len, shapes)) < 2:
        return False
    for want, got in runs.values():
        if any(len(want[name]) != len(got[name]) for name in names):
            return False  # a batch axis has the same size on both sides
    # A single 2-D output is `[rows, columns]`, unless the length of its second axis varies.
    is_one_table = len(names) == 1 and len(shapes[0]) == 2
    return not is_one_table or len({shape[1] for shape in shapes}) > 1


def _rows(outputs: Values, names: Sequence[str], *, has_batch: bool) -> Array:
    """Join the outputs into one `[batch, rows, columns]` array. Raise `ValueError` if their row counts differ."""
    arrays = [outputs[name] if has_batch else outputs[name][np.newaxis] for name in names]
    tables = [array.reshape(*array.shape[:2], math.prod(array.shape[2:])) for array in arrays]
    return np.concatenate(tables, axis=2, dtype=np.float64)


def _is_finite_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and bool(np.isfinite(value).all())
