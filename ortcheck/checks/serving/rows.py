"""Finds out whether the result for one request depends on the rest of its batch, or on its padding.

A server batches and pads requests as they arrive, so such a model answers the same request differently from time to
time. Dynamic quantization is the usual cause: it takes one scale from the whole tensor.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcheck.checks.serving.replay import Replay
from ortcheck.compare.metrics.difference import VISIBLE, Difference, difference_of
from ortcheck.compare.rounding import noise, precision
from ortcheck.compare.rows import DYNAMIC_QUANTIZERS, first_dependent_node, leading_block
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure, Sample, Values

# PyTorch names an unnamed axis after its input, and an input called `batch` holds the nodes of a graph.
_BATCH_NAME = re.compile(r"batch(?!_dynamic_axes)|^b$|^bs$", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|len|step|frame|^t$", re.IGNORECASE)
# Only these masks are known to have 1 for a token and 0 for padding.
_MASK_NAME = re.compile(r"attention_mask|input_mask")
_MIN_TOKENS = 4  # half of a shorter text is too little to compare


@dataclass(frozen=True)
class Request:
    """One request in two forms: `alone`, and as a server may run it, inside a batch or followed by padding."""

    alone: Sample
    surrounded: Sample
    axes: Mapping[str, int]
    """The batch axis or the token axis of each model input that has one."""
    row: int | None
    """The request's row in the batch, or None if it is padded instead."""

    def part_of(self, surrounded: Any, alone: Any) -> Any:
        """Return the elements of an output of the surrounded form that match `alone`, or None if they are not known."""
        if self.row is None:
            return leading_block(surrounded, alone)
        if not (isinstance(surrounded, np.ndarray) and isinstance(alone, np.ndarray) and surrounded.ndim == alone.ndim):
            return None
        grown = [axis for axis, size in enumerate(alone.shape) if size != surrounded.shape[axis]]
        if (
            len(grown) != 1
            or alone.shape[grown[0]] != 1
            or {surrounded.shape[grown[0]]} != _sizes(self.surrounded, self.axes)
        ):
            return None
        return np.take(surrounded, [self.row], grown[0])


@dataclass(frozen=True)
class Dependence:
    """An output that changes with its batch or its padding, and the position of the node where that starts."""

    request: Request
    output: str
    change: Difference
    position: int | None


def requests(model: Model, samples: Sequence[Sample]) -> list[Request]:
    """Build a batched request and a padded request from the samples, as far as the model allows them."""
    if model.is_random:
        return []
    return list(filter(None, (_in_batch(model, samples), _with_padding(model, samples))))


def _dims(model: Model, name: str) -> shapes.Dims:
    return shapes.dims(model.index.inputs[name].type) or []


def _is_dynamic(model: Model, name: str, axis: int) -> bool:
    dims = _dims(model, name)
    return axis < len(dims) and not isinstance(dims[axis], int)


def _named_batch_axes(model: Model) -> dict[str, int]:
    """Return the axis that is named like a batch, for each input that has one."""
    axes: dict[str, int] = {}
    for name in model.index.inputs:
        for axis, dim in enumerate(_dims(model, name)):
            if isinstance(dim, str) and _BATCH_NAME.search(dim):
                axes.setdefault(name, axis)
    return axes


def _batch_axes(model: Model) -> dict[str, int]:
    """Return the batch axis of each input that has one: the axis of that name, or else a dynamic first axis."""
    axes = _named_batch_axes(model)
    for name in model.index.inputs:
        if _is_dynamic(model, name, 0) and not _TIME_NAME.search(str(_dims(model, name)[0])):
            axes.setdefault(name, 0)
    return axes


def _sizes(sample: Sample, axes: Mapping[str, int]) -> set[int]:
    return {sample.values[name].shape[axis] for name, axis in axes.items()}


def _row_of(sample: Sample, axes: Mapping[str, int], row: int) -> Sample:
    return _changed(sample, {name: np.take(sample.values[name], [row], axis) for name, axis in axes.items()})


def _in_batch(model: Model, samples: Sequence[Sample]) -> Request | None:
    """Take one row out of a batched sample, or else put two samples into a batch. Return None if neither works."""
    axes = _batch_axes(model)
    # A first axis with another name may hold graph nodes or points, which are meant to interact.
    if not axes or not (_named_batch_axes(model) or model.operators & DYNAMIC_QUANTIZERS):
        return None
    for sample in samples:
        sizes = _sizes(sample, axes)
        if len(sizes) == 1 and min(sizes) > 1:
            row = _smallest_row(sample, axes)
            return Request(_row_of(sample, axes, row), sample, axes, row)
    first_by_shape: dict[object, Sample] = {}
    for sample in samples:
        first = first_by_shape.setdefault(tuple(sample.values[name].shape for name in axes), sample)
        if first is not sample and _sizes(sample, axes) == {1}:
            both = {
                name: np.concatenate([first.values[name], sample.values[name]], axis) for name, axis in axes.items()
            }
            return _in_batch(model, [_changed(first, both)])
    return None


def _smallest_row(sample: Sample, axes: Mapping[str, int]) -> int:
    """Return the row with the smallest float values, as a shared quantization scale affects that row most."""
    for name, axis in axes.items():
        value = np.moveaxis(sample.values[name], axis, 0)
        if value.dtype.kind == "f" and value.size:
            return int(np.abs(value).reshape(len(value), -1).max(axis=1).argmin())
    return 0


def _with_padding(model: Model, samples: Sequence[Sample]) -> Request | None:
    """Shorten one text in two ways: by cutting off its second half, and by masking that half.

    The text is run without the rest of its batch, because a model may merge its batch axis with its token axis.
    """
    masks = [name for name in model.index.inputs if _MASK_NAME.search(name) and len(_dims(model, name)) == 2]
    if len(masks) != 1:
        return None
    sequences = [name for name in model.index.inputs if _is_dynamic(model, name, 1)]
    for sample in samples:
        mask = sample.values[masks[0]]
        names = [name for name in sequences if sample.values[name].shape[:2] == mask.shape]
        if len(names) < 2 or masks[0] not in names or not mask.size:
            continue
        row = int((mask == 1).sum(axis=1).argmax())
        tokens = np.flatnonzero(mask[row] == 1)
        batch_axes = {
            name: axis for name, axis in _batch_axes(model).items() if sample.values[name].shape[axis] == len(mask)
        }
        text = _row_of(sample, batch_axes, row)
        if len(tokens) >= _MIN_TOKENS and len(text.values[masks[0]]) == 1:
            length = len(tokens) // 2
            short = {name: text.values[name][:, tokens[:length]] for name in names}
            padded = {name: text.values[name][:, tokens] for name in names}
            for value in padded.values():
                value[:, length:] = 0
            return Request(_changed(text, short), _changed(text, padded), dict.fromkeys(names, 1), None)
    return None


def _changed(sample: Sample, values: Mapping[str, Any]) -> Sample:
    return Sample(sample.name, {**sample.values, **values}, sample.origin)


def dependence(replay: Replay, request: Request) -> Dependence | None:
    """Return how the outputs depend on the batch or the padding, or None if they differ only by rounding."""
    model = replay.model
    alone, surrounded = (next(iter(replay.runs()[sample]), None) for sample in (request.alone, request.surrounded))
    if alone is None or surrounded is None or isinstance(alone, Failure) or isinstance(surrounded, Failure):
        return None
    changes = _changes(model, request, alone, surrounded)
    if not changes:
        return None
    output = max(changes, key=lambda name: changes[name].loss)
    change = changes[output]
    if not _is_more_than_rounding(replay, request, output, change):
        return None

    # The search expects the request in the first row.
    rolled = {
        name: np.roll(request.surrounded.values[name], -(request.row or 0), axis) for name, axis in request.axes.items()
    }
    whole = _changed(request.surrounded, rolled)
    position = first_dependent_node(replay.runtime, model, whole, request.alone, change.size)
    operator = None if position is None else model.index.nodes[position].op_type
    if request.row is None:
        is_by_design = operator in ("Gather", "Slice")  # the model reads its last token, so its users pad on the left
    else:
        is_by_design = operator not in DYNAMIC_QUANTIZERS and not _named_batch_axes(model)
    return None if is_by_design else Dependence(request, output, change, position)


def _changes(model: Model, request: Request, alone: Values, surrounded: Values) -> dict[str, Difference]:
    """Return the visible change of each output in which the request's own elements can be found."""
    changes = {}
    for name, value in alone.items():
        part = request.part_of(surrounded.get(name), value)
        if part is None or name not in model.index.value_dependent:
            continue
        change = difference_of(value, part)
        if change.loss > VISIBLE and not model.index.is_sized_by_values(name):
            changes[name] = change
    return changes


def _is_more_than_rounding(replay: Replay, request: Request, output: str, change: Difference) -> bool:
    """Return True if an output's change comes from the other rows or the padding, and not from rounding.

    Kernels round differently at another size, and a model can amplify that. So the size is kept, and only the values
    around the request are replaced. If that changes nothing, the output may still depend on the size itself, which
    counts if it exceeds the measured rounding noise.
    """
    runtime, model = replay.runtime, replay.model
    replaced = {}
    for name, axis in request.axes.items():
        value, own = request.surrounded.values[name], request.alone.values[name]
        if request.row is not None:
            replaced[name] = np.repeat(own, value.shape[axis], axis)
        elif not _MASK_NAME.search(name):
            replaced[name] = value.copy()
            replaced[name][:, own.shape[1] :] = own[:, -1:]
    samples = [request.alone, request.surrounded, _changed(request.surrounded, replaced)]
    runs = runtime.run(model.source or model, samples, replay.options).successes()
    if len(runs) < len(samples):
        return False
    alone, *surrounded = (outputs[output] for outputs in runs)
    before, after = (request.part_of(value, alone) for value in surrounded)
    if difference_of(before, after).loss > VISIBLE:
        return True

    unoptimized = runtime.run(model.source or model, [request.alone]).outputs(request.alone)
    if unoptimized is None or precision.of_output(model, output) is precision.Precision.QUANTIZED:
        return False
    allowance = noise.HALF if precision.has_halves(model) else noise.Allowance()
    experiment = noise.NoiseExperiment(runtime, model, request.alone.values, unoptimized)
    return not noise.estimate(experiment, {output: before}, {output: change}, {output: allowance})[output].is_explained
