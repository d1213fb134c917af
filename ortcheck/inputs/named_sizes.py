"""The sizes that the user names with `--dim` and `--shape`. A pass must cover each of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcheck.config.settings import Settings
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample

Place = tuple[str, int]
"""The name of an input, and one of its axes."""


@dataclass(frozen=True)
class NamedSize:
    """One size of a `--dim`, or the shape of a `--shape`."""

    option: str
    """As the user typed it, such as `--dim batch=8`."""
    by_name: Mapping[str, int]
    """The size of each named axis."""
    by_place: Mapping[Place, int]
    """The same for the axes of each input."""
    input: str | None = None
    """The input of a `--shape`."""

    def is_in(self, sample: Sample) -> bool:
        """Return True if the sample has this size."""
        matches = []
        for (name, axis), size in self.by_place.items():
            if self.input in (None, name):
                matches.append(_shape(sample.values.get(name))[axis : axis + 1] == (size,))
        # A decoder's mask may share the name of an axis, and still be longer by the cache.
        return all(matches) if self.input else any(matches)

    def resize(self, sample: Sample) -> Sample:
        """Return the sample at this size, with its values repeated or cut off."""
        values = dict(sample.values)
        for (name, axis), size in self.by_place.items():
            if name in values:
                values[name] = _resized(values[name], axis, size)
        return Sample(self.option, values)

    def covers_dynamic_inputs(self, model: Model) -> bool:
        """Return True if `resize` leaves no other input behind that might have to grow too."""
        resized = {name for name, _ in self.by_place}
        others = [_dims(model, name) for name in model.index.inputs if name not in resized]
        return all(isinstance(dim, int) for dims in others for dim in dims)


def of(model: Model, settings: Settings) -> list[NamedSize]:
    """List the named sizes. The options must be known to fit the model."""
    found = []
    for name, shape in settings.shape.items():
        by_name = {dim: size for dim, size in zip(_dims(model, name), shape, strict=False) if isinstance(dim, str)}
        by_place = _places(model, settings, by_name) | {(name, axis): size for axis, size in enumerate(shape)}
        found.append(NamedSize(f"--shape {name}:{'x'.join(map(str, shape))}", by_name, by_place, name))
    for name, sizes in settings.dim.items():
        for size in sizes:
            found.append(NamedSize(f"--dim {name}={size}", {name: size}, _places(model, settings, {name: size})))
    return found


def _places(model: Model, settings: Settings, sizes: Mapping[str, int]) -> dict[Place, int]:
    """Find the axes with these names. An input that has a `--shape` keeps it."""
    places = {}
    for name in model.index.inputs.keys() - settings.shape.keys():
        for axis, dim in enumerate(_dims(model, name)):
            if isinstance(dim, str) and dim in sizes:
                places[name, axis] = sizes[dim]
    return places


def _dims(model: Model, name: str) -> shapes.Dims:
    return shapes.dims(shapes.element(model.index.inputs[name].type)) or []


def _shape(value: Any) -> tuple[int, ...]:
    """The first tensor stands for a sequence."""
    return np.shape(value[0] if isinstance(value, list) and value else value)


def _resized(value: Any, axis: int, size: int) -> Any:
    if isinstance(value, list):
        return [_resized(item, axis, size) for item in value]
    if axis >= value.ndim or not value.shape[axis]:
        return value
    return np.take(value, np.arange(size), axis, mode="wrap")
