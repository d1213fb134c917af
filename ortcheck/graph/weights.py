"""Keeps large tensors out of the graph, so that copying, hashing and writing a model costs next to nothing.

Each goes to a file of the scratch folder that is named by its content, and becomes ONNX external data.
"""

import hashlib
import math
import re
import uuid
from pathlib import Path

from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortcheck.graph.walk import Array, all_tensors

LARGE = 1 << 16  # bytes; ONNX Runtime must be able to read smaller tensors, such as shapes, from the graph itself
_PACKED_TYPE = re.compile(r"(?:U?INT|FLOAT)([1-7])(?:E.*)?")  # with its bits, as UINT2 or FLOAT6E2M3
_NAME_LENGTH = 32


def is_external(tensor: TensorProto) -> bool:
    """Whether the tensor's data is in another file."""
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def reference(tensor: TensorProto) -> dict[str, str]:
    """Where an external tensor's data is: its `location`, and perhaps an `offset` and a `length`."""
    return {entry.key: entry.value for entry in tensor.external_data}


def stored_bytes(tensor: TensorProto, folder: Path) -> bytes:
    """Read an external tensor's data from its file in `folder`."""
    where = reference(tensor)
    with (folder / where["location"]).open("rb") as file:
        file.seek(int(where.get("offset", 0)))
        return file.read(int(where.get("length", 0)) or total_size(tensor))


def total_size(tensor: TensorProto) -> int:
    """The bytes that the tensor's shape and type call for."""
    count: int = math.prod(tensor.dims)
    if packed := _PACKED_TYPE.fullmatch(TensorProto.DataType.Name(tensor.data_type)):
        return (count * int(packed[1]) + 7) // 8
    return count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def embed(tensor: TensorProto, data: bytes) -> None:
    """Store `data` in the tensor itself."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make the tensor external, with its data at this place in the file `location`."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def set_aside(tensor: TensorProto, data: bytes, folder: Path) -> None:
    """Move a tensor's data to a file in `folder`."""
    name = f"{content_name(data)}.bin"
    write_once(folder / name, data)
    point_at(tensor, name, 0, len(data))


def keep(tensor: TensorProto, data: bytes, folder: Path) -> None:
    """Give a tensor this data: in a file in `folder` if it is large, and else in the tensor itself."""
    if len(data) >= LARGE:
        set_aside(tensor, data, folder)
    else:
        embed(tensor, data)


def set_large_aside(model: ModelProto, folder: Path) -> None:
    """Move the main graph's large initializers to files in `folder`."""
    for tensor in model.graph.initializer:
        if len(data := tensor.raw_data) >= LARGE:
            set_aside(tensor, data, folder)


def content_name(data: bytes) -> str:
    """A file name that only equal contents share. Without a CPU's help, SHA-256 would take three times as long."""
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:_NAME_LENGTH]


def write_once(path: Path, data: bytes) -> None:
    """Write a file that is named by its content, which several threads may want at once."""
    if not path.exists():
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_bytes(data)
        partial.replace(path)


def array(tensor: TensorProto, folder: Path) -> Array:
    """The tensor's values, wherever they are stored."""
    if is_external(tensor):
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=stored_bytes(tensor, folder))
    return numpy_helper.to_array(tensor)


def total_bytes(model: ModelProto) -> int:
    """The size of all the model's tensors, external ones included."""
    return sum(total_size(tensor) for tensor in all_tensors(model) if tensor.data_type)
