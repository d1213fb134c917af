"""Measures the loss of a quantized or float16 model, for every check that allows one.

The loss is the root mean square (RMS) of an output's error, divided by the output's spread: normally its standard
deviation over all samples. A plain relative norm would hide too much. An offset, or box coordinates in pixels next to
scores, can make up nearly all of the norm while the values that users read are wrong. For the same reason, each slice
of a short axis is also measured on its own scale.

The exact side is the full-precision baseline. A `pool` is the exact values of one output on all samples, and sets the
scale. Measures that have a different limit are rescaled, so that every loss can be compared with the same limit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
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
from ortcheck.results import Origin, percent
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

QUANTIZED_LIMIT = 0.2
"""The largest acceptable loss of a quantized model.

Trained models that were quantized as ONNX Runtime recommends reach 0.19. Test any change with `benchmarks/lossy.py`.
"""
HALF_LIMIT = 0.03
"""The largest acceptable loss of a float16 model, chosen so that trained models that convert correctly pass."""
NEGLIGIBLE_LOSS = 0.005
"""The loss up to which a float16 error counts as normal rounding, and its cause is not investigated."""

# A single slice may lose more than the whole output. In a correct int8 model, one channel has a loss of 0.13 where the
# whole output has 0.04.
_QUANTIZED_SLICE_LIMIT = 0.4
_HALF_SLICE_LIMIT = 0.12
# The largest of a thousand random scores is about this many standard deviations above their mean.
_LEAD_IN_SPREADS = 3
# The top score's lead can raise the scale to at most this many standard deviations. Without a cap, a very confident
# classifier would be allowed any error.
_MAX_SCALE_BY_LEAD = 2.5
# A column whose range is below this fraction of its magnitude varies only by rounding, and counts as constant.
_MIN_RELATIVE_RANGE = 1e-5
# The longest axis whose slices are measured separately. Detectors put 4 coordinates, 80 classes and 32 mask weights on
# one axis.
_MAX_SLICES = 128
# The same for an output with one row per input. A longer row is a feature vector, whose single entries nobody reads.
_MAX_COLUMNS = 16
# The standard deviation of fewer values is unreliable, so their magnitude is used instead.
_MIN_VALUES_FOR_SPREAD = 8
# The error of fewer values varies too much by chance to be compared with the limit on its own.
_MIN_VALUES_ALONE = 16
# A sample with fewer values than that fails on its own only at this many times the limit.
_SMALL_SAMPLE_FACTOR = 4
# As a fraction of the limit. A probability that moves by less is unlikely to change a decision.
_NEGLIGIBLE_PROBABILITY_CHANGE = 0.25


@dataclass(frozen=True)
class Loss:
    """The loss of one output on one sample."""

    size: float = 0
    """The RMS error relative to the output's spread or, for labels, a value based on the fraction that changed."""
    text: str = ""
    """A description for the user, written to follow the output's name in a sentence."""


Losses = dict[Sample, dict[str, Loss]]
_Pairs = Mapping[Sample, tuple[Array, Array]]


@dataclass(frozen=True)
class LossMeasure:
    """The method of measuring one model's loss. `model` is the full-precision graph, if one is available."""

    runtime: Runtime
    model: Model
    is_half: bool = False
    context: Mapping[Sample, Values] = field(default_factory=dict)
    """The exact outputs of additional samples, which are used only to compute each output's spread."""

    @property
    def limit(self) -> float:
        """The largest loss that a correct conversion to this precision may have."""
        return HALF_LIMIT if self.is_half else QUANTIZED_LIMIT

    @property
    def _slice_limit(self) -> float:
        return _HALF_SLICE_LIMIT if self.is_half else _QUANTIZED_SLICE_LIMIT

    def of(self, runs: Runs) -> Losses:
        """Return the loss of each output on each sample, leaving out key-value caches."""
        losses: Losses = {sample: {} for sample in runs}
        all_names = chain.from_iterable(want for want, _ in runs.values())
        names = scores.without_kv_cache(dict.fromkeys(all_names))
        # Generated inputs may drive a model far out of its usual range, so they get a scale of their own.
        for origin in Origin:
            group = {sample: pair for sample, pair in runs.items() if sample.origin is origin}
            wanted = {sample: want for sample, want in self.context.items() if sample.origin is origin}
            wanted |= {sample: want for sample, (want, _) in group.items()}
            for name in names if group else ():
                arrays = [_as_array(want[name]) for want in wanted.values() if name in want]
                pool = [array for array in arrays if array is not None]
                for sample, loss in self._of_output(name, group, pool).items():
                    losses[sample][name] = loss
            self._match_rows(group, names, losses)
        return losses

    def _match_rows(self, runs: Runs, names: Sequence[str], losses: Losses) -> None:
        """Measure outputs that are sorted or filtered lists again as unordered rows, and keep the smaller loss."""
        names = detections.outputs_in_lists(self.model, names)
        differing = []
        for sample in runs:
            if any(losses[sample].get(name, Loss()).size > NEGLIGIBLE_LOSS for name in names):
                differing.append(sample)
        matchings = detections.match(runs, names, self.limit, self._slice_limit) if differing else {}
        for sample in filter(matchings.__contains__, differing):
            error, unmatched = matchings[sample].error, matchings[sample].unmatched
            as_rows = Loss(error, _describe(error))
            # A tenth of the rows may have no match, so that fraction is rescaled to equal the limit.
            unmatched_loss = unmatched * self.limit / GROSS
            if unmatched_loss > error:
                as_rows = Loss(unmatched_loss, f"differs in {unmatched:.0%} of its rows, weighted by score")
            for name in filter(losses[sample].__contains__, names):
                losses[sample][name] = min(losses[sample][name], as_rows, key=lambda loss: loss.size)

    def _of_output(self, name: str, runs: Runs, pool: Sequence[Array]) -> dict[Sample, Loss]:
        """Return the loss of one output on each sample, using the measure for labels or for numbers as appropriate."""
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
        """Return the loss of an output of labels on each sample, from the fraction changed, ignoring near ties."""
        ties = NearTies(self.runtime, self.model, name, list(pairs), self.limit)
        by_sample = {sample: Labels(want, got, ties.at(sample, want, got)) for sample, (want, got) in pairs.items()}
        found = dict.fromkeys(pairs, Loss())
        for sample, (share, text) in changed_labels.shares(by_sample, pool, "labels").items():
            # Rounding to float16 can only change a label at a near tie, so any other change is beyond every limit.
            found[sample] = Loss(math.inf if self.is_half and ties.are_known else self._as_loss(share), text)
        return found

    def _of_numbers(
        self, name: str, pairs: _Pairs, pool: Sequence[Array], differences: Mapping[Sample, Difference]
    ) -> dict[Sample, Loss]:
        """Return the loss of a numeric output on each sample, as the worst of several measures.

        The measures cover the whole output, top classes, columns that became constant, each slice of a short axis, the
        values other than huge ones, and in float16 the worst single element.
        """
        may_be_probabilities = scores.may_hold_probabilities(self.model, name)
        floor = _NEGLIGIBLE_PROBABILITY_CHANGE * self.limit if may_be_probabilities else None
        sizes = _relative_errors(pairs, pool, None, floor)
        found = {sample: [Loss(size[0], _describe(size[0]))] for sample, size in sizes.items()}

        class_axis = scores.class_axis(self.model, name, pool)
        if class_axis is not None:
            found = self._of_class_scores(pairs, pool, found, class_axis, are_probabilities=may_be_probabilities)
        if text := _what_became_constant(pairs, floor, are_classes=class_axis is not None):
            for sample, (want, got) in pairs.items():
                found[sample].append(Loss(1 if (want != got).any() else 0, text))

        for axis in self._slice_axes(name, pool):
            for sample, by_slice in _relative_errors(pairs, pool, axis, floor).items():
                worst = int(by_slice.argmax())
                place = f"at index {worst} of axis {axis}"
                is_constant = np.ptp(np.take(pairs[sample][1], worst, axis)) == 0 and by_slice[worst] >= 1
                if is_constant:
                    text = f"is constant {place}, where it should vary"
                else:
                    text = f"{_describe(by_slice[worst])} {place}"
                found[sample].append(Loss(by_slice[worst] * self.limit / self._slice_limit, text))

        peak = max(float(np.abs(_numbers(array)).max(initial=0)) for array in pool)
        for sample in pairs:
            difference = differences[sample]
            if difference.overall < difference.peak and pairs[sample][0].size >= _MIN_VALUES_ALONE:
                text = f"differs (relative L2 error {percent(difference.l2)}, not counting huge values)"
                found[sample].append(Loss(difference.l2, text))
            # Rounding to float16 moves no element far, so a large error in a single element counts too.
            if self.is_half and peak and difference.absolute > (floor or 0):
                share = difference.absolute / peak
                found[sample].append(Loss(share, f"differs (max error {percent(share)} of the largest value)"))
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
        """Return the losses of an output of class scores: the `whole` loss rescaled, and one for changed top classes.

        A larger error is allowed if the top class usually has a large lead over the median score. A change of the top
        class counts as a changed label, unless the two scores were nearly tied.
        """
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
            is_counted = np.ptp(want, axis=-1) > 0  # rows of equal scores are padding
            by_sample[sample] = Labels(want.argmax(axis=-1)[is_counted], winners[is_counted], gaps[is_counted] <= tie)
        changes = changed_labels.shares(by_sample, [array.argmax(axis=-1) for array in exact], "top classes")

        found = {}
        for sample, (loss,) in whole.items():
            size = loss.size * spread / scale if scale else loss.size
            found[sample] = [Loss(size, _describe(size))]
            if sample in changes:
                share, text = changes[sample]
                found[sample].append(Loss(self._as_loss(share), text))
        return found

    def _as_loss(self, share: float) -> float:
        """Convert a fraction of changed labels to a loss, so that a tenth reaches a quantized model's limit."""
        return share * max(self.limit / GROSS, 1)

    def _slice_axes(self, name: str, pool: Sequence[Array]) -> Iterator[int]:
        """Yield the output's short, fixed-size axes after the first, whose entries may have different meanings."""
        shape = pool[0].shape
        if any(array.ndim != len(shape) for array in pool):
            return
        declared = shapes.dims(self.model.types.get(name)) or []
        input_dims: set[object] = set()
        for value in self.model.index.inputs.values():
            input_dims.update(shapes.dims(value.type) or ())
        is_table = sum(size > 1 for size in shape[1:]) == 1
        if is_table and scores.are_named_scores(self.model, name):
            return  # class scores are compared with each other, so they share one scale
        for axis, size in list(enumerate(shape))[1:]:
            follows_an_input = axis < len(declared) and isinstance(declared[axis], str) and declared[axis] in input_dims
            is_fixed = not follows_an_input and all(array.shape[axis] == size for array in pool)
            has_enough = sum(array.size for array in pool) >= size * _MIN_VALUES_ALONE
            max_size = _MAX_COLUMNS if is_table else _MAX_SLICES
            if is_fixed and has_enough and 1 < size <= max_size:
                yield axis


def _describe(loss: float) -> str:
    """Return the text for a loss, written to follow an output's name in a sentence."""
    return f"differs (RMS error {percent(loss)} of the spread of its values)"


def _score_rows(array: Array, class_axis: int) -> Array:
    """Return the scores as finite float64 values, with the class axis moved last."""
    return np.moveaxis(_numbers(array), class_axis, -1)


def _what_became_constant(pairs: _Pairs, floor: float | None, *, are_classes: bool) -> str | None:
    """Describe the columns of a table that vary across rows in the baseline but are constant in the candidate.

    The result is None if there are none, or if the output is not a table. This test needs fewer rows than measuring a
    column's spread does. In a wide table or in class scores, a few columns may round to one value by chance, so more
    than half must be affected.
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
    varied &= np.ptp(want, axis=0) > np.maximum(_MIN_RELATIVE_RANGE * np.abs(want).max(axis=0), floor or 0)
    varied &= np.mean(want == 0, axis=0) < 0.5  # a quantizer may drop a feature that is seldom active
    lost = np.count_nonzero(varied & (np.ptp(got, axis=0) == 0))
    if not lost or not (is_narrow or 2 * lost > np.count_nonzero(varied)):
        return None
    if want.shape[1] == 1:
        return "is constant, but should vary"
    return f"is constant in {lost} of its columns, which should vary"


def _relative_errors(
    pairs: _Pairs, pool: Sequence[Array], axis: int | None, floor: float | None
) -> dict[Sample, Array]:
    """Return each sample's RMS error relative to the spread, for each slice of `axis` or, if that is None, as a whole.

    `floor` is given if the output may hold probabilities. If no probability moves by more than `floor`, the loss is at
    most the max absolute error.
    """
    exact = np.concatenate([_slices(array, axis) for array in pool], axis=1)
    are_probabilities = (exact.min(axis=1) >= 0) & (exact.max(axis=1) <= 1) & (floor is not None)
    scale = _spread(exact, are_probabilities)
    is_judged = np.ones(len(exact), bool)
    if axis is not None:
        # A channel that is nearly always 0, and small where it is not, is unused. A quantizer may drop it.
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
            # Too few values to rely on: use the error of all samples together, unless this sample's is far larger.
            own = np.maximum(np.minimum(own, overall), own / _SMALL_SAMPLE_FACTOR)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.where(is_judged & (own > 0), own / own_scale, 0)
        largest = np.abs(error).max(axis=1)
        found[sample] = np.where(are_probabilities & (largest <= (floor or 0)), np.minimum(shares, largest), shares)
    return found


def _spread(values: Array, are_probabilities: Array) -> Array:
    """Return the scale of each row: its standard deviation, or its RMS value where that would be misleading.

    The RMS value is used for probabilities, whose offset matters too, and for rows that are constant or very short.
    """
    spread = values.std(axis=1)
    uses_magnitude = are_probabilities | (spread == 0) | (values.shape[1] < _MIN_VALUES_FOR_SPREAD)
    return np.where(uses_magnitude, _rms(values), spread)


def _rms(values: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=1)))


def _slices(array: Array, axis: int | None) -> Array:
    """Reshape an array into one row for each index of `axis`, or into a single row if `axis` is None."""
    numbers = _numbers(array)
    return numbers.reshape(1, -1) if axis is None else np.moveaxis(numbers, axis, 0).reshape(array.shape[axis], -1)


def _numbers(array: Array) -> Array:
    """Return an array as float64, with NaN, infinity and huge mask values replaced by 0.

    `_of_output` has already checked that those values are the same in the baseline and the candidate.
    """
    numbers = array.astype(np.float64)
    return np.where(np.abs(numbers) < SENTINEL, numbers, 0)


def _as_array(value: Any) -> Array | None:
    """Return an output as an array, converting ZipMap's list of maps to a table. Return None for any other value."""
    if isinstance(value, list) and value:
        is_table = all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value)
        if is_table:
            return np.array([[row[key] for key in sorted(row)] for row in value])
    return value if isinstance(value, np.ndarray) else None


@dataclass(frozen=True)
class WithinLoss(Tolerance):
    """A tolerance that limits the loss of each output."""

    measure: LossMeasure
    limit: float
    excused: Mapping[Sample, frozenset[str]] = field(default_factory=dict)
    """The names of the outputs to ignore, for each sample."""

    def losses(self, runs: Runs) -> Losses:
        """Return the loss of each output on each sample, leaving out the `excused` outputs."""
        found = self.measure.of(runs)
        for sample, by_name in found.items():
            found[sample] = {name: loss for name, loss in by_name.items() if name not in self.excused.get(sample, ())}
        return found

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        losses = self.losses(runs)
        return {sample: beyond(losses[sample], self.limit) for sample in runs}


def beyond(losses: Mapping[str, Loss], limit: float) -> dict[str, str]:
    """Return the description of each output whose loss exceeds the limit, by name and with the worst first."""
    ranked = sorted(losses.items(), key=lambda item: -item[1].size)
    return {name: loss.text for name, loss in ranked if loss.size > limit}


def worst_loss(losses: Losses) -> tuple[str, Loss]:
    """Return the name and loss of the output with the largest loss on any sample, or an empty name if none."""
    found = chain.from_iterable(by_name.items() for by_name in losses.values())
    return max(found, key=lambda item: item[1].size, default=("", Loss()))
