"""Write models for the user, with their weights restored and ortcheck's node tags removed."""

import shutil
from pathlib import Path

import onnx

from ortcheck.graph import tags, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import all_tensors, copy

ONE_FILE = 1_500_000_000  # bytes of weights that still go in one file; protobuf's limit is 2 GB
_ALIGNMENT = 1 << 16  # Windows can memory-map only at offsets that are multiples of 64 KiB


def save(model: Model, path: Path, *, keep_seeds: bool = False) -> None:
    """Write the model to `path`. If its weights are too large for one file, write them to `<path>.data`.

    `keep_seeds` keeps the seeds that ortcheck added to random operators, so that a reproducer is deterministic.
    """
    proto = copy(model.proto)
    tags.remove(proto, keep_seeds=keep_seeds)
    external = [tensor for tensor in all_tensors(proto) if weights.is_external(tensor)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights.total_bytes(proto) < ONE_FILE:
        for tensor in external:
            weights.embed(tensor, weights.stored_bytes(tensor, model.folder))
    else:
        name = f"{path.name}.data"
        with path.with_name(name).open("wb") as file:
            for tensor in external:
                data = weights.stored_bytes(tensor, model.folder)
                padding = -file.tell() % _ALIGNMENT
                file.write(bytes(padding))
                weights.point_at(tensor, name, file.tell(), len(data))
                file.write(data)
    path.write_bytes(proto.SerializeToString())


def save_proto(proto: onnx.ModelProto, path: Path) -> None:
    """Write a caller's `ModelProto` to `path` without modifying it, using external data if it is too large."""
    if weights.total_bytes(proto) < ONE_FILE:
        path.write_bytes(proto.SerializeToString())
    else:
        onnx.save(copy(proto), path, save_as_external_data=True, location=f"{path.name}.data")


def discard(path: Path) -> None:
    """Delete the model file at `path` and its `.data` file, if they exist."""
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)


def with_weights(model: Model) -> onnx.ModelProto:
    """Return a copy of the model's proto with all external weights embedded. Use this only for small models."""
    proto = copy(model.proto)
    for tensor in filter(weights.is_external, all_tensors(proto)):
        weights.embed(tensor, weights.stored_bytes(tensor, model.folder))
    return proto


def move(path: Path, target: Path) -> None:
    """Move the model file at `path` and its `.data` file into the folder `target`, replacing any older copy."""
    target.mkdir(parents=True, exist_ok=True)
    discard(target / path.name)
    for part in (path, path.with_name(f"{path.name}.data")):
        if part.exists():
            shutil.move(part, target / part.name)
