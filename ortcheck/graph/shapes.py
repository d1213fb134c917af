"""Read, infer and declare the types and shapes of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, checker, helper, shape_inference

from ortcheck.graph import walk

Types = dict[str, TypeProto]
Dims = Sequence[int | str | None]


def annotations(model: ModelProto) -> Types:
    """Return the types that the model declares, by tensor name.

    The result is exact for the main graph. Subgraphs may reuse a name, so their entries are only a best guess. Code
    that edits the model must use `Scopes.type_of` instead.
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
    """Return the types of the initializers that no input can override, by name.

    A sparse initializer gets a dense tensor type, because that is what the nodes that read it receive.
    """
    found = {}
    for graph in walk.graphs(_with_dense_placeholders(model)):
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.name not in inputs:
                found[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return found


def infer(model: ModelProto) -> Types:
    """Return tensor types by name from ONNX shape inference, or only the declared types if inference fails."""
    try:
        return annotations(shape_inference.infer_shapes(_with_dense_placeholders(model), data_prop=True))
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        return annotations(model)


def _with_dense_placeholders(model: ModelProto) -> ModelProto:
    """Return the model with each sparse initializer replaced by a dense placeholder that has no data.

    ONNX Runtime makes sparse initializers dense when it loads them, but onnx's shape inference would lose their shapes.
    """
    if not any(graph.sparse_initializer for graph in walk.graphs(model)):
        return model
    model = walk.copy(model)
    for graph in walk.graphs(model):
        for sparse in graph.sparse_initializer:
            placeholder = graph.initializer.add(name=sparse.values.name, data_type=sparse.values.data_type)
            placeholder.dims.extend(sparse.dims)
            placeholder.data_location = TensorProto.EXTERNAL  # so that inference does not try to read the values
        graph.ClearField("sparse_initializer")
    return model


def for_annotation(known: TypeProto | None) -> TypeProto | None:
    """Return a copy of an inferred type without the `unk__N` names that inference gives to unknown sizes.

    Returns None unless both the element type and the rank are known.
    """
    sizes = dims(known)
    if known is None or sizes is None or not known.tensor_type.elem_type:
        return None
    sizes = [None if str(size).startswith("unk__") else size for size in sizes]
    return helper.make_tensor_type_proto(known.tensor_type.elem_type, sizes)


def dims(declared: TypeProto | None) -> Dims | None:
    """Return a type's dimensions, each a size, a symbolic name or None. Return None if the rank is unknown."""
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
    """Return the numpy dtype of a tensor type's elements."""
    return helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)


def text(shape: Sequence[int | str | None]) -> str:
    """Format a shape for display, such as `[batch,3,?]`."""
    return f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def declare(name: str, value: Any, shape: Dims | None = None) -> ValueInfoProto:
    """Build a graph input or output declaration whose type matches `value`, an array or a list of arrays.

    An array is declared with `shape`, or with an unknown shape if that is None.
    """
    if isinstance(value, list):
        element = declare(name, value[0]).type.tensor_type.elem_type if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    if value.dtype.kind in "OU":
        return helper.make_tensor_value_info(name, TensorProto.STRING, shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def declare_as_inferred(name: str, value: Any, inferred: TypeProto | None, axes: Mapping[int, str]) -> ValueInfoProto:
    """Build a graph input or output declaration for `value`, using the `inferred` shape where it agrees.

    An inferred size that contradicts the value becomes unknown. If the inferred rank is missing or wrong, the value's
    own sizes are declared as fixed, except that a size found in `axes` (size to input axis name) gets that name.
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
    """Return True if a tensor of `shape` is compatible with the declared dimensions."""
    if declared is None:
        return True
    if len(declared) != len(shape):
        return False
    return all(dim == size for dim, size in zip(declared, shape, strict=True) if isinstance(dim, int))


def element(declared: TypeProto) -> TypeProto:
    """Return the type inside an optional or sequence type. Return any other type unchanged."""
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    return declared


def named_sizes(inputs: Mapping[str, ValueInfoProto], values: Mapping[str, Any]) -> dict[str, int]:
    """Map each symbolic dimension name of the inputs to its actual size in `values`."""
    sizes = {}
    for name, declared in inputs.items():
        shape = getattr(values.get(name), "shape", ())  # a sequence has no shape; an optional input may be absent
        for dim, size in zip(dims(declared.type) or (), shape, strict=False):
            if isinstance(dim, str) and dim != "?":
                sizes[dim] = size
    return sizes
