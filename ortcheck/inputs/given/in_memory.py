"""Converts the arrays that a Python caller passes instead of a file path into samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcheck.errors import UsageError
from ortcheck.inputs.given.formats import Arrays, Untyped
from ortcheck.inputs.given.sides import Side


def samples_of(value: Any, side: Side) -> list[Arrays]:
    """Convert a dict, a list of arrays or a single array into a list of samples.

    A dict is one sample. A list is also one sample, with its arrays in the model's order, unless `side` has only one
    tensor: then each array is a separate sample.
    """
    if isinstance(value, Mapping):
        return [side.own_arrays({str(name): _value(item, str(name), side) for name, item in value.items()})]
    arrays = value if isinstance(value, list) else [value]
    if len(side.names) == 1:
        return [{"arr_0": _value(array, side.names[0], side)} for array in arrays]
    names = [*side.names, *[""] * len(arrays)]
    return [{f"arr_{number}": _value(array, names[number], side) for number, array in enumerate(arrays)}]


def _value(value: Any, name: str, side: Side) -> Any:
    """Convert the caller's value for one tensor name to an array, or to a list of arrays for a sequence."""
    if name in side.sequences and isinstance(value, list | tuple):
        return [_array(item, name, side) for item in value]
    return _array(value, name, side)


def _array(value: Any, name: str, side: Side) -> Any:
    """Convert a tensor or nested list to a numpy array. Raise `UsageError` unless it holds numbers or text."""
    if hasattr(value, "detach"):  # a PyTorch tensor, which may track its gradient or be on a GPU
        value = value.detach().cpu()
    refusal = UsageError(f"{side.direction} {name!r} is not an array of numbers or text; convert it with numpy.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise refusal from None
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise refusal
    return array if hasattr(value, "dtype") else array.view(Untyped)
