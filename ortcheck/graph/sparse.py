"""Edit sparse tensors without converting them to dense arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, numpy_helper

from ortcheck.graph import weights
from ortcheck.graph.walk import Array


def store(tensor: SparseTensorProto, values: Array, positions: Array) -> None:
    """Replace a sparse tensor's entries in place. `positions` are ascending offsets into the flattened tensor."""
    indices = positions
    is_by_coordinates = len(tensor.indices.dims) == 2
    if is_by_coordinates:
        indices = _coordinates(positions, tensor.dims)
    tensor.values.CopyFrom(numpy_helper.from_array(values, tensor.values.name))
    tensor.indices.CopyFrom(numpy_helper.from_array(indices.astype(np.int64), tensor.indices.name))


def crop(tensor: SparseTensorProto, shape: Sequence[int], folder: Path) -> None:
    """Shrink a sparse tensor to `shape` in place, keeping the first entries along each axis."""
    if not tensor.HasField("indices"):  # the tensor is all zeros
        tensor.dims[:] = shape
        return
    coordinates = weights.array(tensor.indices, folder).astype(np.int64)
    if coordinates.ndim == 1:
        coordinates = _coordinates(coordinates, tensor.dims)
    inside = (coordinates < np.array(shape)).all(axis=1)
    positions = np.asarray(np.ravel_multi_index(tuple(coordinates[inside].T), tuple(shape)))
    tensor.dims[:] = shape
    store(tensor, weights.array(tensor.values, folder)[inside], positions)


def _coordinates(positions: Array, shape: Sequence[int]) -> Array:
    """Convert offsets into a flattened tensor of this shape to coordinates, one row per offset."""
    return np.stack(np.unravel_index(positions, tuple(shape)), axis=1)
