"""Takes the arrays that a Python caller gives in place of a path."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcheck.errors import UsageError
from ortcheck.inputs.given.formats import Arrays, Untyped
from ortcheck.inputs.given.sides import Side


def samples_of(value: Any, side: Side) -> list[Arrays]:
    """A dict is one sample. So is a list with an array for each tensor; if there is only one, each is a sample."""
    if isinstance(value, Mapping):
        return [side.own_arrays({str(name): _value(item, str(name), side) for name, item in value.items()})]
    arrays = value if isinstance(value, list) else [value]
    if len(side.names) == 1:
        return [{"arr_0": _value(array, side.names[0], side)} for array in arrays]
    names = [*side.names, *[""] * len(arrays)]
    return [{f"arr_{number}": _value(array, names[number], side) for number, array in enumerate(arrays)}]


def _value(value: Any, name: str, side: Side) -> Any:
    if name in side.sequences and isinstance(value, list | tuple):
        return [_array(item, name, side) for item in value]
    return _array(value, name, side)


def _array(value: Any, name: str, side: Side) -> Any:
    if hasattr(value, "detach"):  # a PyTorch tensor, which may track its gradient or be on a GPU
        value = value.detach().cpu()
    refusal = UsageError(f"{side.direction} {name!r} is no array of numbers or text; convert it with numpy.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise refusal from None
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise refusal
    return array if hasattr(value, "dtype") else array.view(Untyped)
