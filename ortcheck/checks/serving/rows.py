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
from ortcheck.compare.rows import first_dependent_node, leading_block
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure, Sample, Values

DYNAMIC_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"})
_BATCH_NAME = re.compile(r"batch|^b$|^bs$", re.IGNORECASE)
# Only these masks are known to have 1 for a token and 0 for padding.
_MASK_NAME = re.compile(r"attention_mask|input_mask")
_MIN_TOKENS = 4  # half of a shorter text is too little to compare


@dataclass(frozen=True)
class Request:
    """One request in two forms: `alone`, and as a server may run it, inside a batch or followed by padding."""

    alone: Sample
    surrounded: Sample
    inputs: Sequence[str]
    """The model inputs that have the batch axis or the token axis."""
    row: int | None
    """The request's row in the batch, or None if it is padded instead."""

    def part_of(self, surrounded: Any, alone: Any) -> Any:
        """Return the elements of an output of the surrounded form that match `alone`, or None if they are not known."""
        if self.row is None:
            return leading_block(surrounded, alone)
        rows = len(self.surrounded.values[self.inputs[0]])
        if not (isinstance(surrounded, np.ndarray) and isinstance(alone, np.ndarray)):
            return None
        has_batch_axis = alone.shape[:1] == (1,) and surrounded.shape == (rows, *alone.shape[1:])
        return surrounded[self.row : self.row + 1] if has_batch_axis else None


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


def _has_named_batch(model: Model, names: Sequence[str]) -> bool:
    return any(_BATCH_NAME.search(str(_dims(model, name)[0])) for name in names)


def _in_batch(model: Model, samples: Sequence[Sample]) -> Request | None:
    """Take one row out of a batched sample, or else put two samples into a batch. Return None if neither works."""
    names = [name for name in model.index.inputs if _is_dynamic(model, name, 0)]
    # A first axis with another name may hold time steps or graph nodes, which are meant to interact.
    if not names or not (_has_named_batch(model, names) or model.operators & DYNAMIC_QUANTIZERS):
        return None
    for sample in samples:
        sizes = {len(sample.values[name]) for name in names}
        if len(sizes) == 1 and min(sizes) > 1:
            row = _smallest_row(sample, names)
            values = {name: sample.values[name][row : row + 1] for name in names}
            return Request(_changed(sample, values), sample, names, row)
    first_by_shape: dict[object, Sample] = {}
    for sample in samples:
        first = first_by_shape.setdefault(tuple(sample.values[name].shape for name in names), sample)
        if first is not sample and all(len(sample.values[name]) == 1 for name in names):
            batch = _changed(first, {name: np.concatenate([first.values[name], sample.values[name]]) for name in names})
            return _in_batch(model, [batch])
    return None


def _smallest_row(sample: Sample, names: Sequence[str]) -> int:
    """Return the row with the smallest float values, as a shared quantization scale affects that row most."""
    for name in names:
        value = sample.values[name]
        if value.dtype.kind == "f" and value.size:
            return int(np.abs(value).reshape(len(value), -1).max(axis=1).argmin())
    return 0


def _with_padding(model: Model, samples: Sequence[Sample]) -> Request | None:
    """Shorten an unpadded text in two ways: by cutting off its second half, and by masking that half."""
    masks = [name for name in model.index.inputs if _MASK_NAME.search(name) and len(_dims(model, name)) == 2]
    if len(masks) != 1:
        return None
    sequences = [name for name in model.index.inputs if _is_dynamic(model, name, 1)]
    for sample in samples:
        mask = sample.values[masks[0]]
        names = [name for name in sequences if sample.values[name].shape[:2] == mask.shape]
        if len(names) > 1 and masks[0] in names and mask.size and mask.shape[1] >= _MIN_TOKENS and (mask == 1).all():
            length = mask.shape[1] // 2
            short = {name: sample.values[name][:, :length] for name in names}
            padded = {name: sample.values[name].copy() for name in names}
            for value in padded.values():
                value[:, length:] = 0
            return Request(_changed(sample, short), _changed(sample, padded), names, None)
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
    rolled = {name: np.roll(request.surrounded.values[name], -(request.row or 0), axis=0) for name in request.inputs}
    whole = _changed(request.surrounded, rolled)
    position = first_dependent_node(replay.runtime, model, whole, request.alone, change.size)
    operator = None if position is None else model.index.nodes[position].op_type
    if request.row is None:
        is_by_design = operator in ("Gather", "Slice")  # the model reads its last token, so its users pad on the left
    else:
        is_by_design = operator not in DYNAMIC_QUANTIZERS and not _has_named_batch(model, request.inputs)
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
    for name in request.inputs:
        value, own = request.surrounded.values[name], request.alone.values[name]
        if request.row is not None:
            replaced[name] = np.repeat(own, len(value), axis=0)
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
