"""Short text for constants and small graphs. It never spells out a weight."""

import math
from collections.abc import Mapping

from onnx import TensorProto, TypeProto

from ortcheck.graph import shapes, walk, weights
from ortcheck.graph.model import Model

_MOST_LISTED = 30  # nodes


def constant(model: Model, tensor: TensorProto) -> str:
    """A single number or a short list of sizes as it is, and a weight by its shape alone."""
    count = math.prod(tensor.dims)
    if tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1 and count <= 5:
        return f"{{{','.join(map(str, weights.array(tensor, model.folder)))}}}"
    if count == 1 and (value := weights.array(tensor, model.folder)).dtype.kind in "fiub":
        return f"{value.item():.4g}"
    return f"w{shapes.text(tensor.dims)}"


def _form(declared: TypeProto) -> str:
    dims = shapes.dims(shapes.element(declared))
    shape = "[...]" if dims is None else shapes.text(dims)
    return f"sequence of {shape}" if declared.HasField("sequence_type") else shape


def equations(model: Model, inputs: Mapping[str, str]) -> list[str]:
    """A line for each node, with short names for the inner tensors. `inputs` has the inputs' names."""
    index, stored = model.index, dict(walk.constants_of(model.proto.graph))
    nodes = [node for node in index.nodes if node.op_type != "Constant"]
    if len(nodes) > _MOST_LISTED:
        return []
    lines = [f"input {inputs[name]} {_form(value.type)}" for name, value in index.inputs.items()]
    short = {**inputs, **{name: constant(model, tensor) for name, tensor in stored.items()}}
    short |= {name: f"sparse w{shapes.text(tensor.dims)}" for name, tensor in index.sparse_initializers.items()}
    for number, node in enumerate(nodes):
        short |= {name: f"t{number}_{slot}" if slot else f"t{number}" for slot, name in enumerate(node.output) if name}
        results, operands = (", ".join(short.get(name, name) for name in side) for side in (node.output, node.input))
        lines.append(f"{results} = {node.op_type}({operands})")
    return lines
