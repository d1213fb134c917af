"""Convert a model to the next wider float type."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, TypeProto, helper, numpy_helper

from ortcheck.graph import shapes, walk, weights
from ortcheck.graph.model import Model


def widened(model: Model, values: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """Return copies of the model and of its input values in the next wider float type.

    If the model uses float16, that becomes float32. Otherwise float32 becomes float64. The copy may not load, because
    ONNX Runtime lacks float64 kernels for many operators.
    """
    proto = walk.copy(model.proto)
    tensors = list(walk.dense_tensors(proto))
    types = list(_declared(proto))
    casts = list(_type_attributes(proto))
    used = {tensor.data_type for tensor in tensors}
    used.update(declared.elem_type for declared in types)
    used.update(cast.i for cast in casts)
    old, new = TensorProto.FLOAT, TensorProto.DOUBLE
    if TensorProto.FLOAT16 in used:
        old, new = TensorProto.FLOAT16, TensorProto.FLOAT
    narrow, wide = helper.tensor_dtype_to_np_dtype(old), helper.tensor_dtype_to_np_dtype(new)

    for tensor in tensors:
        if tensor.data_type == old:
            tensor.CopyFrom(numpy_helper.from_array(weights.array(tensor, model.folder).astype(wide), tensor.name))
    for declared in types:
        if declared.elem_type == old:
            declared.elem_type = new
    for cast in casts:
        if cast.i == old:
            cast.i = new
    weights.set_large_aside(proto, model.folder)

    wide_values = dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype == narrow:
            wide_values[name] = value.astype(wide)
    return model.derive(proto), wide_values


def _declared(proto: ModelProto) -> Iterator[TypeProto.Tensor]:
    """Yield the declared tensor type of every input, output and `value_info` in every graph."""
    for graph in walk.graphs(proto):
        for value in (*graph.input, *graph.output, *graph.value_info):
            yield shapes.element(value.type).tensor_type


def _type_attributes(proto: ModelProto) -> Iterator[AttributeProto]:
    """Yield the attributes that name an element type, such as Cast's `to`."""
    return (attribute for attribute in walk.all_attributes(proto) if attribute.name in ("to", "dtype"))
