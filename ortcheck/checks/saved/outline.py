"""Reads what kinds of nodes and weights an `.ort` file has, with the flatbuffers schema that ONNX Runtime ships."""

import importlib
import importlib.util
import struct
import sys
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto

from ortcheck.graph.model import Model


def read(path: Path, folder: Path) -> Model:
    """Return a model with the file's operators and the types of its weights, but no edges or values.

    It is empty if the file is damaged.
    """
    proto = ModelProto()
    try:
        session = _schema().InferenceSession.GetRootAsInferenceSession(path.read_bytes(), 0)
        _add(session.Model().Graph(), proto.graph)
    except (struct.error, AttributeError, TypeError, ValueError):
        proto.Clear()
    return Model(proto, folder)


def _schema() -> Any:
    """Import the schema by its folder, because importing `onnxruntime.tools` would import PyTorch too."""
    package = importlib.util.find_spec("onnxruntime")
    assert package and package.origin
    folder = str(Path(package.origin).parent / "tools" / "ort_format_model")
    sys.path.append(folder)
    try:
        return importlib.import_module("ort_flatbuffers_py.fbs.InferenceSession")
    finally:
        sys.path.remove(folder)


def _add(stored: Any, graph: GraphProto) -> None:
    """Add the nodes and weights of a stored graph, and of its subgraphs, to `graph`."""
    for weight in map(stored.Initializers, range(stored.InitializersLength())):
        graph.initializer.add(name=weight.Name(), data_type=weight.DataType())
    for node in map(stored.Nodes, range(stored.NodesLength())):
        graph.node.add(name=node.Name(), op_type=node.OpType(), domain=node.Domain())
        for attribute in map(node.Attributes, range(node.AttributesLength())):
            if attribute.G():
                _add(attribute.G(), graph)
