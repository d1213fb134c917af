"""Load a model file, or raise a one-line error that explains why the file is not a valid model."""

import hashlib
import logging
import os
import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from ortcheck.errors import UsageError
from ortcheck.graph import tags, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Body, all_tensors, copy, opset, subgraphs

logger = logging.getLogger(__name__)

MAX_NESTING = 24  # levels of nested subgraphs; protobuf's own parser fails at about 32
_EXPORT = "export it to ONNX with torch.onnx.export and check that file"
# The leading bytes of files that are often mistaken for an ONNX model, with the rest of the error message.
_NOT_MODELS = {
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull` to fetch the model",
    rb"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb'....\0\0\0\0\{"': f"holds safetensors weights, not a graph; load them into the model, {_EXPORT}",
    rb"....ORTM": "is in .ort format, whose graph cannot be read; check it under a name that ends in .ort",
    rb"\s*<(!doctype|html)": "is a web page; download the raw model file",
}
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")
_PROTOBUF_TEXTS = {
    **dict.fromkeys((".json", ".onnxjson"), "json"),
    **dict.fromkeys((".txtpb", ".pbtxt", ".textproto", ".prototxt"), "textproto"),
}
# The start of ONNX's text format. A comment must match through to its newline: if it could end anywhere else, a row of
# "#" characters would cause exponential backtracking.
_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:#[^\n]*\n\s*)*<\s*[a-z_]+\s*:")
_MAX_PARENTHESES = 200  # nesting depth, as in seq(seq(...))
_MAX_BRACES = MAX_NESTING + 2  # the main graph and a constant's values each add one level of braces
_MAX_REASON_CHARS = 200  # characters of a parser error that are quoted to the user
_FIRST_IR_WITH_OPSETS = 3


def load(path: Path, folder: Path, *, is_new: bool = True) -> Model:
    """Load a model file as a working copy, with its nodes tagged and its large weights moved to files in `folder`.

    Pass `is_new=False` for a temporary file that a tool wrote from a working copy. Its existing tags are kept, and the
    model does not refer back to the file.
    """
    proto, is_text = _parse(path)
    bodies: list[Body] = [proto.graph, *proto.functions]
    if any(_depth(body) > MAX_NESTING for body in bodies):
        raise _too_deep(path)
    for tensor in all_tensors(proto):
        if weights.is_external(tensor):
            weights.keep(tensor, _external_bytes(tensor, path), folder)
    weights.set_large_aside(proto, folder)
    if is_new:
        tags.add(proto)
    # Protobuf does not free the memory of cleared fields until the message is dropped, so keep a copy instead.
    model = Model(copy(proto), folder)
    source = None
    if is_new and not is_text and not model.is_random and is_utf8(path.absolute()):
        source = path.absolute()
    logger.debug(
        "loaded %s: %d nodes, %d functions, opset %d, IR version %d",
        path,
        len(proto.graph.node),
        len(proto.functions),
        opset(proto),
        proto.ir_version,
    )
    return replace(model, source=source, is_whole=is_new)


def is_ort_format(path: Path) -> bool:
    """Return True for a file in ONNX Runtime's own format, which ONNX Runtime too recognizes by its suffix."""
    return path.suffix.lower() == ".ort"


def is_utf8(path: Path) -> bool:
    """Return True if the path is valid UTF-8. ONNX Runtime cannot open any other path."""
    return os.fsencode(path) == str(path).encode("utf-8", "replace")


def sha256(path: Path) -> str:
    """Return the SHA-256 hash of a file in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_changed_since(path: Path, moment: float) -> bool:
    """Return True if any external data file of the model was modified after the timestamp `moment`.

    This also returns True if the model or its data cannot be read. The hash of a model file does not cover its external
    data, so callers need this test as well.
    """
    try:
        proto, _ = _parse(path)
        external = filter(weights.is_external, all_tensors(proto))
        files = {path.parent / weights.reference(tensor).get("location", "") for tensor in external}
        return any(file.stat().st_mtime > moment for file in files)
    except (UsageError, OSError):
        return True


def _parse(path: Path) -> tuple[ModelProto, bool]:
    """Parse a model file, and return the model and whether it was in a text format, which ONNX Runtime cannot load."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; pass a readable .onnx file.") from None
    if not data:
        raise UsageError(f"{path} is empty; export or download it again.")
    if path.suffix.lower() in (".npz", ".npy"):
        raise UsageError(f"{path} holds numpy arrays, not a model; pass it with --inputs.")
    for start, cause in _NOT_MODELS.items():
        if re.match(start, data, re.DOTALL | re.IGNORECASE):
            raise UsageError(f"{path} {cause}.")
    if path.suffix.lower() in _TEXT_SUFFIXES or _TEXT_START.match(data):
        return _parse_text(data, path), True
    if form := _PROTOBUF_TEXTS.get(path.suffix.lower()):
        return _parse_protobuf_text(data, path, form), True
    return _parse_binary(data, path), False


def _parse_protobuf_text(data: bytes, path: Path, form: str) -> ModelProto:
    try:
        proto = onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except RecursionError:
        raise _too_deep(path) from None
    except (json_format.ParseError, text_format.ParseError, ValueError) as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARS]
        raise UsageError(
            f"{path} is not a valid ONNX model in {form} format ({reason}); pass a file that onnx.save wrote."
        ) from None
    return _require_complete(proto, path)


def _parse_text(data: bytes, path: Path) -> ModelProto:
    # ONNX's parser has no recursion limit, so reject deep nesting before it overflows the stack.
    if _bracket_depth(data, b"{", b"}") > _MAX_BRACES:
        raise _too_deep(path)
    if _bracket_depth(data, b"(", b")") > _MAX_PARENTHESES:
        raise UsageError(f"{path} is not valid ONNX text (it nests too deeply); correct it and try again.")
    try:
        return onnx.parser.parse_model(data.decode("utf-8-sig"))
    except (onnx.parser.ParseError, ValueError, IndexError) as error:
        one_line = " ".join(str(error).replace("\\n", " ").split())
        reason = one_line[:_MAX_REASON_CHARS]
        raise UsageError(f"{path} is not valid ONNX text ({reason}); correct it and try again.") from None


def _parse_binary(data: bytes, path: Path) -> ModelProto:
    try:
        proto = ModelProto.FromString(data)
    except DecodeError as error:
        if re.search("depth|nest|recursion", str(error), re.IGNORECASE):
            raise _too_deep(path) from None
        proto = ModelProto()
    return _require_complete(proto, path)


def _require_complete(proto: ModelProto, path: Path) -> ModelProto:
    """Return `proto`, or raise `UsageError` if it has no outputs or no opset.

    Many files that are not models still parse as a nearly empty protobuf message.
    """
    has_version = bool(proto.opset_import) or 0 < proto.ir_version < _FIRST_IR_WITH_OPSETS
    if not proto.graph.output or not has_version:
        raise UsageError(f"{path} is truncated or not an ONNX model; export or download it again.")
    return proto


def _bracket_depth(text: bytes, opening: bytes, closing: bytes) -> int:
    """Return the deepest nesting of one kind of bracket in a text."""
    brackets = re.findall(b"[" + opening + closing + b"]", text)
    steps = (1 if bracket == opening else -1 for bracket in brackets)
    return max(accumulate(steps), default=0)


def _depth(body: Body) -> int:
    """Return how many levels of subgraphs are nested inside a graph or function."""
    deepest = 0
    for node in body.node:
        for graph in subgraphs(node):
            deepest = max(deepest, 1 + _depth(graph))
    return deepest


def _too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} nests subgraphs more than {MAX_NESTING} deep; flatten its control flow.")


def _external_bytes(tensor: TensorProto, path: Path) -> bytes:
    """Read a tensor's external data for the model at `path`.

    Raises `UsageError` if the data is missing, truncated, or outside the model's folder.
    """
    where = weights.reference(tensor)
    location = Path(where.get("location", ""))
    file = path.parent / location
    # In a Hugging Face cache, the model and its data are both symbolic links into one folder of blobs.
    allowed_folders = (path.parent.resolve(), path.resolve().parent)
    is_path_outside = location.is_absolute() or ".." in location.parts
    if is_path_outside or not any(map(file.resolve().is_relative_to, allowed_folders)):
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


def size_on_disk(path: Path, model: Model) -> int:
    """Estimate the size in bytes of a model's file plus its external data."""
    file_size = path.stat().st_size
    if file_size >= model.weight_bytes:
        return file_size
    return file_size + model.weight_bytes  # the file is too small to hold the weights, so they are external
