"""Format constants and small graphs as short text, without ever showing the values of a weight."""

import math
from collections.abc import Mapping

from onnx import TensorProto, TypeProto

from ortcheck.graph import shapes, walk, weights
from ortcheck.graph.model import Model

_MAX_LISTED = 30  # nodes
_MAX_SIZES = 5


def constant(model: Model, tensor: TensorProto) -> str:
    """Format a constant: a scalar or a short int64 list by its value, and anything else by its shape alone."""
    count = math.prod(tensor.dims)
    is_list_of_sizes = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
    if is_list_of_sizes and count <= _MAX_SIZES:
        sizes = weights.array(tensor, model.folder)
        return "{" + ",".join(map(str, sizes)) + "}"
    if count == 1:
        value = weights.array(tensor, model.folder)
        if value.dtype.kind in "fiub":  # a number, not a string
            return f"{value.item():.4g}"
    return f"w{shapes.text(tensor.dims)}"


def _declared_shape(declared: TypeProto) -> str:
    dims = shapes.dims(shapes.element(declared))
    shape = "[...]" if dims is None else shapes.text(dims)
    if declared.HasField("sequence_type"):
        return f"sequence of {shape}"
    return shape


def equations(model: Model, inputs: Mapping[str, str]) -> list[str]:
    """Format a small graph as one equation for each node. Return an empty list for a large graph.

    `inputs` maps each graph input to the name to show. Inner tensors get short names such as `t3`.
    """
    index = model.index
    nodes = [node for node in index.nodes if node.op_type != "Constant"]
    if len(nodes) > _MAX_LISTED:
        return []

    short_names = dict(inputs)
    for name, tensor in dict(walk.constants_of(model.proto.graph)).items():
        short_names[name] = constant(model, tensor)
    for name, sparse in index.sparse_initializers.items():
        short_names[name] = f"sparse w{shapes.text(sparse.dims)}"

    lines = [f"input {inputs[name]} {_declared_shape(value.type)}" for name, value in index.inputs.items()]
    for number, node in enumerate(nodes):
        for slot, name in enumerate(node.output):
            if name:  # an optional output that is left out has none
                short_names[name] = f"t{number}_{slot}" if slot else f"t{number}"
        results = ", ".join(short_names.get(name, name) for name in node.output)
        operands = ", ".join(short_names.get(name, name) for name in node.input)
        lines.append(f"{results} = {node.op_type}({operands})")
    return lines
