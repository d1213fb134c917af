"""Writes a reduced model and its inputs in a form that can be passed on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from onnx import numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.runtime.trial import Values


def plain_names(model: Model) -> dict[str, str]:
    """New names for the inputs, where needed: in an archive they are file names, and `../x` is a valid tensor."""
    taken = set(walk.meanings(model.proto))
    names = {}
    for old in model.index.inputs:
        new = "_".join(re.findall(r"\w+", old, re.ASCII))[-80:] or "input"
        while new != old and new in taken:
            new += "_"
        taken.add(new)
        names[old] = new
    return names


def write_model(path: Path, model: Model, names: Mapping[str, str]) -> None:
    """Without doc strings and metadata, where exporters put source lines and the user's paths."""
    proto = walk.copy(model.proto)
    walk.rename(proto.graph.node, names)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.name = names.get(value.name, value.name)
    proto.ClearField("training_info")  # it has weights of its own, and inference ignores it
    for attribute in walk.all_attributes(proto):
        attribute.ClearField("doc_string")
    values = [value for graph in walk.graphs(proto) for value in (*graph.input, *graph.output)]
    values += [value for body in walk.bodies(proto) for value in body.value_info]
    for part in (proto, *walk.bodies(proto), *walk.all_nodes(proto), *walk.all_tensors(proto), *values):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    save(model.derive(proto), path, keep_seeds=True)


def write_npz(path: Path, values: Values) -> None:
    """`numpy.savez` would stamp the time, pickle strings, and take an input named `file` for its own argument."""
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        arrays |= {f"{name}.{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {name: value}
    with ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, array.astype(str) if array.dtype.kind == "O" else array, allow_pickle=False)


def write_test_data(folder: Path, inputs: Values, outputs: Values) -> None:
    """As `onnx_test_runner` reads it: tensors and sequences of them. Maps are left out."""
    folder.mkdir()
    for kind, values in (("input", inputs), ("output", outputs)):
        for number, (name, value) in enumerate(values.items()):
            path = folder / f"{kind}_{number}.pb"
            if isinstance(value, np.ndarray):
                path.write_bytes(numpy_helper.from_array(value, name).SerializeToString())
            elif isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
                path.write_bytes(numpy_helper.from_list(value, name).SerializeToString())
