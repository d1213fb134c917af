"""Fits the user's own samples to the model, or says why they do not fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto

from ortcheck.config.settings import InMemory, Settings, Source
from ortcheck.errors import UsageError, suggest
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs.given import formats, in_memory
from ortcheck.inputs.given.companions import Companions
from ortcheck.inputs.given.media import Media
from ortcheck.inputs.given.sides import Direction, Side
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample, Values

_MAX_ELEMENTS_OF_SETTING = 4  # so few floats are settings, such as scales, whose order matters

Casts = dict[tuple[np.dtype[Any], np.dtype[Any]], dict[str, None]]
"""The inputs that were cast, by their old and new types."""


@dataclass
class Given:
    """The user's samples, the outputs that they expect, and notes on what was converted."""

    samples: list[Sample] = field(default_factory=list)
    expected: dict[Sample, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def named_in(settings: Settings, model: Model, path: Path) -> Given:
    """Read all the samples that the settings name, for the model in this file."""
    models = [path, *filter(None, [settings.reference])]
    if not settings.inputs_of_expected:
        return read(model, settings.inputs, settings.expected, models)
    own, stored = (
        read(model, settings.inputs, (), models),
        read(model, settings.inputs_of_expected, settings.expected, models),
    )
    note = "The inputs of [tool.ortcheck] were checked too, as its expected outputs belong to them."
    return Given(
        [*own.samples, *stored.samples], stored.expected, list(dict.fromkeys([*own.notes, *stored.notes, note]))
    )


def read(model: Model, inputs: Sequence[Source], expected: Sequence[Source], models: Sequence[Path] = ()) -> Given:
    """Read the files of `--inputs` and `--expected`. Raises `UsageError` if they do not fit the model.

    Images and text are prepared by the configuration files beside `models`.
    """
    given = Given()
    media = Media(model, Companions(models), must_be_exact=bool(expected))
    casts: Casts = {}
    index = model.index
    input_types = {value.name: value.type for value in model.proto.graph.input}
    required = [name for name, value in index.inputs.items() if not value.type.HasField("optional_type")]
    sequences = {
        value.name for value in (*model.proto.graph.input, *model.proto.graph.output) if _is_sequence(value.type)
    }
    input_side = Side(Direction.INPUT, list(index.inputs), _only_outputs(model), _paths(expected), sequences)
    unused: dict[str, None] = {}
    for source, arrays in _read_all(inputs, input_side, media):
        if required and arrays.keys() >= set(required):  # otherwise another name is more likely a misspelling
            unused |= dict.fromkeys(name for name in arrays if name not in input_types)
            arrays = {name: array for name, array in arrays.items() if name in input_types}
        named = _name(source, arrays, Direction.INPUT, list(index.inputs), list(input_types))
        if missing := [name for name in required if name not in named]:
            raise UsageError(f"{source} has no array for input {missing[0]!r}; add it.")
        fitted = {name: _fit(source, name, array, input_types[name], casts) for name, array in named.items()}
        given.samples.append(Sample(source, fitted, Origin.GIVEN))

    given.notes += media.notes
    for (old, new), names in casts.items():
        first, *others = names
        subject = f"Inputs {first!r} and {len(others)} more were" if others else f"Input {first!r} was"
        given.notes.append(f"{subject} cast from {old} to {new}.")
    if unused:
        given.notes.append(f"The model takes no {', '.join(map(repr, unused))}, so that was left out of the samples.")

    answers = _read_all(
        expected, Side(Direction.OUTPUT, index.outputs, [*input_types, *unused], _paths(inputs), sequences)
    )
    if answers and len(answers) != len(given.samples):
        raise UsageError(f"--inputs has {len(given.samples)} samples and --expected {len(answers)}; give one for each.")
    for sample, (source, arrays) in zip(given.samples, _in_order_of(given.samples, answers), strict=False):
        given.expected[sample] = _expected_outputs(model, sample, source, arrays)
    return given


def _in_order_of(samples: list[Sample], answers: list[tuple[str, formats.Arrays]]) -> list[tuple[str, formats.Arrays]]:
    """A shell puts `_10` before `_2`, and may ignore case. So files that plainly belong together are paired."""

    def numbers(name: str) -> str:
        return " ".join(re.findall(r"\d+", name))

    names = [sample.name for sample in samples]
    # A shell sorts numbers of one length rightly, so there the order is the user's choice.
    is_unpadded = len({len(numbers(name)) for name in names}) > 1
    keys = (str, numbers) if is_unpadded else (str,)
    for key in keys:
        by_key = {key(answer[0]): answer for answer in answers}
        if len(by_key) == len(names) and by_key.keys() == set(map(key, names)):
            return [by_key[key(name)] for name in names]
    return answers


def _expected_outputs(model: Model, sample: Sample, source: str, arrays: formats.Arrays) -> Values:
    types = {value.name: value.type for value in model.proto.graph.output}
    sizes = shapes.named_sizes(model.index.inputs, sample.values)
    names = model.index.outputs
    outputs: dict[str, Any] = {}
    for name, array in _name(source, arrays, Direction.OUTPUT, names, names).items():
        if isinstance(array, list):
            outputs[name] = [_as_output(source, name, item, shapes.element(types[name])) for item in array]
        else:
            outputs[name] = _with_named_batch_axis(_as_output(source, name, array, types[name]), types[name], sizes)
    return outputs


def fit_expected(want: Any, got: Any) -> Any:
    """An expected output that was saved for one example, with the leading batch axis of 1 that the model gives it."""
    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and got.shape == (1, *want.shape):
        return want[np.newaxis]
    return want


def shuffled(sample: Sample, seed: int) -> Sample:
    """A sample that no search has seen, and that is as valid as the user's: its data in another order."""
    random = np.random.default_rng(seed)
    values = dict(sample.values)
    for name, value in sample.values.items():
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_float and value.size > _MAX_ELEMENTS_OF_SETTING and "mask" not in name.lower():
            values[name] = random.permutation(value.ravel()).reshape(value.shape)
    return Sample(f"{sample.name}, shuffled", values)


def _read_all(sources: Sequence[Source], side: Side, media: Media | None = None) -> list[tuple[str, formats.Arrays]]:
    paths = [path for pattern in _paths(sources) for path in formats.expanded(pattern)]
    prepared = [media.read(path) if media else None for path in paths]
    if any(prepared):
        found = [ready or formats.read(path, side) for path, ready in zip(paths, prepared, strict=True)]
        samples = [sample for by_name in found for sample in by_name.items()]
    else:
        samples = formats.read_all(paths, side)
    for source in sources:
        if isinstance(source, InMemory):
            for arrays in in_memory.samples_of(source.value, side):
                samples.append((f"given sample {len(samples) + 1}", arrays))
    return samples


def _paths(sources: Sequence[Source]) -> list[Path]:
    paths = [source for source in sources if isinstance(source, Path)]
    if 0 < len(paths) < len(sources):
        raise UsageError("samples are given both as paths and as arrays; give one kind.")
    return paths


def _is_sequence(declared: TypeProto) -> bool:
    return "sequence_type" in str(declared)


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


def _name(source: str, arrays: formats.Arrays, side: Direction, order: list[str], known: list[str]) -> formats.Arrays:
    """The arrays under the model's names. Unnamed ones follow `order`, and named ones must be `known`."""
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
            hint = suggest(name, unused)
            is_one_too_many = len(arrays) == len(order) + 1
            if len(unused) == 1 and not is_one_too_many:
                hint = f"did you mean {unused[0]!r}?"
            raise UsageError(f"{source}: the model has no {side} {name!r}; {hint}")
    return arrays


def _fit(source: str, name: str, value: Any, declared: TypeProto, casts: Casts) -> Any:
    """A tensor or a sequence of them, in the input's type."""
    element = shapes.element(declared)
    if not element.tensor_type.elem_type:
        raise UsageError(f"input {name!r} is not a tensor, so {source} cannot hold it; leave out --inputs.")
    if not _is_sequence(declared):
        return _fit_tensor(source, name, value, element, casts)
    if not isinstance(value, list):
        raise UsageError(f"input {name!r} is not a tensor, so {source} cannot hold it; give a sequence's .pb file.")
    return [_fit_tensor(source, name, item, element, casts) for item in value]


def _fit_tensor(source: str, name: str, array: Array, declared: TypeProto, casts: Casts) -> Array:
    """A cast that loses nothing, or only rounds floats, is made and added to `casts`."""
    dims = shapes.dims(declared)
    wanted = shapes.dtype(declared)
    array = _typed(array, wanted)
    if not shapes.admits(dims, array.shape):
        raise UsageError(
            f"{source}: input {name!r} has shape {shapes.text(array.shape)}, "
            f"but the model takes {shapes.text(dims or [])}; {_how_to_fit(array.shape, dims)}."
        )
    if wanted.kind == "O" and array.dtype.kind in "USO":
        return _as_text(source, name, array)
    if array.dtype.newbyteorder("=") == wanted:
        return array.astype(wanted, copy=False)
    cast = _cast(array, wanted)
    if cast is not None:
        casts.setdefault((array.dtype, wanted), {})[name] = None
        return cast
    if array.dtype.kind == wanted.kind and wanted.kind in "fiu":
        raise UsageError(f"{source}: input {name!r} has values beyond the model's type, {wanted}; correct them.")
    kind = "string" if wanted.kind == "O" else wanted
    raise UsageError(f"{source}: input {name!r} is {array.dtype}, but the model takes {kind}; convert it with astype.")


def _how_to_fit(shape: tuple[int, ...], dims: shapes.Dims | None) -> str:
    """Reshaping an image with its channels at the other end would run, and scramble it."""
    if len(shape) >= 3:
        *leading, first, second, last = range(len(shape))
        for order in ((*leading, last, first, second), (*leading, second, last, first)):
            turned = tuple(shape[axis] for axis in order)
            if shapes.admits(dims, turned):
                return f"transpose it with numpy.transpose(array, {order})"
            if shapes.admits(dims, (1, *turned)):
                return f"transpose it with numpy.transpose(array, {order}), and add a batch axis"
    return "reshape it"


def _cast(array: Array, wanted: np.dtype[Any]) -> Array | None:
    """None unless every value stays as it is. From one float to another it may be rounded, but not to infinity."""
    if any(dtype.kind in "USOMmc" or dtype.names or dtype.type is np.void for dtype in (array.dtype, wanted)):
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        if all("float" in dtype.name for dtype in (array.dtype, wanted)):
            is_kept = np.array_equal(np.isinf(cast), np.isinf(array))
        else:  # both ways, as -1 comes back from an unsigned type, and a comparison of mixed types may round
            is_kept = np.array_equal(cast, array) and np.array_equal(cast.astype(array.dtype), array)
    return cast if is_kept else None
