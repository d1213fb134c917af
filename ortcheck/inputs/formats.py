"""Reads arrays from the files that people keep them in. Nothing here unpickles."""

import base64
import io
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from ortcheck.errors import UsageError
from ortcheck.graph.walk import Array

Arrays = dict[str, Array]
"""One sample. Arrays that came without names are `arr_0`, `arr_1` and so on."""
Side = Literal["input", "output"]

_FORMATS = "an .npz or .npy file, a folder of them, test_data_set_N folders or Polygraphy's JSON"


def read(path: Path, side: Side, names: list[str]) -> dict[str, Arrays]:
    """The samples at `path`, each under the name of its file. `names` are the model's inputs or outputs."""
    try:
        samples = _folder(path, side, names) if path.is_dir() else _file(path, names)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path.") from None
    except UsageError:
        raise
    except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        if "allow_pickle" in str(error):
            raise UsageError(f"{path} holds pickled objects, which are never loaded; save plain arrays.") from None
        raise UsageError(f"{path} is damaged or in an unknown format; give {_FORMATS}.") from None
    if not samples:
        raise UsageError(f"{path} holds no {side}s; give {_FORMATS}.")
    return samples


def _in_order(paths: Any) -> list[Path]:
    """`_10` comes after `_9`. Hidden files, such as those that macOS adds, are left out."""
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name))


def _folder(folder: Path, side: Side, names: list[str]) -> dict[str, Arrays]:
    if tensors := _in_order(folder.glob(f"{side}_*.pb")):
        protos = [TensorProto.FromString(path.read_bytes()) for path in tensors]
        named = all(proto.name in names for proto in protos)
        return {folder.name: {p.name if named else f"arr_{k}": numpy_helper.to_array(p) for k, p in enumerate(protos)}}
    if sets := _in_order(folder.glob("test_data_set_*")):
        return {name: arrays for path in sets for name, arrays in _folder(path, side, names).items()}
    files = _in_order(path for path in folder.iterdir() if path.suffix.lower() in (".npz", ".npy"))
    if len(names) > 1 and files and all(path.suffix.lower() == ".npy" for path in files):
        return {folder.name: {path.stem: np.load(path, allow_pickle=False) for path in files}}
    return {name: arrays for path in files for name, arrays in _file(path, names).items()}


def _file(path: Path, names: list[str]) -> dict[str, Arrays]:
    with path.open("rb") as file:
        start = file.read(6)
    if not start.startswith((b"PK", b"\x93NUMPY", b"\x80")):
        if path.suffix == ".pb":
            return {path.name: {"arr_0": numpy_helper.to_array(TensorProto.FromString(path.read_bytes()))}}
        runs = _polygraphy(json.loads(path.read_bytes()))
        return {f"{path.name} #{number + 1}": arrays for number, arrays in enumerate(runs)}
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {path.name: {path.stem if path.stem in names else "arr_0": loaded}}
    with loaded:
        arrays = dict(loaded)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"{path} is an archive of something else, such as PyTorch tensors; save it with numpy.savez.")
    return {path.name: arrays}


def _polygraphy(document: Any) -> list[Arrays]:
    """What `--save-inputs` writes, or the first runner's part of what `--save-outputs` writes."""
    if isinstance(document, dict):
        document = [run["outputs"] for run in document["lst"][0][1]]
    return [{name: _polygraphy_array(run[name]) for name in run} for run in document]


def _polygraphy_array(entry: Any) -> Array:
    encoded = entry.get("values", entry)
    loaded = np.load(io.BytesIO(base64.b64decode(encoded["array"])), allow_pickle=False)
    return np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"])
