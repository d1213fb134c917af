"""Groups graph regions into batches, so that the tensors needed for each batch fit in memory."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ortcheck.compare.regions.split import Regions
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

MAX_ELEMENTS = 1 << 28
"""The number of tensor elements at which a batch is closed: 1 GiB of float32."""
# An upper bound on the elements that one thread computes per second; real models stay under half of it. It shows from
# the run time alone that a fast model's tensors fit, without measuring them.
_MAX_PER_SECOND = 2e9


def sizes_if_too_large(
    runtime: Runtime, model: Model, sample: Sample, names: Collection[str], seconds: float
) -> dict[str, int]:
    """Return the element count of each named tensor if they do not all fit in memory, or an empty dict if they do.

    `seconds` is the time that one run of the model takes.
    """
    if not names or seconds * _MAX_PER_SECOND < MAX_ELEMENTS:
        return {}
    sizes = _inferred_sizes(model, sample, names)
    if unknown := sorted(set(names) - set(sizes)):
        for name, shape in runtime.probe_shapes(model, [sample], unknown).get(sample, {}).items():
            sizes[name] = math.prod(shape)
    return sizes if sum(sizes.values()) > MAX_ELEMENTS else {}


def split(regions: Regions, targets: list[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Yield the `targets` in batches of about `MAX_ELEMENTS` needed elements, or as one batch if `sizes` is empty."""
    batch: list[str] = []
    needed: set[str] = set()
    for target in targets:
        batch.append(target)
        if sizes:
            needed |= regions.needs([target])
        if sum(sizes.get(name, 0) for name in needed) > MAX_ELEMENTS:
            yield batch
            batch, needed = [], set()
    if batch:
        yield batch


def _inferred_sizes(model: Model, sample: Sample, names: Collection[str]) -> dict[str, int]:
    """Return the element counts that shape inference finds for the named tensors, given the sample's input shapes."""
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
