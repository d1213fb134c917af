"""Groups regions so that the tensors which are held at one time fit in memory."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ortcheck.compare.regions.split import Regions
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

MAX_ELEMENTS = 1 << 28
_MAX_PER_SECOND = 2e9  # elements that one thread can compute; real models stay under half of it


def sizes_if_too_large(
    runtime: Runtime, model: Model, sample: Sample, names: Collection[str], seconds: float
) -> dict[str, int]:
    """The elements of each tensor; or nothing, if they fit together. `seconds` is how long the model takes to run."""
    if not names or seconds * _MAX_PER_SECOND < MAX_ELEMENTS:
        return {}
    sizes = _inferred_sizes(model, sample, names)
    if unknown := sorted(set(names) - set(sizes)):
        for name, shape in runtime.probe_shapes(model, [sample], unknown).get(sample, {}).items():
            sizes[name] = math.prod(shape)
    return sizes if sum(sizes.values()) > MAX_ELEMENTS else {}


def split(regions: Regions, targets: list[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The targets in batches. Without `sizes` they are one batch."""
    batch: list[str] = []
    held: set[str] = set()
    for target in targets:
        batch.append(target)
        if sizes:
            held |= regions.needs([target])
        if sum(sizes.get(name, 0) for name in held) > MAX_ELEMENTS:
            yield batch
            batch, held = [], set()
    if batch:
        yield batch


def _inferred_sizes(model: Model, sample: Sample, names: Collection[str]) -> dict[str, int]:
    """What is known without a run, once the inputs have the sample's sizes."""
    proto = walk.copy(model.proto)
    proto.graph.ClearField("value_info")
    for declared in proto.graph.input:
        value = sample.values.get(declared.name)
        if isinstance(value, np.ndarray):
            declared.CopyFrom(shapes.declare(declared.name, value, value.shape))
    types = shapes.infer(proto)
    sizes = {}
    for name in names:
        dims = shapes.dims(types.get(name))
        fixed = [dim for dim in dims or () if isinstance(dim, int)]
        if fixed == dims:
            sizes[name] = math.prod(fixed)
    return sizes
