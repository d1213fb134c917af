"""Reads `dynamic_shapes`, the form in which the dynamo exporter is told of dynamic axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ortcheck.errors import UsageError, suggest
from ortcheck.torch.call import Axes, Call, default_label

_UNBOUNDED = 1 << 40


@dataclass
class DynamicShapes:
    """The dynamic axes of the inputs, and what `torch.export.Dim` says of them."""

    axes: Axes = field(default_factory=dict)
    """As `dynamic_axes` would give them."""
    ranges: dict[str, range] = field(default_factory=dict)
    """The sizes that an axis may have, by its label."""
    optional: set[str] = field(default_factory=set)
    """The labels of `Dim.AUTO`: such an axis is dynamic only if the module allows it."""


def read(spec: Any, call: Call, example: Mapping[str, Tensor]) -> DynamicShapes:
    """`spec` mirrors the arguments of the call, whose tensors `example` holds under their names in the file."""
    found = DynamicShapes()
    if not spec:
        return found
    arguments = call.arguments()
    shapes = _for_each_tensor(arguments if isinstance(spec, Mapping) else list(arguments.values()), spec)
    for (name, tensor), shape in zip(example.items(), shapes, strict=True):
        dims = shape if isinstance(shape, Mapping) else dict(enumerate(shape or ()))
        for axis, dim in dims.items():
            if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim():
                raise UsageError(f"dynamic_shapes: {name!r} has {tensor.dim()} axes, so no axis {axis!r}; correct it.")
            if not _is_static(dim):
                _add(found, name, axis % tensor.dim(), dim)
    return found


def _for_each_tensor(value: Any, spec: Any) -> list[Any]:
    """The part of `spec` that is about each tensor in a nested value."""
    if spec is None:
        return [None for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    if isinstance(value, Tensor) and isinstance(spec, Mapping | list | tuple):
        return [spec]
    if isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key in spec:
            if key not in value:
                raise UsageError(f"dynamic_shapes: there is no argument {key!r}; {suggest(str(key), map(str, value))}")
        return _for_each_tensor(list(value.values()), [spec.get(key) for key in value])
    if isinstance(value, Sequence) and isinstance(spec, list | tuple) and len(value) == len(spec):
        return [shape for item, part in zip(value, spec, strict=True) for shape in _for_each_tensor(item, part)]
    raise UsageError(f"dynamic_shapes: {spec!r} does not mirror args; give an entry, or None, for each argument.")


def _is_static(dim: Any) -> bool:
    return dim is None or isinstance(dim, int) or _hint(dim) == "STATIC"


def _hint(dim: Any) -> str | None:
    """`AUTO`, `DYNAMIC` or `STATIC`; None for a named dimension."""
    return dim.type.name if isinstance(dim, type(Dim.AUTO)) else None


def _add(found: DynamicShapes, name: str, axis: int, dim: Any) -> None:
    if isinstance(dim, str):
        label = dim
    elif isinstance(dim, Dim):
        label = dim.__name__
    elif _hint(dim):
        label = default_label(name, axis)
    else:
        raise UsageError(f"dynamic_shapes: an axis cannot be {dim!r}; give a name, a torch.export.Dim or None.")
    found.axes.setdefault(name, {})[axis] = label
    if _hint(dim) == "AUTO":
        found.optional.add(label)
    if not isinstance(dim, str):
        found.ranges[label] = _sizes_of(dim)


def _sizes_of(dim: Any) -> range:
    """A derived dimension, such as `32 * patches`, takes every 32nd size."""
    step = dim.fn(1) - dim.fn(0) if hasattr(dim, "fn") else 1
    largest = min(dim.max or _UNBOUNDED, _UNBOUNDED)
    return range(dim.min or 0, int(largest) + 1, step)
