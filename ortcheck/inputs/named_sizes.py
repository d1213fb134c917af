"""The sizes that the user names with `--dim` and `--shape`. A pass must cover each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcheck.config.settings import Settings
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample, Values

InputAxis = tuple[str, int]
"""The name of an input, and one of its axes."""


@dataclass(frozen=True)
class NamedSize:
    """One size of a `--dim`, or the shape of a `--shape`."""

    option: str
    """As the user typed it, such as `--dim batch=8`."""
    by_name: Mapping[str, int]
    """The size of each named axis."""
    by_place: Mapping[InputAxis, int]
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

    def resize(self, samples: Sequence[Sample], model: Model) -> list[Sample]:
        """Make samples of this size from some of one shape, by joining, repeating or cutting off their values.

        Other axes may be tied to the named ones under other names. So in the second sample, each axis that was as long
        as a named one stays so. In the third, a longer one in the same position also keeps its lead, as a decoder's
        mask does.
        """
        first = samples[0].values
        old = {(name, axis): size for name in first for axis, size in enumerate(_shape(first[name]))}
        changes = [(place[1], old[place], size) for place, size in self.by_place.items() if place in old]
        equal, longer = {}, {}
        for place, size in old.items():
            if place not in self.by_place and _is_dynamic(model, place):
                nearest_first = sorted(changes, key=lambda change: change[0] != place[1])
                if tied := [new for _, before, new in nearest_first if before == size]:
                    equal[place] = tied[0]
                elif ahead := [
                    size - before + new for axis, before, new in changes if axis == place[1] and before < size
                ]:
                    longer[place] = ahead[0]

        variants = [dict(self.by_place), {**equal, **self.by_place}, {**longer, **equal, **self.by_place}]
        distinct = [sizes for i, sizes in enumerate(variants) if sizes not in variants[:i]]
        return [Sample(self.option, _resized(samples, sizes)) for sizes in distinct]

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


def _places(model: Model, settings: Settings, sizes: Mapping[str, int]) -> dict[InputAxis, int]:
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


def _is_dynamic(model: Model, place: InputAxis) -> bool:
    name, axis = place
    dims = _dims(model, name) if name in model.index.inputs else []
    return axis < len(dims) and not isinstance(dims[axis], int)


def _resized(samples: Sequence[Sample], sizes: Mapping[InputAxis, int]) -> Values:
    values = dict(samples[0].values)
    joined = set()
    for (name, axis), size in sizes.items():
        if name not in values:
            continue
        # Rows from several samples can show that a model mixes its rows, which copies of one cannot.
        if name not in joined and isinstance(values[name], np.ndarray) and axis < values[name].ndim:
            values[name] = np.concatenate([sample.values[name] for sample in samples], axis)
        joined.add(name)
        values[name] = _repeated(values[name], axis, size)
    return values


def _repeated(value: Any, axis: int, size: int) -> Any:
    if isinstance(value, list):
        return [_repeated(item, axis, size) for item in value]
    if axis >= value.ndim or not value.shape[axis]:
        return value
    return np.take(value, np.arange(size), axis, mode="wrap")


def by_shape(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group samples that have the same shapes. The result does not depend on their order."""
    groups: dict[tuple[tuple[str, tuple[int, ...]], ...], list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: sample.name):
        key = tuple(sorted((name, _shape(value)) for name, value in sample.values.items()))
        groups.setdefault(key, []).append(sample)
    return [groups[key] for key in sorted(groups)]
