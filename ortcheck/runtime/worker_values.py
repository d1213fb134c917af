"""Write and read the files that carry inputs and outputs between ortcheck and a worker.

Array data goes into one file, and a small JSON index records where each array is. Pickle is not an option, because the
two sides may have different versions of Python and numpy. This must run on Python 3.8.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_ALIGNMENT = 64  # bytes; each array starts at a multiple of this offset
_MAP_FROM_BYTES = 4 << 20  # a file of this size or more is memory-mapped instead of copied into memory
_STRING_KINDS = "OU"  # numpy's objects and unicode strings


def write_values(path: str, values: dict[str, Any]) -> dict[str, Any]:
    """Write named arrays, sequences and maps to a file, and return the index that `read_values` needs."""
    with Path(path).open("wb") as file:
        entries = {name: _write_value(value, file) for name, value in values.items()}
    return {"path": path, "values": entries}


def read_values(index: dict[str, Any]) -> dict[str, Any]:
    """Read the values that `write_values` stored. Arrays from a large file are memory-mapped and read-only."""
    path = Path(index["path"])
    if path.stat().st_size >= _MAP_FROM_BYTES:
        data = np.asarray(np.memmap(path, np.uint8, "r"))
    else:
        data = np.fromfile(path, np.uint8)
    return {name: _read_value(entry, data) for name, entry in index["values"].items()}


def _write_value(value: Any, file: BinaryIO) -> Any:
    """Append a value to the file, and return its entry in the index."""
    if value is None:  # an empty optional
        return None
    if isinstance(value, dict):
        items = np.array(list(value.values()))
        return {"keys": list(value), "items": _write_value(items, file)}
    if isinstance(value, list):
        return [_write_value(item, file) for item in value]
    return _write_array(np.asarray(value), file)


def _write_array(array: Any, file: BinaryIO) -> dict[str, Any]:
    """Append an array's bytes to the file, and return its index entry. Strings are stored in the entry itself."""
    if array.dtype.kind in _STRING_KINDS:
        return {"shape": array.shape, "strings": array.ravel().tolist()}
    is_from_ml_dtypes = array.dtype.type.__module__ != "numpy"
    if is_from_ml_dtypes:  # the reader may lack that package, so store the bits as unsigned integers
        array = array.view(f"u{array.itemsize}")

    padding = -file.tell() % _ALIGNMENT
    file.write(bytes(padding))
    offset = file.tell()
    flat = np.ascontiguousarray(array).reshape(-1)
    file.write(flat.view(np.uint8).data)
    return {"shape": array.shape, "dtype": array.dtype.str, "offset": offset}


def _read_value(entry: Any, data: Any) -> Any:
    """Rebuild the value that an index entry describes from the file's bytes in `data`."""
    if entry is None:
        return None
    if isinstance(entry, list):
        return [_read_value(item, data) for item in entry]
    if "keys" in entry:
        items = _read_value(entry["items"], data)
        return dict(zip(entry["keys"], items.tolist()))
    if "strings" in entry:
        return np.array(entry["strings"], object).reshape(entry["shape"])

    dtype = np.dtype(entry["dtype"])
    count = int(np.prod(entry["shape"], dtype=np.int64))
    start = entry["offset"]
    end = start + count * dtype.itemsize
    return data[start:end].view(dtype).reshape(entry["shape"])
