"""Writes a model for the user: with its weights, and without ortcheck's marks."""

import shutil
from pathlib import Path

import onnx

from ortcheck.graph import tags, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import all_tensors, copy

ONE_FILE = 1_500_000_000  # bytes of weights; protobuf stops at 2 GB
_ALIGNMENT = 1 << 16  # what memory-mapping needs on Windows


def save(model: Model, path: Path, *, keep_seeds: bool = False) -> None:
    """Write the model to `path`, and its weights to `path.data` if one file cannot hold them.

    `keep_seeds` keeps the seeds that ortcheck gave to random nodes, so that a reproducer repeats.
    """
    proto = copy(model.proto)
    tags.remove(proto, keep_seeds=keep_seeds)
    aside = [tensor for tensor in all_tensors(proto) if weights.is_external(tensor)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights.total_bytes(proto) < ONE_FILE:
        for tensor in aside:
            weights.embed(tensor, weights.stored_bytes(tensor, model.folder))
    else:
        name = f"{path.name}.data"
        with path.with_name(name).open("wb") as file:
            for tensor in aside:
                data = weights.stored_bytes(tensor, model.folder)
                padding = -file.tell() % _ALIGNMENT
                file.write(bytes(padding))
                weights.point_at(tensor, name, file.tell(), len(data))
                file.write(data)
    path.write_bytes(proto.SerializeToString())


def save_as_it_is(proto: onnx.ModelProto, path: Path) -> None:
    """Write a caller's model, and leave it unchanged."""
    if weights.total_bytes(proto) < ONE_FILE:
        path.write_bytes(proto.SerializeToString())
    else:
        onnx.save(copy(proto), path, save_as_external_data=True, location=f"{path.name}.data")


def discard(path: Path) -> None:
    """Remove what `save` wrote there, if anything."""
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)


def with_weights(model: Model) -> onnx.ModelProto:
    """Return a copy of a small model's proto that holds all of its weights."""
    proto = copy(model.proto)
    for tensor in filter(weights.is_external, all_tensors(proto)):
        weights.embed(tensor, weights.stored_bytes(tensor, model.folder))
    return proto


def move(path: Path, target: Path) -> None:
    """Move what `save` wrote to another folder, under the same name."""
    target.mkdir(parents=True, exist_ok=True)
    discard(target / path.name)
    for part in (path, path.with_name(f"{path.name}.data")):
        if part.exists():
            shutil.move(part, target / part.name)
