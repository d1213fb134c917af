"""Represents the sizes that the user requests with `--dim` and `--shape`, and resizes samples to them.

A check passes only if each requested size was tested.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ortcheck.config.settings import Settings
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample, Values

InputAxis = tuple[str, int]
"""The name of a model input, and the index of one of its axes."""


@dataclass(frozen=True)
class NamedSize:
    """One size that the user requested: a single value of a `--dim`, or the shape of a `--shape`."""

    option: str
    """The command-line option that requests this size, such as `--dim batch=8`."""
    by_name: Mapping[str, int]
    """The requested sizes by dimension name."""
    by_place: Mapping[InputAxis, int]
    """The requested sizes by input name and axis index."""
    input: str | None = None
    """The name of the input for a `--shape`, or None for a `--dim`."""

    def is_in(self, sample: Sample) -> bool:
        """Return True if the sample has this size."""
        matches = []
        for (name, axis), size in self.by_place.items():
            if self.input in (None, name):
                matches.append(_shape(sample.values.get(name))[axis : axis + 1] == (size,))
        # One matching axis is enough for `--dim`: a decoder's mask may use the same name, yet include the cache length.
        return all(matches) if self.input else any(matches)

    def resize(self, samples: Sequence[Sample], model: Model) -> list[Sample]:
        """Build up to three samples of this size by joining, repeating or truncating `samples`, which share a shape.

        Other dynamic axes may have to change with the requested axes, although their names differ. The first result
        changes only the requested axes. The second also changes each axis that was as long as a requested axis. The
        third also keeps a longer axis at the same index longer by the same amount, as a decoder's mask needs.
        """
        first = samples[0].values
        old_sizes = {}
        for name in first:
            for axis, size in enumerate(_shape(first[name])):
                old_sizes[name, axis] = size
        # Each change is an axis index, its old size and its new size.
        changes = [(place[1], old_sizes[place], size) for place, size in self.by_place.items() if place in old_sizes]

        equal, longer = {}, {}
        for place, size in old_sizes.items():
            if place in self.by_place or not _is_dynamic(model, place):
                continue
            same_index_first = sorted(changes, key=lambda change: change[0] != place[1])
            new_sizes_of_equal_axes = [new for _, before, new in same_index_first if before == size]
            if new_sizes_of_equal_axes:
                equal[place] = new_sizes_of_equal_axes[0]
                continue
            for axis, before, new in changes:
                if axis == place[1] and before < size:
                    longer[place] = size - before + new
                    break

        variants = [dict(self.by_place), {**equal, **self.by_place}, {**longer, **equal, **self.by_place}]
        distinct = [sizes for i, sizes in enumerate(variants) if sizes not in variants[:i]]
        return [Sample(self.option, _resized(samples, sizes)) for sizes in distinct]

    def covers_dynamic_inputs(self, model: Model) -> bool:
        """Return True if all inputs that this size does not apply to have fixed shapes, and so need no resizing."""
        resized = {name for name, _ in self.by_place}
        others = [_dims(model, name) for name in model.index.inputs if name not in resized]
        return all(isinstance(dim, int) for dim in chain.from_iterable(others))


def of(model: Model, settings: Settings) -> list[NamedSize]:
    """List the sizes that `--shape` and `--dim` request. The options must already be validated against the model."""
    found = []
    for name, shape in settings.shape.items():
        by_name = {dim: size for dim, size in zip(_dims(model, name), shape, strict=False) if isinstance(dim, str)}
        by_place = _places(model, settings, by_name) | {(name, axis): size for axis, size in enumerate(shape)}
        found.append(NamedSize(f"--shape {name}:{'x'.join(map(str, shape))}", by_name, by_place, name))
    for name, sizes in settings.dim.items():
        for size in sizes:
            found.append(NamedSize(f"--dim {name}={size}", {name: size}, _places(model, settings, {name: size})))
    return found


def _places(model: Model, settings: Settings, sizes: Mapping[str, int]) -> dict[InputAxis, int]:
    """Map each input axis whose dimension name is in `sizes` to its size, skipping inputs that have a `--shape`."""
    places = {}
    for name in model.index.inputs:
        if name in settings.shape:
            continue
        for axis, dim in enumerate(_dims(model, name)):
            if isinstance(dim, str) and dim in sizes:
                places[name, axis] = sizes[dim]
    return places


def _dims(model: Model, name: str) -> shapes.Dims:
    return shapes.dims(shapes.element(model.index.inputs[name].type)) or []


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of a tensor, or of the first tensor in a sequence."""
    return np.shape(value[0] if isinstance(value, list) and value else value)


def _is_dynamic(model: Model, place: InputAxis) -> bool:
    name, axis = place
    dims = _dims(model, name) if name in model.index.inputs else []
    return axis < len(dims) and not isinstance(dims[axis], int)


def _resized(samples: Sequence[Sample], sizes: Mapping[InputAxis, int]) -> Values:
    """Build input values with the given axis sizes, by concatenating the samples and then repeating or truncating."""
    values = dict(samples[0].values)
    joined = set()
    for (name, axis), size in sizes.items():
        if name not in values:
            continue
        # Use rows from several samples. Identical rows would hide a model that mixes up the rows of a batch.
        if name not in joined and isinstance(values[name], np.ndarray) and axis < values[name].ndim:
            values[name] = np.concatenate([sample.values[name] for sample in samples], axis)
        joined.add(name)
        values[name] = _repeated(values[name], axis, size)
    return values


def _repeated(value: Any, axis: int, size: int) -> Any:
    """Repeat or truncate a tensor, or each tensor of a sequence, to `size` along an axis that is not empty."""
    if isinstance(value, list):
        return [_repeated(item, axis, size) for item in value]
    if axis >= value.ndim or not value.shape[axis]:
        return value
    return np.take(value, np.arange(size), axis, mode="wrap")


def by_shape(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the samples that have the same input shapes. The result does not depend on the order of `samples`."""
    groups: dict[tuple[tuple[str, tuple[int, ...]], ...], list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: sample.name):
        key = tuple(sorted((name, _shape(value)) for name, value in sample.values.items()))
        groups.setdefault(key, []).append(sample)
    return [groups[key] for key in sorted(groups)]
