"""The one measure of how much a quantized or float16 model loses, for every check that allows a loss.

One norm over a whole output hides too much. An offset, or boxes in pixels beside scores, can be nearly all of that norm
while what users read is ruined. So the error is held against how much the output varies, over all samples together,
and each slice of a short axis is also judged on its own scale.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortcheck.compare.metrics import changed_labels, detections, labels, scores
from ortcheck.compare.metrics.changed_labels import Labels
from ortcheck.compare.metrics.difference import GROSS, SENTINEL, Difference, difference_of
from ortcheck.compare.metrics.near_ties import NearTies
from ortcheck.compare.metrics.tolerance import Runs, Tolerance
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

QUANTIZED_LIMIT = 0.2
"""Trained models that were quantized as ONNX Runtime advises reach 0.19. `benchmarks/lossy.py` tests a change."""
HALF_LIMIT = 0.03
FAINT_LOSS = 0.005
"""Up to here, nobody asks for the cause of a loss in float16."""

_QUANTIZED_SLICE_LIMIT = 0.4  # one channel of a healthy int8 model is 0.13 off where the whole is 0.04
_HALF_SLICE_LIMIT = 0.12
_LEAD_IN_SPREADS = 3  # the largest of a thousand random scores is about so many standard deviations above their mean
_MAX_SCALE_BY_LEAD = 2.5  # times the spread; a very sure classifier would otherwise excuse any error
_ROUNDING = 1e-5  # of a value; a column that varies by less was constant already
_MAX_SLICES = 128  # detectors put 4 coordinates, 80 classes and 32 mask weights on one axis
_MAX_COLUMNS = 16  # a row of more numbers is a feature vector, whose single entries nobody reads
_MIN_VALUES_FOR_SPREAD = 8
_MIN_VALUES_ALONE = 16  # the error of fewer values varies too much by chance to be held to the limit by itself
_LUCK = 4  # times the limit, for such a sample
_FAINT_PROBABILITY = 0.25  # times the limit; no decision rests on a probability that moves by less


@dataclass(frozen=True)
class Loss:
    """How much one output of one sample has lost."""

    size: float = 0
    """The error as a share of the output's standard deviation or, for labels, the share that changed."""
    text: str = ""
    """The same as the end of a sentence about the output."""


Losses = dict[Sample, dict[str, Loss]]
_Pairs = Mapping[Sample, tuple[Array, Array]]


@dataclass(frozen=True)
class LossMeasure:
    """Measures the outputs of one model. `model` is the exact side, if there is a graph of that."""

    runtime: Runtime
    model: Model
    is_half: bool = False
    context: Mapping[Sample, Values] = field(default_factory=dict)
    """The exact outputs of further samples, which count for the scale."""

    @property
    def limit(self) -> float:
        """The loss up to which a conversion is healthy."""
        return HALF_LIMIT if self.is_half else QUANTIZED_LIMIT

    @property
    def _slice_limit(self) -> float:
        return _HALF_SLICE_LIMIT if self.is_half else _QUANTIZED_SLICE_LIMIT

    def of(self, runs: Runs) -> Losses:
        """Measure each output that users read, on each sample."""
        losses: Losses = {sample: {} for sample in runs}
        names = scores.read_by_users(dict.fromkeys(name for want, _ in runs.values() for name in want))
        # Generated inputs may drive a model far out of its usual range, so they get a scale of their own.
        for origin in Origin:
            group = {sample: pair for sample, pair in runs.items() if sample.origin is origin}
            wanted = {sample: want for sample, want in self.context.items() if sample.origin is origin}
            wanted |= {sample: want for sample, (want, _) in group.items()}
            for name in names if group else ():
                pool = [_as_array(want[name]) for want in wanted.values() if name in want]
                for sample, loss in self._of_output(
                    name, group, [array for array in pool if array is not None]
                ).items():
                    losses[sample][name] = loss
            self._match_rows(group, names, losses)
        return losses

    def _match_rows(self, runs: Runs, names: Sequence[str], losses: Losses) -> None:
        """Where lists differ as they stand, put in their loss as sets of rows."""
        names = detections.outputs_in_lists(self.model, names)
        differing = [one for one in runs if any(losses[one].get(name, Loss()).size > FAINT_LOSS for name in names)]
        matchings = detections.match(runs, names, self.limit, self._slice_limit) if differing else {}
        for sample in filter(matchings.__contains__, differing):
            error, unmatched = matchings[sample].error, matchings[sample].unmatched
            as_rows = Loss(error, f"is off by {error:.2g} of its spread")
            if unmatched * self.limit / GROSS > error:
                as_rows = Loss(unmatched * self.limit / GROSS, f"has {unmatched:.0%} of its rows changed, by score")
            for name in filter(losses[sample].__contains__, names):
                losses[sample][name] = min(losses[sample][name], as_rows, key=lambda loss: loss.size)

    def _of_output(self, name: str, runs: Runs, pool: Sequence[Array]) -> dict[Sample, Loss]:
        found, pairs, differences = {}, {}, {}
        for sample, (wanted, outputs) in runs.items():
            if name not in wanted:
                continue
            difference = differences[sample] = difference_of(wanted[name], outputs.get(name))
            want, got = _as_array(wanted[name]), _as_array(outputs.get(name))
            if difference.loss == math.inf or difference.structural:
                found[sample] = Loss(math.inf, str(difference))
            elif want is None or got is None:
                found[sample] = Loss(difference.loss, str(difference))
            elif want.size:
                pairs[sample] = want, got
        if not any(differences[sample] for sample in pairs):
            return found | dict.fromkeys(pairs, Loss())
        if labels.are_labels(self.model, name, pool[0]):
            return found | self._of_labels(name, pairs, pool)
        return found | self._of_numbers(name, pairs, pool, differences)

    def _of_labels(self, name: str, pairs: _Pairs, pool: Sequence[Array]) -> dict[Sample, Loss]:
        ties = NearTies(self.runtime, self.model, name, list(pairs), self.limit)
        by_sample = {sample: Labels(want, got, ties.at(sample, want, got)) for sample, (want, got) in pairs.items()}
        found = dict.fromkeys(pairs, Loss())
        for sample, (share, text) in changed_labels.shares(by_sample, pool, "labels").items():
            # Rounding to float16 changes no label that is known to be no tie.
            found[sample] = Loss(math.inf if self.is_half and ties.are_known else self._as_loss(share), text)
        return found

    def _of_numbers(
        self, name: str, pairs: _Pairs, pool: Sequence[Array], differences: Mapping[Sample, Difference]
    ) -> dict[Sample, Loss]:
        may_be_probabilities = scores.follows_a_squashing(self.model, name)
        floor = _FAINT_PROBABILITY * self.limit if may_be_probabilities else None
        sizes = _relative_errors(pairs, pool, None, floor)
        found = {sample: [Loss(size[0], f"is off by {size[0]:.2g} of its spread")] for sample, size in sizes.items()}

        class_axis = scores.class_axis(self.model, name, pool)
        if class_axis is not None:
            found = self._of_class_scores(pairs, pool, found, class_axis, are_probabilities=may_be_probabilities)
        if text := _what_became_constant(pairs, floor, are_classes=class_axis is not None):
            for sample, (want, got) in pairs.items():
                found[sample].append(Loss(1 if (want != got).any() else 0, text))

        for axis in self._slice_axes(name, pool):
            for sample, by_slice in _relative_errors(pairs, pool, axis, floor).items():
                worst = int(by_slice.argmax())
                part = f"entry {worst} of axis {axis}"
                is_constant = np.ptp(np.take(pairs[sample][1], worst, axis)) == 0 and by_slice[worst] >= 1
                text = (
                    f"is constant in {part}, which varied"
                    if is_constant
                    else f"is off by {by_slice[worst]:.2g} of its spread in {part}"
                )
                found[sample].append(Loss(by_slice[worst] * self.limit / self._slice_limit, text))

        peak = max(float(np.abs(_numbers(array)).max(initial=0)) for array in pool)
        for sample in pairs:
            difference = differences[sample]
            if difference.overall < difference.peak and pairs[sample][0].size >= _MIN_VALUES_ALONE:
                found[sample].append(Loss(difference.l2, f"is off by {difference.l2:.2g}, huge values aside"))
            # Rounding to float16 moves no single element far, so one that is far off counts too.
            if self.is_half and peak and difference.absolute > (floor or 0):
                share = difference.absolute / peak
                found[sample].append(Loss(share, f"is off by {share:.2g} of its peak"))
        return {sample: max(losses, key=lambda loss: loss.size) for sample, losses in found.items()}

    def _of_class_scores(
        self,
        pairs: _Pairs,
        pool: Sequence[Array],
        whole: dict[Sample, list[Loss]],
        axis: int,
        *,
        are_probabilities: bool,
    ) -> dict[Sample, list[Loss]]:
        """Measure class scores. The winner's lead sets the scale too, and another winner counts as a changed label."""
        exact = [_score_rows(array, axis) for array in pool if array.size]
        spread = float(np.concatenate([array.ravel() for array in exact]).std())
        leads = np.concatenate([(array.max(axis=-1) - np.median(array, axis=-1)).ravel() for array in exact])
        scale = spread
        if not are_probabilities:
            scale = float(np.clip(np.median(leads) / _LEAD_IN_SPREADS, spread, _MAX_SCALE_BY_LEAD * spread))
        tie = self.limit * (1 if are_probabilities else scale)

        by_sample = {}
        for sample, pair in pairs.items():
            want, got = (_score_rows(array, axis) for array in pair)
            winners = got.argmax(axis=-1)
            gaps = want.max(axis=-1) - np.take_along_axis(want, winners[..., np.newaxis], -1)[..., 0]
            counts = np.ptp(want, axis=-1) > 0  # not the padding
            by_sample[sample] = Labels(want.argmax(axis=-1)[counts], winners[counts], gaps[counts] <= tie)
        changes = changed_labels.shares(by_sample, [array.argmax(axis=-1) for array in exact], "top classes")

        found = {}
        for sample, (loss,) in whole.items():
            size = loss.size * spread / scale if scale else loss.size
            found[sample] = [Loss(size, f"is off by {size:.2g} of its spread")]
            if sample in changes:
                share, text = changes[sample]
                found[sample].append(Loss(self._as_loss(share), text))
        return found

    def _as_loss(self, share: float) -> float:
        """A tenth of the labels may change in a quantized model, which is the limit."""
        return share * max(self.limit / GROSS, 1)

    def _slice_axes(self, name: str, pool: Sequence[Array]) -> Iterator[int]:
        """Yield the short axes of fixed size, whose entries may mean different things."""
        shape = pool[0].shape
        if any(array.ndim != len(shape) for array in pool):
            return
        declared = shapes.dims(self.model.types.get(name)) or []
        open_sizes = {dim for value in self.model.index.inputs.values() for dim in shapes.dims(value.type) or ()}
        is_table = sum(size > 1 for size in shape[1:]) == 1
        if is_table and scores.are_named_scores(self.model, name):
            return  # the classes are read against each other, on one scale
        for axis, size in list(enumerate(shape))[1:]:
            follows_an_input = axis < len(declared) and isinstance(declared[axis], str) and declared[axis] in open_sizes
            is_fixed = not follows_an_input and all(array.shape[axis] == size for array in pool)
            has_enough = sum(array.size for array in pool) >= size * _MIN_VALUES_ALONE
            if is_fixed and has_enough and 1 < size <= (_MAX_COLUMNS if is_table else _MAX_SLICES):
                yield axis


def _score_rows(array: Array, class_axis: int) -> Array:
    return np.moveaxis(_numbers(array), class_axis, -1)


def _what_became_constant(pairs: _Pairs, floor: float | None, *, are_classes: bool) -> str | None:
    """Describe the columns of a table that varied from row to row, and no longer do.

    This needs fewer rows than a column's spread does. In a wide table a few may round to one value by chance.
    """
    if len({want.shape[1:] for want, _ in pairs.values()}) > 1 or any(want.ndim == 0 for want, _ in pairs.values()):
        return None
    want, got = (np.concatenate([_numbers(pair[side]) for pair in pairs.values()]) for side in (0, 1))
    if sum(size > 1 for size in want.shape[1:]) > 1:
        return None
    want, got = want.reshape(len(want), -1), got.reshape(len(got), -1)
    is_narrow = want.shape[1] <= _MAX_COLUMNS and not are_classes
    distinct = 1 + np.count_nonzero(np.diff(np.sort(want, axis=0), axis=0), axis=0)
    varied = distinct >= (_MIN_VALUES_FOR_SPREAD // 2 if is_narrow else _MIN_VALUES_FOR_SPREAD)
    varied &= np.ptp(want, axis=0) > np.maximum(_ROUNDING * np.abs(want).max(axis=0), floor or 0)
    varied &= np.mean(want == 0, axis=0) < 0.5  # a quantizer may drop a feature that is seldom active
    lost = np.count_nonzero(varied & (np.ptp(got, axis=0) == 0))
    if not lost or not (is_narrow or 2 * lost > np.count_nonzero(varied)):
        return None
    return (
        "is constant, where it varied" if want.shape[1] == 1 else f"is constant in {lost} of its columns, which varied"
    )


def _relative_errors(
    pairs: _Pairs, pool: Sequence[Array], axis: int | None, floor: float | None
) -> dict[Sample, Array]:
    """Return each sample's error as a share of the spread, for each slice of an axis or for the whole.

    `floor` is given for an output that may hold probabilities. If they move by less, that distance is the loss.
    """
    exact = np.concatenate([_slices(array, axis) for array in pool], axis=1)
    are_probabilities = (exact.min(axis=1) >= 0) & (exact.max(axis=1) <= 1) & (floor is not None)
    scale = _spread(exact, are_probabilities)
    is_judged = np.ones(len(exact), bool)
    if axis is not None:
        # A channel that is nearly always 0, and small where it is not, is all but dead. A quantizer may drop it.
        peaks = np.abs(exact).max(axis=1)
        is_dead = (np.mean(exact == 0, axis=1) > 0.9) & (peaks < 0.1 * peaks.max())
        is_judged = (np.ptp(exact, axis=1) > 0) & (are_probabilities | ~is_dead)

    errors = {sample: _slices(got, axis) - _slices(want, axis) for sample, (want, got) in pairs.items()}
    overall = _rms(np.concatenate(list(errors.values()), axis=1))
    found = {}
    for sample, error in errors.items():
        own, own_scale = _rms(error), scale
        if error.shape[1] >= _MIN_VALUES_ALONE:
            own_scale = np.maximum(scale, _spread(_slices(pairs[sample][0], axis), are_probabilities))
        else:
            own = np.maximum(np.minimum(own, overall), own / _LUCK)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.where(is_judged & (own > 0), own / own_scale, 0)
        largest = np.abs(error).max(axis=1)
        found[sample] = np.where(are_probabilities & (largest <= (floor or 0)), np.minimum(shares, largest), shares)
    return found


def _spread(values: Array, are_probabilities: Array) -> Array:
    """Return the standard deviation of each row. The magnitude stands in where the offset means something too."""
    spread = values.std(axis=1)
    uses_magnitude = are_probabilities | (spread == 0) | (values.shape[1] < _MIN_VALUES_FOR_SPREAD)
    return np.where(uses_magnitude, _rms(values), spread)


def _rms(values: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=1)))


def _slices(array: Array, axis: int | None) -> Array:
    """Return a row for each slice of an axis, or one row for the whole."""
    numbers = _numbers(array)
    return numbers.reshape(1, -1) if axis is None else np.moveaxis(numbers, axis, 0).reshape(array.shape[axis], -1)


def _numbers(array: Array) -> Array:
    """NaN, infinity and a mask's huge values count as 0. That both sides have them alike is checked before."""
    numbers = array.astype(np.float64)
    return np.where(np.abs(numbers) < SENTINEL, numbers, 0)


def _as_array(value: Any) -> Array | None:
    """A list of maps, as ZipMap gives, is a table of scores. None for any other sequence."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value)
    ):
        return np.array([[row[key] for key in sorted(row)] for row in value])
    return value if isinstance(value, np.ndarray) else None


@dataclass(frozen=True)
class WithinLoss(Tolerance):
    """No output may lose more than a limit."""

    measure: LossMeasure
    limit: float
    excused: Mapping[Sample, frozenset[str]] = field(default_factory=dict)
    """Outputs that are not judged."""

    def losses(self, runs: Runs) -> Losses:
        """Measure the outputs that are judged."""
        found = self.measure.of(runs)
        for sample, by_name in found.items():
            found[sample] = {name: loss for name, loss in by_name.items() if name not in self.excused.get(sample, ())}
        return found

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        losses = self.losses(runs)
        return {sample: beyond(losses[sample], self.limit) for sample in runs}


def beyond(losses: Mapping[str, Loss], limit: float) -> dict[str, str]:
    """Describe the outputs that lose more than a limit, the worst first."""
    ranked = sorted(losses.items(), key=lambda item: -item[1].size)
    return {name: loss.text for name, loss in ranked if loss.size > limit}


def worst_loss(losses: Losses) -> tuple[str, Loss]:
    """Return the output that loses most on any sample."""
    found = [item for by_name in losses.values() for item in by_name.items()]
    return max(found, key=lambda item: item[1].size, default=("", Loss()))
