"""Reads the user's inputs and expected outputs, and converts them to the names and types of the model.

Data that does not match the model raises a `UsageError` that says what to change.
"""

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

_MAX_ELEMENTS_OF_SETTING = 4  # so few floats are parameters, such as scales, which must not be shuffled

Casts = dict[tuple[np.dtype[Any], np.dtype[Any]], dict[str, None]]
"""The names of the inputs that were cast, by their old and new types. The inner dict is an ordered set."""


@dataclass
class Given:
    """The user's samples, the expected outputs for them, and notes for the report on what was converted."""

    samples: list[Sample] = field(default_factory=list)
    expected: dict[Sample, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_from_settings(settings: Settings, model: Model, path: Path) -> Given:
    """Read the inputs and expected outputs that the settings name, for the model that was loaded from `path`."""
    models = [path, *filter(None, [settings.reference])]
    if not settings.inputs_of_expected:
        return read(model, settings.inputs, settings.expected, models)
    # The caller gave other inputs than pyproject.toml, whose expected outputs still need their own inputs.
    own = read(model, settings.inputs, (), models)
    stored = read(model, settings.inputs_of_expected, settings.expected, models)
    note = "The inputs set in [tool.ortcheck] were checked too, because the expected outputs set there belong to them."
    notes = list(dict.fromkeys([*own.notes, *stored.notes, note]))
    return Given([*own.samples, *stored.samples], stored.expected, notes)


def read(model: Model, inputs: Sequence[Source], expected: Sequence[Source], models: Sequence[Path] = ()) -> Given:
    """Read the data of `--inputs` and `--expected`, and raise `UsageError` if it does not match the model.

    Images and text are preprocessed according to the configuration files next to the model files in `models`.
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
        # Drop unknown arrays only if no input is missing. Otherwise an unknown name is more likely a misspelling.
        if required and arrays.keys() >= set(required):
            unused |= dict.fromkeys(name for name in arrays if name not in input_types)
            arrays = {name: array for name, array in arrays.items() if name in input_types}
        named = _with_model_names(source, arrays, Direction.INPUT, list(index.inputs), list(input_types))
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
        listed = ", ".join(map(repr, unused))
        if len(unused) == 1:
            given.notes.append(f"The array {listed} was ignored, because the model has no input with that name.")
        else:
            given.notes.append(f"The arrays {listed} were ignored, because the model has no inputs with those names.")

    output_side = Side(Direction.OUTPUT, index.outputs, [*input_types, *unused], _paths(inputs), sequences)
    expected_samples = _read_all(expected, output_side)
    if expected_samples and len(expected_samples) != len(given.samples):
        noun = "sample" if len(given.samples) == 1 else "samples"
        raise UsageError(
            f"--inputs has {len(given.samples)} {noun}, but --expected has {len(expected_samples)}; "
            "give one set of expected outputs for each sample."
        )
    for sample, (source, arrays) in zip(given.samples, _in_order_of(given.samples, expected_samples), strict=False):
        given.expected[sample] = _expected_outputs(model, sample, source, arrays)
    return given


def _in_order_of(
    samples: list[Sample], expected_samples: list[tuple[str, formats.Arrays]]
) -> list[tuple[str, formats.Arrays]]:
    """Reorder the expected outputs to match the samples, if their file names or the numbers in them correspond.

    A shell sorts `_10` before `_2` and may ignore case, so the given order is not reliable. It is kept if the names do
    not correspond.
    """

    def numbers(name: str) -> str:
        return " ".join(re.findall(r"\d+", name))

    names = [sample.name for sample in samples]
    # A shell sorts numbers of equal length correctly, so a different order of those is the user's choice.
    is_unpadded = len({len(numbers(name)) for name in names}) > 1
    keys = (str, numbers) if is_unpadded else (str,)
    for key in keys:
        by_key = {key(expected_sample[0]): expected_sample for expected_sample in expected_samples}
        if len(by_key) == len(names) and by_key.keys() == set(map(key, names)):
            return [by_key[key(name)] for name in names]
    return expected_samples


def _expected_outputs(model: Model, sample: Sample, source: str, arrays: formats.Arrays) -> Values:
    """Convert the arrays read from `source` into the sample's expected outputs, keyed by the model's output names."""
    types = {value.name: value.type for value in model.proto.graph.output}
    sizes = shapes.named_sizes(model.index.inputs, sample.values)
    names = model.index.outputs
    outputs: dict[str, Any] = {}
    for name, array in _with_model_names(source, arrays, Direction.OUTPUT, names, names).items():
        if isinstance(array, list):
            outputs[name] = [_as_output(source, name, item, shapes.element(types[name])) for item in array]
        else:
            outputs[name] = _with_named_batch_axis(_as_output(source, name, array, types[name]), types[name], sizes)
    return outputs


def fit_expected(want: Any, got: Any) -> Any:
    """Return the expected output `want`, adding a leading batch axis of 1 if only that is missing to match `got`."""
    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and got.shape == (1, *want.shape):
        return want[np.newaxis]
    return want


def shuffled(sample: Sample, seed: int) -> Sample:
    """Return a copy of a sample with the elements of its float tensors shuffled. Masks and tiny tensors are kept.

    The copy has realistic values but was not used to find the fault, so it is suitable for verifying a fix.
    """
    random = np.random.default_rng(seed)
    values = dict(sample.values)
    for name, value in sample.values.items():
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_float and value.size > _MAX_ELEMENTS_OF_SETTING and "mask" not in name.lower():
            values[name] = random.permutation(value.ravel()).reshape(value.shape)
    return Sample(f"{sample.name}, shuffled", values)


def _read_all(sources: Sequence[Source], side: Side, media: Media | None = None) -> list[tuple[str, formats.Arrays]]:
    """Read the samples in files, folders and in-memory arrays, and return each sample's name and arrays."""
    paths = []
    for pattern in _paths(sources):
        paths += formats.expanded(pattern)
    prepared = [media.read(path) if media else None for path in paths]
    if any(prepared):
        samples: list[tuple[str, formats.Arrays]] = []
        for path, ready in zip(paths, prepared, strict=True):
            by_name = ready or formats.read(path, side)
            samples += by_name.items()
    else:
        samples = formats.read_all(paths, side)
    for source in sources:
        if isinstance(source, InMemory):
            for arrays in in_memory.samples_of(source.value, side):
                samples.append((f"given sample {len(samples) + 1}", arrays))
    return samples


def _paths(sources: Sequence[Source]) -> list[Path]:
    """Return the sources that are paths. Raise `UsageError` if paths and in-memory arrays are mixed."""
    paths = [source for source in sources if isinstance(source, Path)]
    if 0 < len(paths) < len(sources):
        raise UsageError("samples are given both as paths and as arrays; give one kind.")
    return paths


def _is_sequence(declared: TypeProto) -> bool:
    return "sequence_type" in str(declared)


def _only_outputs(model: Model) -> list[str]:
    """List the names of the model's outputs that are not also inputs."""
    inputs = {value.name for value in model.proto.graph.input}
    return [name for name in model.index.outputs if name not in inputs]


def _as_output(source: str, name: str, array: Array, declared: TypeProto) -> Array:
    """Convert an expected output to the form that ONNX Runtime returns, decoding text and typing JSON numbers.

    Other numbers keep their type, because a different type may be a fault of the export. Raises `UsageError` if the
    array holds text where the model gives numbers, or the reverse.
    """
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
    """Insert a missing batch axis of size 1 into an expected output, where the model declares that axis.

    The batch axis is not always first: a recurrent model gives [time, batch, features].
    """
    dims = shapes.dims(declared) or []
    if len(dims) == array.ndim + 1:
        for axis, dim in enumerate(dims):
            if isinstance(dim, str) and "batch" in dim.lower() and sizes.get(dim) == 1:
                return np.expand_dims(array, axis)
    return array


def _as_text(source: str, name: str, array: Array) -> Array:
    """Convert an array of strings or UTF-8 bytes to an object array of `str`, as ONNX Runtime uses."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    except UnicodeDecodeError:
        raise UsageError(f"{source}: {name!r} holds bytes that are not UTF-8, as ONNX needs; convert them.") from None
    return np.array(items, object).reshape(array.shape)


def _typed(array: Array, wanted: np.dtype[Any]) -> Array:
    """Cast numbers from JSON or Python lists to the type `wanted` if they fit. Other arrays keep their type."""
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


def _with_model_names(
    source: str, arrays: formats.Arrays, side: Direction, order: list[str], known: list[str]
) -> formats.Arrays:
    """Return the arrays keyed by the model's tensor names, or raise `UsageError` if they do not match.

    Unnamed arrays (`arr_0`, `arr_1`, ...) take the names in `order`. Named arrays must have a name in `known`.
    """
    if not arrays:
        raise UsageError(f"{source} holds no arrays; save the model's {side}s in it.")
    if all(re.fullmatch(r"arr_\d+", name) and name not in known for name in arrays):
        if set(arrays) != {f"arr_{k}" for k in range(len(order))}:
            array_noun = "array" if len(arrays) == 1 else "arrays"
            tensor_noun = side if len(order) == 1 else f"{side}s"
            raise UsageError(
                f"{source} has {len(arrays)} unnamed {array_noun} for the model's {len(order)} {tensor_noun}; "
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
    """Convert a tensor or a sequence of tensors to the input's declared type, or raise `UsageError`."""
    element = shapes.element(declared)
    if not element.tensor_type.elem_type:
        raise UsageError(f"input {name!r} is not a tensor, so {source} cannot hold it; leave out --inputs.")
    if not _is_sequence(declared):
        return _fit_tensor(source, name, value, element, casts)
    if not isinstance(value, list):
        raise UsageError(f"input {name!r} is not a tensor, so {source} cannot hold it; give a sequence's .pb file.")
    return [_fit_tensor(source, name, item, element, casts) for item in value]


def _fit_tensor(source: str, name: str, array: Array, declared: TypeProto, casts: Casts) -> Array:
    """Check an array's shape and convert it to the input's element type. Raise `UsageError` if either fails.

    The array is cast only if every value is preserved, or if floats are merely rounded. A cast is recorded in `casts`.
    """
    dims = shapes.dims(declared)
    wanted = shapes.dtype(declared)
    array = _typed(array, wanted)
    if not shapes.admits(dims, array.shape):
        raise UsageError(
            f"{source}: input {name!r} has shape {shapes.text(array.shape)}, "
            f"but the model takes {shapes.text(dims or [])}; {_advice_on_shape(array.shape, dims)}."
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
        raise UsageError(
            f"{source}: input {name!r} has values outside the range of the model's type, {wanted}; correct them."
        )
    kind = "string" if wanted.kind == "O" else wanted
    raise UsageError(f"{source}: input {name!r} is {array.dtype}, but the model takes {kind}; convert it with astype.")


def _advice_on_shape(shape: tuple[int, ...], dims: shapes.Dims | None) -> str:
    """Return advice on how to change an array of this shape to the declared `dims`: transpose it or reshape it.

    A transpose is suggested where possible, because reshaping an image whose channels are at the other end would run
    but scramble the pixels.
    """
    if len(shape) >= 3:
        *leading, first, second, last = range(len(shape))
        for order in ((*leading, last, first, second), (*leading, second, last, first)):
            transposed = tuple(shape[axis] for axis in order)
            if shapes.admits(dims, transposed):
                return f"transpose it with numpy.transpose(array, {order})"
            if shapes.admits(dims, (1, *transposed)):
                return f"transpose it with numpy.transpose(array, {order}), and add a batch axis"
    return "reshape it"


def _cast(array: Array, wanted: np.dtype[Any]) -> Array | None:
    """Cast the array to `wanted`, or return None if that would change a value.

    A cast between float types may round values, but must not overflow to infinity.
    """
    if any(dtype.kind in "USOMmc" or dtype.names or dtype.type is np.void for dtype in (array.dtype, wanted)):
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        if all("float" in dtype.name for dtype in (array.dtype, wanted)):
            is_kept = np.array_equal(np.isinf(cast), np.isinf(array))
        else:
            # Both tests are needed: -1 survives a round trip through an unsigned type, and comparing arrays of
            # different types may round.
            is_kept = np.array_equal(cast, array) and np.array_equal(cast.astype(array.dtype), array)
    return cast if is_kept else None
