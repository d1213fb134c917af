"""Groups regions so that the tensors which are held at one time fit in memory."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ortcheck.compare.regions import Regions
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

MOST_ELEMENTS = 1 << 28
_MOST_PER_SECOND = 2e9  # elements that one thread can compute; real models stay under half of it


def measure(runtime: Runtime, model: Model, sample: Sample, names: Collection[str], seconds: float) -> dict[str, int]:
    """The elements of each tensor; or nothing, if they fit together. `seconds` is how long the model takes to run."""
    if not names or seconds * _MOST_PER_SECOND < MOST_ELEMENTS:
        return {}
    found = _inferred(model, sample, names)
    if unknown := sorted(set(names) - set(found)):
        seen = runtime.probe_shapes(model, [sample], unknown).get(sample, {})
        found |= {name: math.prod(shape) for name, shape in seen.items()}
    return found if sum(found.values()) > MOST_ELEMENTS else {}


def split(regions: Regions, targets: list[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch, held = list[str](), set[str]()
    for name in targets:
        batch.append(name)
        held |= regions.needs([name]) if sizes else set()
        if sum(sizes.get(other, 0) for other in held) > MOST_ELEMENTS:
            yield batch
            batch, held = [], set()
    yield from [batch] if batch else []


def _inferred(model: Model, sample: Sample, names: Collection[str]) -> dict[str, int]:
    """What is known without a run, once the inputs have the sample's sizes."""
    proto = walk.copy(model.proto)
    proto.graph.ClearField("value_info")
    for declared in proto.graph.input:
        if isinstance(value := sample.values.get(declared.name), np.ndarray):
            declared.CopyFrom(shapes.declare(declared.name, value, value.shape))
    types = shapes.infer(proto)
    found = {name: shapes.dims(types.get(name)) for name in names}
    fixed = {name: [dim for dim in dims if isinstance(dim, int)] for name, dims in found.items() if dims is not None}
    return {name: math.prod(dims) for name, dims in fixed.items() if dims == found[name]}
