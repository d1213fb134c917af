"""Write a reduced model and its inputs in a form that can be published without the user's private data."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from onnx import ModelProto, numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.runtime.trial import Values


def plain_names(model: Model) -> dict[str, str]:
    """Map each input name to one that is safe as a file name inside an .npz archive.

    ONNX allows tensor names such as `../x`.
    """
    taken = set(walk.definition_counts(model.proto))
    names = {}
    for old in model.index.inputs:
        safe_parts = re.findall(r"\w+", old, re.ASCII)
        new = "_".join(safe_parts)[-80:] or "input"
        while new != old and new in taken:
            new += "_"
        taken.add(new)
        names[old] = new
    return names


def write_model(path: Path, model: Model, names: Mapping[str, str]) -> None:
    """Save a model with its inputs renamed by `names`, and without doc strings, metadata or training data."""
    proto = walk.copy(model.proto)
    walk.rename(proto.graph.node, names)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.name = names.get(value.name, value.name)
    proto.ClearField("training_info")  # it has weights of its own, and inference ignores it
    _remove_annotations(proto)
    save(model.derive(proto), path, keep_seeds=True)


def _remove_annotations(proto: ModelProto) -> None:
    """Clear all doc strings and metadata, where exporters record source lines and the user's paths."""
    for attribute in walk.all_attributes(proto):
        attribute.ClearField("doc_string")
    annotated: list[Any] = [proto, *walk.all_nodes(proto), *walk.all_tensors(proto)]
    for graph in walk.graphs(proto):
        annotated += [*graph.input, *graph.output]
    for body in walk.bodies(proto):
        annotated += [body, *body.value_info]
    for part in annotated:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")


def write_npz(path: Path, values: Values) -> None:
    """Save arrays by name, and the items of a sequence as `name.0`, `name.1` and so on.

    `numpy.savez` is not used: it stamps the time, pickles strings, and rejects an input named `file`.
    """
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list):
            for position, item in enumerate(value):
                arrays[f"{name}.{position}"] = item
        else:
            arrays[name] = value
    with ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            if array.dtype.kind == "O":  # strings
                array = array.astype(str)
            with archive.open(ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def write_test_data(folder: Path, inputs: Values, outputs: Values) -> None:
    """Write inputs and outputs as the .pb files that `onnx_test_runner` reads. Maps are left out."""
    folder.mkdir()
    for kind, values in (("input", inputs), ("output", outputs)):
        for number, (name, value) in enumerate(values.items()):
            path = folder / f"{kind}_{number}.pb"
            if isinstance(value, np.ndarray):
                path.write_bytes(numpy_helper.from_array(value, name).SerializeToString())
            elif isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
                path.write_bytes(numpy_helper.from_list(value, name).SerializeToString())
