"""Parses the `dynamic_shapes` argument of `torch.onnx.export` into dynamic axes and their allowed sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ortcheck.errors import UsageError, suggest
from ortcheck.torch.call import Axes, Call, default_label

_UNBOUNDED = 1 << 40  # the upper bound for an axis without a maximum, because a `range` needs a finite end


@dataclass
class DynamicShapes:
    """The dynamic axes of the inputs, with the constraints from their `torch.export.Dim` objects."""

    axes: Axes = field(default_factory=dict)
    """The label of each dynamic axis of each input, in the form of `dynamic_axes`."""
    ranges: dict[str, range] = field(default_factory=dict)
    """The sizes that an axis may have, by its label."""
    optional: set[str] = field(default_factory=set)
    """The labels of the `Dim.AUTO` axes, which are dynamic only if the module accepts another size for them."""


def read(spec: Any, call: Call, example: Mapping[str, Tensor]) -> DynamicShapes:
    """Parse `spec`, a `dynamic_shapes` argument, and return the dynamic axes and size ranges of the inputs.

    `spec` has the same nesting as the arguments of `call`. `example` holds the tensors of those arguments, by ONNX
    input name. Raises `UsageError` if `spec` does not fit them.
    """
    found = DynamicShapes()
    if not spec:
        return found
    arguments = call.arguments()
    shapes = _for_each_tensor(arguments if isinstance(spec, Mapping) else list(arguments.values()), spec)
    for (name, tensor), shape in zip(example.items(), shapes, strict=True):
        dims = shape if isinstance(shape, Mapping) else dict(enumerate(shape or ()))
        for axis, dim in dims.items():
            if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim():
                raise UsageError(
                    f"dynamic_shapes: {name!r} has rank {tensor.dim()}, so it has no axis {axis!r}; correct it."
                )
            if not _is_static(dim):
                _add(found, name, axis % tensor.dim(), dim)
    return found


def _for_each_tensor(value: Any, spec: Any) -> list[Any]:
    """Walk the nested `value` and `spec` together, and return the entry of `spec` for each tensor in `value`.

    A tensor without an entry gets None. Raises `UsageError` if the two structures differ.
    """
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
        shapes = []
        for item, item_spec in zip(value, spec, strict=True):
            shapes += _for_each_tensor(item, item_spec)
        return shapes
    raise UsageError(
        f"dynamic_shapes: {spec!r} does not match the structure of args; give an entry, or None, for each argument."
    )


def _is_static(dim: Any) -> bool:
    return dim is None or isinstance(dim, int) or _hint(dim) == "STATIC"


def _hint(dim: Any) -> str | None:
    """Return "AUTO", "DYNAMIC" or "STATIC" if `dim` is `Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`, or else None."""
    return dim.type.name if isinstance(dim, type(Dim.AUTO)) else None


def _add(found: DynamicShapes, name: str, axis: int, dim: Any) -> None:
    """Record in `found` that `axis` of input `name` is dynamic, with the label and the size range that `dim` gives."""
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
    """Return the range of sizes that a `torch.export.Dim` allows.

    The range of a derived dimension, such as `32 * patches`, has the factor as its step.
    """
    step = dim.fn(1) - dim.fn(0) if hasattr(dim, "fn") else 1
    largest = min(dim.max or _UNBOUNDED, _UNBOUNDED)
    return range(dim.min or 0, int(largest) + 1, step)
