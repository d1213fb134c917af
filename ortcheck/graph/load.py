"""Reads a model file, and says in one line why a file is not one."""

import hashlib
import os
import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from ortcheck.errors import UsageError
from ortcheck.graph import tags, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Body, all_tensors, copy, subgraphs

MOST_NESTING = 24  # protobuf itself stops at about 32
_EXPORT = "export it to ONNX with torch.onnx.export and check that file"
_NOT_MODELS = {
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull` to fetch the model",
    rb"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb'....\0\0\0\0\{"': f"holds safetensors weights, not a graph; load them into the model, {_EXPORT}",
    rb"....ORTM": "is in .ort format, which is already optimized; check the .onnx file that it was made from",
    rb"\s*<(!doctype|html)": "is a web page; download the raw model file",
}
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")
# A comment ends at its newline and nowhere else. Any choice there makes a row of # take exponential time.
_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:#[^\n]*\n\s*)*<\s*[a-z_]+\s*:")
_MOST_PARENTHESES = 200  # inside each other, as in seq(seq(...))


def load(path: Path, folder: Path, *, is_new: bool = True) -> Model:
    """The working copy of a file: tagged, and with its large weights set aside in `folder`.

    A file that a tool made of a working copy is not new: it has its tags, and does not last.
    """
    proto, is_text = _parse(path)
    if _depth(proto.graph) > MOST_NESTING or any(_depth(function) > MOST_NESTING for function in proto.functions):
        raise _too_deep(path)
    for tensor in all_tensors(proto):
        if weights.is_external(tensor):
            data = _external_bytes(tensor, path)
            if len(data) >= weights.LARGE:
                weights.set_aside(tensor, data, folder)
            else:
                weights.embed(tensor, data)
    weights.set_large_aside(proto, folder)
    if is_new:
        tags.add(proto)
    # Only a copy gives back the memory of the fields that were cleared.
    model = Model(copy(proto), folder)
    source = None
    if is_new and not is_text and not model.is_random and is_utf8(path.absolute()):
        source = path.absolute()
    return replace(model, source=source, is_whole=is_new)


def is_utf8(path: Path) -> bool:
    """ONNX Runtime can open no other path."""
    return os.fsencode(path) == str(path).encode("utf-8", "replace")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_changed_since(path: Path, moment: float) -> bool:
    """Whether a model's external data, which its hash does not cover, is newer than that or cannot be read."""
    try:
        outside = filter(weights.is_external, all_tensors(_parse(path)[0]))
        files = {path.parent / weights.reference(tensor).get("location", "") for tensor in outside}
        return any(file.stat().st_mtime > moment for file in files)
    except (UsageError, OSError):
        return True


def _parse(path: Path) -> tuple[ModelProto, bool]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; name an .onnx file that you may read.") from None
    if not data:
        raise UsageError(f"{path} is empty; export or download it again.")
    for start, cause in _NOT_MODELS.items():
        if re.match(start, data, re.DOTALL | re.IGNORECASE):
            raise UsageError(f"{path} {cause}.")
    if path.suffix in _TEXT_SUFFIXES or _TEXT_START.match(data):
        # ONNX's parser recurses without a limit of its own.
        if _bracket_depth(data, b"{", b"}") > MOST_NESTING + 2:
            raise _too_deep(path)
        if _bracket_depth(data, b"(", b")") > _MOST_PARENTHESES:
            raise UsageError(f"{path} is not valid ONNX text (it nests too deeply); correct it and try again.")
        try:
            return onnx.parser.parse_model(data.decode("utf-8-sig")), True
        except (onnx.parser.ParseError, ValueError, IndexError) as error:
            reason = " ".join(str(error).replace("\\n", " ").split())[:200]
            raise UsageError(f"{path} is not valid ONNX text ({reason}); correct it and try again.") from None
    try:
        proto = ModelProto.FromString(data)
    except DecodeError as error:
        if re.search("depth|nest|recursion", str(error), re.IGNORECASE):
            raise _too_deep(path) from None
        proto = ModelProto()
    if not proto.graph.output or not (proto.opset_import or 0 < proto.ir_version < 3):
        raise UsageError(f"{path} is truncated or not an ONNX model; export or download it again.")
    return proto, False


def _bracket_depth(text: bytes, opening: bytes, closing: bytes) -> int:
    brackets = re.findall(b"[" + opening + closing + b"]", text)
    steps = (1 if bracket == opening else -1 for bracket in brackets)
    return max(accumulate(steps), default=0)


def _depth(body: Body) -> int:
    return max((1 + _depth(graph) for node in body.node for graph in subgraphs(node)), default=0)


def _too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} nests subgraphs more than {MOST_NESTING} deep; flatten its control flow.")


def _external_bytes(tensor: TensorProto, path: Path) -> bytes:
    where = weights.reference(tensor)
    location = Path(where.get("location", ""))
    file = path.parent / location
    # A Hugging Face cache links the model and its data into one folder of blobs.
    homes = (path.parent.resolve(), path.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(file.resolve().is_relative_to, homes)):
        raise UsageError(
            f"{path} keeps weights in {str(location)!r}, outside its folder; save the model with its data beside it."
        )
    try:
        data = weights.stored_bytes(tensor, path.parent)
    except (OSError, KeyError, ValueError):
        raise UsageError(f"{path} needs its external data {str(location)!r}; put that file beside it.") from None
    if len(data) < weights.total_size(tensor):
        raise UsageError(f"the external data {str(location)!r} of {path} is truncated; download or copy it again.")
    return data
