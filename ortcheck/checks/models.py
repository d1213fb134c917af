"""Reads the model that a task checks, where that is not simply the content of the user's file."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import TensorProto, ValueInfoProto, helper

from ortcheck.config.provider import QNN
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph import walk
from ortcheck.graph.load import is_ort_format, load
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.protocol import failure_of
from ortcheck.runtime.runner import Runtime


def read(path: Path, runtime: Runtime, settings: Settings) -> Model:
    """Load the model to check.

    An `.ort` file has no readable graph, so the reference stands in for it, or else a model that only declares its
    inputs and outputs. For a provider that needs fixed shapes, the model gets those of `--shape` and `--dim`.
    """
    if is_ort_format(path):
        return _reference_of(path, runtime, settings.reference) if settings.reference else _signature_of(path, runtime)
    model = load(path, runtime.folder)
    if settings.provider and runtime.provider.name == QNN and (settings.shape or settings.dim):
        return _with_fixed_shapes(model, settings)
    return model


def _reference_of(path: Path, runtime: Runtime, reference: Path) -> Model:
    """Load the reference of an `.ort` file. Raise `UsageError` if the two have different inputs."""
    model = load(reference, runtime.folder)
    if not path.is_file():
        raise UsageError(f"{path} does not exist; check the path.")
    own = [name for name, *_ in runtime.signature(path).load.get("inputs", ())]
    if unknown := [name for name in own if name not in model.index.inputs]:
        raise UsageError(
            f"--reference: {reference} has no input {unknown[0]}; name the file that {path} was made from."
        )
    return model


def _signature_of(path: Path, runtime: Runtime) -> Model:
    """Return a model without nodes that has the file's inputs and outputs, and runs the file itself."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist; check the path.")
    loaded = runtime.signature(path).load
    if "failure" in loaded:
        raise UncheckedError(f"the file does not load ({failure_of(loaded, Kind.LOAD_ERROR).summary}).")
    inputs, outputs = ([_declared(*value) for value in loaded[side]] for side in ("inputs", "outputs"))
    return Model(helper.make_model(helper.make_graph([], path.stem, inputs, outputs)), runtime.folder, path.absolute())


def _declared(name: str, type_name: str, shape: list[Any]) -> ValueInfoProto:
    """Declare a value from ONNX Runtime's description of it, such as `tensor(float)`. Only a tensor gets a type."""
    match = re.fullmatch(r"tensor\((\w+)\)", type_name)
    if match is None:
        return ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, TensorProto.DataType.Value(match[1].upper()), shape or None)


def _with_fixed_shapes(model: Model, settings: Settings) -> Model:
    """Return a copy of the model whose inputs declare the sizes that the user named, wherever that is only one."""
    proto = walk.copy(model.proto)
    by_name = {name: sizes[0] for name, sizes in settings.dim.items() if len(sizes) == 1}
    for value in proto.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, settings.shape.get(value.name, ()), strict=False):
            if dim.dim_param:
                by_name[dim.dim_param] = size
            elif not dim.dim_value:
                dim.dim_value = size
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in by_name:
                dim.dim_value = by_name[dim.dim_param]
    return replace(model, proto=proto, source=None)
