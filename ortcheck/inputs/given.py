"""Fits the user's own samples to the model, or says why they do not fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto

from ortcheck.errors import UsageError, suggest
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs import formats
from ortcheck.inputs.sides import Side
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample, Values


@dataclass
class Given:
    samples: list[Sample] = field(default_factory=list)
    expected: dict[Sample, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read(model: Model, inputs: Sequence[Path], expected: Sequence[Path]) -> Given:
    given, index = Given(), model.index
    types = {value.name: value.type for value in model.proto.graph.input}
    for source, arrays in _read_all(inputs, Side("input", list(index.inputs), _only_outputs(model), expected)):
        named = _name(source, arrays, "input", list(index.inputs), list(types))
        required = [name for name, value in index.inputs.items() if not value.type.HasField("optional_type")]
        if missing := [name for name in required if name not in named]:
            raise UsageError(f"{source} has no array for input {missing[0]!r}; add it.")
        fitted = {name: _fit(source, name, array, types[name], given.notes) for name, array in named.items()}
        given.samples.append(Sample(source, fitted, Origin.GIVEN))
    answers = _read_all(expected, Side("output", index.outputs, list(types), inputs))
    if answers and len(answers) != len(given.samples):
        raise UsageError(f"--inputs has {len(given.samples)} samples and --expected {len(answers)}; give one for each.")
    output_types = {value.name: value.type for value in model.proto.graph.output}
    for sample, (source, arrays) in zip(given.samples, answers, strict=False):
        sizes = shapes.named_sizes(index.inputs, sample.values)
        wanted = {}
        for name, array in _name(source, arrays, "output", index.outputs, index.outputs).items():
            array = _as_output(source, name, array, output_types[name])
            wanted[name] = _with_named_batch_axis(array, output_types[name], sizes)
        given.expected[sample] = wanted
    return given


def fit_expected(want: Any, got: Any) -> Any:
    """An expected output that was saved for one example, with the leading batch axis of 1 that the model gives it."""
    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and got.shape == (1, *want.shape):
        return want[np.newaxis]
    return want


def shuffled(sample: Sample, seed: int) -> Sample:
    """A sample that no search has seen, and that is as valid as the user's: its data in another order."""
    random = np.random.default_rng(seed)
    values = {
        name: random.permutation(value.ravel()).reshape(value.shape)
        if value.dtype.kind == "f" and value.size > 4 and "mask" not in name.lower()
        else value
        for name, value in sample.values.items()
    }
    return Sample(f"{sample.name}, shuffled", values)


def _read_all(paths: Sequence[Path], side: Side) -> list[tuple[str, formats.Arrays]]:
    return [item for path in paths for item in formats.read(path, side).items()]


def _only_outputs(model: Model) -> list[str]:
    inputs = {value.name for value in model.proto.graph.input}
    return [name for name in model.index.outputs if name not in inputs]


def _as_output(source: str, name: str, array: Array, declared: TypeProto) -> Array:
    """Text as ONNX Runtime returns it. Numbers keep their type, as another one may be the export's fault."""
    is_text = array.dtype.kind in "USO"
    if declared.tensor_type.elem_type:
        wanted = shapes.dtype(declared)
        array = _typed(array, wanted)
        if array.dtype.names or is_text != (wanted.kind == "O"):
            kind = "string" if wanted.kind == "O" else wanted
            raise UsageError(f"{source}: output {name!r} is {array.dtype}, but the model gives {kind}; convert it.")
    if is_text:
        return _as_text(source, name, array)
    return np.asarray(array)


def _with_named_batch_axis(array: Array, declared: TypeProto, sizes: dict[str, int]) -> Array:
    """A batch axis need not lead: a recurrent model gives [time, batch, features]."""
    dims = shapes.dims(declared) or []
    if len(dims) == array.ndim + 1:
        for axis, dim in enumerate(dims):
            if isinstance(dim, str) and "batch" in dim.lower() and sizes.get(dim) == 1:
                return np.expand_dims(array, axis)
    return array


def _as_text(source: str, name: str, array: Array) -> Array:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    except UnicodeDecodeError:
        raise UsageError(f"{source}: {name!r} holds bytes that are not UTF-8, as ONNX needs; convert them.") from None
    return np.array(items, object).reshape(array.shape)


def _typed(array: Array, wanted: np.dtype[Any]) -> Array:
    """Numbers from plain JSON take the model's type, if they fit it."""
    plain = np.asarray(array)
    if not isinstance(array, formats.Untyped) or plain.dtype.kind not in "biuf" or wanted.kind == "O":
        return plain
    with np.errstate(all="ignore"):
        cast = plain.astype(wanted)
    if wanted.kind in "biu" and not np.array_equal(cast, plain):
        return plain
    if not np.array_equal(np.isinf(cast), np.isinf(plain)):
        return plain
    return cast


def _name(source: str, arrays: formats.Arrays, side: str, order: list[str], known: list[str]) -> formats.Arrays:
    if not arrays:
        raise UsageError(f"{source} holds no arrays; save the model's {side}s in it.")
    if all(re.fullmatch(r"arr_\d+", name) and name not in known for name in arrays):
        if set(arrays) != {f"arr_{k}" for k in range(len(order))}:
            raise UsageError(
                f"{source} has {len(arrays)} unnamed arrays for the model's {len(order)} {side}s; "
                f"save them by name, as in numpy.savez(file, **{{{order[0]!r}: ...}})."
            )
        return {name: arrays[f"arr_{k}"] for k, name in enumerate(order)}
    for name in arrays:
        if name not in known:
            unused = [other for other in order if other not in arrays] or order
            hint = f"did you mean {unused[0]!r}?" if len(unused) == 1 != len(arrays) - len(order) else None
            raise UsageError(f"{source}: the model has no {side} {name!r}; {hint or suggest(name, unused)}")
    return arrays


def _fit(source: str, name: str, array: Array, declared: TypeProto, notes: list[str]) -> Array:
    if "sequence_type" in str(declared) or not (declared := shapes.element(declared)).tensor_type.elem_type:
        raise UsageError(f"input {name!r} is not a tensor, so {source} cannot hold it; leave out --inputs.")
    dims, wanted = shapes.dims(declared), shapes.dtype(declared)
    array = _typed(array, wanted)
    if not shapes.admits(dims, array.shape):
        raise UsageError(
            f"{source}: input {name!r} has shape {shapes.text(array.shape)}, "
            f"but the model takes {shapes.text(dims or [])}; reshape it."
        )
    if wanted.kind == "O" and array.dtype.kind in "USO":
        return _as_text(source, name, array)
    if array.dtype.newbyteorder("=") == wanted:
        return array.astype(wanted, copy=False)
    if array.dtype.kind == wanted.kind and wanted.kind in "fi":
        with np.errstate(over="ignore"):
            cast = array.astype(wanted)
        if np.array_equal(cast, array) if wanted.kind == "i" else np.array_equal(np.isinf(cast), np.isinf(array)):
            if (note := f"Input {name!r} was cast from {array.dtype} to {wanted}.") not in notes:
                notes.append(note)
            return cast
        raise UsageError(f"{source}: input {name!r} has values beyond the model's type, {wanted}; correct them.")
    kind = "string" if wanted.kind == "O" else wanted
    raise UsageError(f"{source}: input {name!r} is {array.dtype}, but the model takes {kind}; convert it with astype.")
