"""Reads arrays from .npz, .npy, .pb and JSON files, and from folders of them. Nothing is ever unpickled.

A `Side` argument says whether the model's inputs or its outputs are being read, and gives their names.
"""

import base64
import contextlib
import glob
import io
import json
import os
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import SequenceProto, TensorProto, numpy_helper

from ortcheck.errors import UsageError
from ortcheck.graph.walk import Array
from ortcheck.inputs.given.sides import Side

Arrays = dict[str, Any]
"""The arrays of one sample, by name. A sequence is a list. Unnamed arrays are called `arr_0`, `arr_1` and so on."""

# The first bytes of an .npz file, an .npy file and a pickle. A pickle is passed on so that numpy refuses it.
_NUMPY_STARTS = (b"PK", b"\x93NUMPY", b"\x80")
_ONE_TENSOR = (".npy", ".pb")  # formats that hold a single tensor
_FORMATS = "an .npz, .npy or JSON file, a folder of them, test_data_set_N folders, or for --inputs images or .txt"
# The exceptions that the parsers raise for a damaged file.
_PARSE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RuntimeError,  # nested too deeply, or an archive that is encrypted or compressed in another way
    tokenize.TokenError,  # the header of an .npy file
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
)


class Untyped(np.ndarray[Any, np.dtype[Any]]):
    """An array made from JSON or Python lists. Its element type was not chosen by the user, so it can be changed."""


class _NoArrayError(Exception):
    """A JSON value is not a rectangular array of numbers or text. The exception's argument is the value's key."""


def expanded(path: Path) -> list[Path]:
    """Expand a glob pattern into sorted paths. Return the path itself if it exists, or if nothing matches.

    No shell expands the patterns that come from `pyproject.toml` or from a Windows command line.
    """
    if os.path.lexists(path):
        return [path]
    return in_order(map(Path, glob.glob(str(path)))) or [path]  # noqa: PTH207 - Path.glob takes no absolute pattern


def read_all(paths: Sequence[Path], side: Side) -> list[tuple[str, Arrays]]:
    """Read the samples in the given files and folders, and return each sample's name and arrays.

    If the model has several tensors and every file holds a single tensor, the files are combined into samples.
    """
    samples: list[tuple[str, Arrays]] = []
    for path in paths:
        samples += read(path, side).items()
    are_parts = all(path.suffix.lower() in _ONE_TENSOR and path.is_file() for path in paths)
    if len(side.names) < 2 or not are_parts or any(len(arrays) != 1 for _, arrays in samples):
        return samples
    # The second file for a tensor belongs to the second sample, however the files are ordered.
    joined: list[tuple[str, Arrays]] = []
    seen: Counter[str] = Counter()
    for source, arrays in samples:
        (name,) = arrays
        if seen[name] == len(joined):
            joined.append((source, {}))
        joined[seen[name]][1].update(arrays)
        seen[name] += 1
    return joined


def read(path: Path, side: Side) -> dict[str, Arrays]:
    """Read the samples in one file or folder, keyed by file or folder name. Raise `UsageError` if that fails."""
    try:
        samples = _folder(path, side) if path.is_dir() else _file(path, side)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path.") from None
    except PermissionError:
        raise UsageError(f"cannot read {path}: Permission denied; check its permissions.") from None
    except MemoryError:
        raise UsageError(f"{path} is damaged or does not fit in memory; give smaller samples.") from None
    except UsageError:
        raise
    except _NoArrayError as error:
        raise UsageError(f"{path}: {error} holds a null, or rows of unequal length; give every number.") from None
    except _PARSE_ERRORS as error:
        if isinstance(error, json.JSONDecodeError) and path.suffix.lower() == ".json":
            raise UsageError(f"{path} is not valid JSON ({error}); correct it.") from None
        if "allow_pickle" in str(error):
            raise UsageError(f"{path} holds pickled objects, which are never loaded; save plain arrays.") from None
        raise UsageError(f"{path} is damaged or in an unknown format; give {_FORMATS}.") from None
    if not samples:
        raise UsageError(f"{path} holds no {side.direction}s; give {_FORMATS}.")
    return {name: side.own_arrays(arrays) for name, arrays in samples.items()}


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths with numbers in numeric order (`_9` before `_10`), dropping hidden files such as those of macOS."""
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path)))


def _named_like(folder: Path, pattern: str) -> list[Path]:
    """List the folder's entries whose names match the regular expression, ignoring case, in sorted order."""
    return in_order(path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE | re.DOTALL))


def _folder(folder: Path, side: Side) -> dict[str, Arrays]:
    """Read the samples in a folder: ONNX test data, or else numpy files, or else JSON files."""
    if tensor_files := _named_like(folder, rf"{side.direction}_.*\.pb"):
        return {folder.name: _tensor_protos(tensor_files, side)}
    samples: dict[str, Arrays] = {}
    if data_sets := _named_like(folder, "test_data_set_.*"):
        for data_set in data_sets:
            samples |= _folder(data_set, side)
        return samples
    # Polygraphy writes one JSON file for each sample.
    files = _named_like(folder, r".*\.np[yz]") or _named_like(folder, r".*\.json")
    files = side.own_files(folder, files)
    is_one_sample = len(side.names) > 1 and all(path.suffix.lower() == ".npy" for path in files)
    if files and is_one_sample:
        arrays = {_array_name(path, side): np.load(path, allow_pickle=False) for path in files}
        return {folder.name: arrays}
    for path in files:
        samples |= _file(path, side)
    return samples


def _tensor_protos(files: list[Path], side: Side) -> Arrays:
    """Read one sample from the .pb files of ONNX test data.

    The tensors are matched by name if the model has all their names, and otherwise by position.
    """
    by_position = [*side.names, *[""] * len(files)]
    found = [_proto(path, side, name) for path, name in zip(files, by_position, strict=False)]
    if all(name in side.names for name, _ in found):
        return dict(found)
    return {f"arr_{number}": value for number, (_, value) in enumerate(found)}


def _proto(path: Path, side: Side, likely_name: str) -> tuple[str, Any]:
    """Read a .pb file, and return the stored name and the value: an array, or a list of arrays for a sequence.

    The file does not say whether it holds a tensor or a sequence, so the model's type for the stored name, or for
    `likely_name`, decides.
    """
    data = path.read_bytes()
    if side.sequences:
        with contextlib.suppress(DecodeError):
            sequence = SequenceProto.FromString(data)
            is_tensor = TensorProto.FromString(data).name in set(side.names).difference(side.sequences)
            if sequence.name in side.sequences or (likely_name in side.sequences and not is_tensor):
                return sequence.name, [numpy_helper.to_array(tensor) for tensor in sequence.tensor_values]
    tensor = TensorProto.FromString(data)
    return tensor.name, numpy_helper.to_array(tensor)


def _array_name(path: Path, side: Side) -> str:
    """Return the array name for a file: its stem, or `arr_1` (the input at position 1) for `input_1.npy`.

    The number is not read as a position if the model's own tensors have names of that form.
    """
    pattern = re.compile(rf"{side.direction}_(\d+)", re.IGNORECASE)
    numbered = pattern.fullmatch(path.stem)
    if numbered and not any(map(pattern.fullmatch, side.names)):
        return f"arr_{numbered[1]}"
    return path.stem


def _single_array_name(path: Path, side: Side) -> str:
    """Return the name for the array in a single-array file. For a model with one tensor, any file name will do."""
    name = _array_name(path, side)
    return name if name in side.names or len(side.names) > 1 else "arr_0"


def _file(path: Path, side: Side) -> dict[str, Arrays]:
    """Read the samples in one numpy, .pb or JSON file, keyed by sample name."""
    with path.open("rb") as file:
        start = file.read(6)
    if not start.startswith(_NUMPY_STARTS):
        if path.suffix.lower() == ".pb":
            name = _single_array_name(path, side)
            by_position = {f"arr_{number}": known for number, known in enumerate(side.names)}
            own_name, value = _proto(path, side, by_position.get(name, name))
            return {path.name: {own_name if own_name in side.names else name: value}}
        runs = _json_samples(json.loads(path.read_bytes()))
        return {f"{path.name} #{number + 1}": arrays for number, arrays in enumerate(runs)}
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {path.name: {_single_array_name(path, side): loaded}}
    with loaded:
        arrays = dict(loaded)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"{path} is not a numpy archive (it may be a PyTorch file); save it with numpy.savez.")
    return {path.name: arrays}


def _json_samples(document: Any) -> list[Arrays]:
    """Convert a parsed JSON document into a list of samples.

    The document may be one sample, the values of a single tensor, a list of samples as Polygraphy's `--save-inputs`
    writes, or the result of its `--save-outputs`, from which the first runner is used.
    """
    if isinstance(document, dict):
        match document.get("lst"):
            case [[str(), [{"outputs": _}, *_] as runs], *_]:
                document = [run["outputs"] for run in runs]
            case _:
                document = [document]
    elif isinstance(document, list) and document and not isinstance(document[0], dict):  # the only tensor's values
        document = [{"arr_0": document}]
    samples = []
    for run in document:
        samples.append({name: _json_array(name, entry) for name, entry in run.items()})
    return samples


def _json_array(name: str, entry: Any) -> Array:
    """Convert a JSON value to an array. Raise `_NoArrayError` if it holds a null or rows of unequal length."""
    if isinstance(entry, dict):
        return _polygraphy_array(entry)
    try:
        array = np.array(entry)
    except ValueError:
        raise _NoArrayError(repr(name)) from None
    if array.dtype.kind == "O":
        raise _NoArrayError(repr(name))
    return array.view(Untyped)


def _polygraphy_array(entry: Any) -> Array:
    """Decode an array that Polygraphy stored in JSON as a base64-encoded numpy file."""
    encoded = entry.get("values", entry)
    loaded = np.load(io.BytesIO(base64.b64decode(encoded["array"])), allow_pickle=False)
    return np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"])
