"""Declared and inferred types of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, checker, helper, shape_inference

from ortcheck.graph import walk

Types = dict[str, TypeProto]
Dims = Sequence[int | str | None]


def annotations(model: ModelProto) -> Types:
    """The declared types by name: right for the main graph's names, and a guess for the others.

    An edit needs `Scopes.type_of`.
    """
    main, *inner = walk.graphs(model)
    found = _annotations_of(main)
    main_names = set(walk.defined(main)) if inner else set()
    for graph in inner:
        found |= {name: known for name, known in _annotations_of(graph).items() if name not in main_names}
    return found


def _annotations_of(graph: GraphProto) -> Types:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type for value in values if value.HasField("type")}


def of_initializers(model: ModelProto) -> Types:
    """The types of the initializers that no input can override. To a node, a sparse one is a dense tensor."""
    found = {}
    for graph in walk.graphs(_with_dense_stand_ins(model)):
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.name not in inputs:
                found[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return found


def infer(model: ModelProto) -> Types:
    """The types that shape inference finds, or only the declared ones if it fails."""
    try:
        return annotations(shape_inference.infer_shapes(_with_dense_stand_ins(model), data_prop=True))
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        return annotations(model)


def _with_dense_stand_ins(model: ModelProto) -> ModelProto:
    """ONNX Runtime makes sparse initializers dense as it loads them. onnx's inference would lose their shapes."""
    if not any(graph.sparse_initializer for graph in walk.graphs(model)):
        return model
    model = walk.copy(model)
    for graph in walk.graphs(model):
        for sparse in graph.sparse_initializer:
            stand_in = graph.initializer.add(name=sparse.values.name, data_type=sparse.values.data_type)
            stand_in.dims.extend(sparse.dims)
            stand_in.data_location = TensorProto.EXTERNAL  # so that inference asks for no values
        graph.ClearField("sparse_initializer")
    return model


def for_annotation(known: TypeProto | None) -> TypeProto | None:
    """Without the names that inference made up for unknown sizes. None unless element type and rank are known."""
    sizes = dims(known)
    if known is None or sizes is None or not known.tensor_type.elem_type:
        return None
    sizes = [None if str(size).startswith("unk__") else size for size in sizes]
    return helper.make_tensor_type_proto(known.tensor_type.elem_type, sizes)


def dims(declared: TypeProto | None) -> Dims | None:
    """A size, a name or None for each axis; None if the rank is unknown."""
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    sizes: list[int | str | None] = []
    for dim in declared.tensor_type.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append(dim.dim_value)
        else:
            sizes.append(dim.dim_param or None)
    return sizes


def dtype(declared: TypeProto) -> np.dtype[Any]:
    """The numpy type of a tensor type's elements."""
    return helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)


def text(shape: Sequence[int | str | None]) -> str:
    """A shape as users see it, such as `[batch,3,?]`."""
    return f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def declare(name: str, value: Any, shape: Dims | None = None) -> ValueInfoProto:
    """An input or output that admits `value`: an array, or a list of arrays."""
    if isinstance(value, list):
        element = declare(name, value[0]).type.tensor_type.elem_type if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    if value.dtype.kind in "OU":
        return helper.make_tensor_value_info(name, TensorProto.STRING, shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def declare_as_inferred(name: str, value: Any, inferred: TypeProto | None, axes: Mapping[int, str]) -> ValueInfoProto:
    """Like `declare`, with all that inference knew of the shape and the value bears out.

    Where inference knew nothing, sizes are taken as fixed, except those in `axes`, the sizes of named input axes.
    """
    if isinstance(value, list):
        return declare(name, value)
    known = dims(inferred)
    if known is None or len(known) != value.ndim:
        known = [axes.get(size, size) for size in value.shape]
    shape = []
    for dim, size in zip(known, value.shape, strict=True):
        is_contradicted = isinstance(dim, int) and dim != size
        shape.append(None if is_contradicted else dim)
    return declare(name, value, shape)


def admits(declared: Dims | None, shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape fits the declaration."""
    if declared is None:
        return True
    if len(declared) != len(shape):
        return False
    return all(dim == size for dim, size in zip(declared, shape, strict=True) if isinstance(dim, int))


def element(declared: TypeProto) -> TypeProto:
    """The tensor type inside an optional or a sequence."""
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    return declared


def named_sizes(inputs: Mapping[str, ValueInfoProto], values: Mapping[str, Any]) -> dict[str, int]:
    """The size that these values give to each named axis of the inputs."""
    sizes = {}
    for name, declared in inputs.items():
        shape = getattr(values.get(name), "shape", ())  # a sequence has none, and an optional input may be absent
        for dim, size in zip(dims(declared.type) or (), shape, strict=False):
            if isinstance(dim, str) and dim != "?":
                sizes[dim] = size
    return sizes
