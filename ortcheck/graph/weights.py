"""Keep large tensors outside the graph, so that copying, hashing and writing a model is cheap.

Each large tensor becomes ONNX external data, in a scratch file that is named by a hash of its content. Edited copies of
a model then share those files.
"""

import hashlib
import math
import re
import uuid
from pathlib import Path

from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortcheck.graph.walk import Array, all_tensors

# Bytes from which a tensor is stored externally. ONNX Runtime needs small tensors, such as shapes, inside the graph.
LARGE = 1 << 16
# Data types narrower than a byte, such as UINT2 or FLOAT6E2M3. The group captures the number of bits.
_PACKED_TYPE = re.compile(r"(?:U?INT|FLOAT)([1-7])(?:E.*)?")
_NAME_LENGTH = 32  # hexadecimal digits of the hash in a file name


def is_external(tensor: TensorProto) -> bool:
    """Return True if the tensor's data is stored in an external file."""
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def reference(tensor: TensorProto) -> dict[str, str]:
    """Return a tensor's external data entries as a dict: `location`, and optionally `offset` and `length`."""
    return {entry.key: entry.value for entry in tensor.external_data}


def stored_bytes(tensor: TensorProto, folder: Path) -> bytes:
    """Read an external tensor's data from its file in `folder`."""
    where = reference(tensor)
    with (folder / where["location"]).open("rb") as file:
        file.seek(int(where.get("offset", 0)))
        return file.read(int(where.get("length", 0)) or total_size(tensor))


def total_size(tensor: TensorProto) -> int:
    """Return the number of bytes that the tensor's shape and element type require."""
    count: int = math.prod(tensor.dims)
    if packed := _PACKED_TYPE.fullmatch(TensorProto.DataType.Name(tensor.data_type)):
        return (count * int(packed[1]) + 7) // 8
    return count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def embed(tensor: TensorProto, data: bytes) -> None:
    """Store `data` as the tensor's raw data, and remove any pointer to external data."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Turn the tensor into external data that is stored at `offset` and `length` in the file `location`."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def set_aside(tensor: TensorProto, data: bytes, folder: Path) -> None:
    """Write `data` to a file in `folder`, and make the tensor refer to that file as external data."""
    name = f"{content_name(data)}.bin"
    write_once(folder / name, data)
    point_at(tensor, name, 0, len(data))


def keep(tensor: TensorProto, data: bytes, folder: Path) -> None:
    """Set a tensor's data, storing it in a file in `folder` if it is large and in the tensor itself otherwise."""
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
    """Return a hash of `data` for use as a file name.

    This uses SHA-1, because SHA-256 takes three times as long on CPUs without SHA instructions.
    """
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:_NAME_LENGTH]


def write_once(path: Path, data: bytes) -> None:
    """Write a content-named file unless it already exists. The write is atomic, so threads may race safely."""
    if not path.exists():
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_bytes(data)
        partial.replace(path)


def array(tensor: TensorProto, folder: Path) -> Array:
    """Return the tensor's values as a numpy array, reading external data from `folder` if necessary."""
    if is_external(tensor):
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=stored_bytes(tensor, folder))
    return numpy_helper.to_array(tensor)


def total_bytes(model: ModelProto) -> int:
    """Return the total size in bytes of the model's tensors, including external ones."""
    return sum(total_size(tensor) for tensor in all_tensors(model) if tensor.data_type)
