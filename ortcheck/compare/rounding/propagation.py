"""Builds models that show how the rounding errors measured in graph regions propagate to the outputs.

Each region's result gets a random error of the size that was measured there, and the rest of the graph carries that
error to the outputs.
"""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortcheck.compare.metrics.difference import VISIBLE, is_discrete
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.graph import shapes, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Values

DIRECTION = "#direction"
"""The name of an added input, 1 or -1, that sets the errors' sign. A value near a tie crosses it with one of them."""
_FIRST_WITHOUT_RANDOM_KERNEL = 22  # ONNX Runtime has no RandomUniformLike for this opset, so a stored table is repeated
_TABLE_SIZE = 1021  # a prime, so that the rows of a tensor get different numbers


def can_disturb(measurement: Measurement) -> bool:
    """Return True if a region has a numeric error that can be imitated. Labels, sequences and maps do not."""
    return measurement.dtype is not None and not is_discrete(measurement.dtype) and measurement.error.peak > 0


def with_rounding(model: Model, measurements: Iterable[Measurement], boost: int) -> Model:
    """Return a copy of the model that adds a random error of the measured size to each measured tensor.

    Errors below `VISIBLE` are multiplied by `boost`, up to that level, since the real errors may have combined less
    favourably than one random draw. The copy has the extra input `DIRECTION`.
    """
    by_tensor = {measurement.tensor: measurement for measurement in measurements if can_disturb(measurement)}
    proto = walk.copy(model.proto)
    graph = proto.graph
    graph.input.append(helper.make_tensor_value_info(DIRECTION, TensorProto.FLOAT, []))
    for position in reversed(range(len(graph.node))):
        outputs = graph.node[position].output
        for slot, name in enumerate(outputs):
            if name in by_tensor:
                outputs[slot] = f"{name}#exact"
                nodes = _disturbance(by_tensor[name], outputs[slot], boost, position + boost, walk.opset(proto))
                walk.insert(graph, position + 1, nodes)
    return model.derive(proto)


def with_values(model: Model, values: Values) -> Model:
    """Return a copy of the model in which the tensors named in `values` are graph inputs, so that they can be fed."""
    proto = walk.copy(model.proto)
    graph = proto.graph
    for node in graph.node:
        for slot, name in enumerate(node.output):
            if name in values:
                node.output[slot] = f"{name}#replaced"
    graph.input.extend(shapes.declare(name, value) for name, value in values.items())
    return model.derive(proto)


def _disturbance(measurement: Measurement, exact: str, boost: int, seed: int, opset: int) -> list[NodeProto]:
    """Return nodes that compute the measured tensor from its `exact` value with a random error added.

    For floats the formula is `exact * (1 + error) + error * scale * uniform(0, 1)`, where `error` has the sign of
    `DIRECTION`. Integers get only the second term, and are rounded and clipped to their type.
    """
    assert measurement.dtype is not None
    build = Builder(f"{measurement.tensor}#rounding", opset)
    measured = measurement.error.peak
    boosted = min(boost * measured, max(measured, VISIBLE))
    error = build.add("Mul", DIRECTION, _number(build, boosted))
    as_float = build.add("Cast", exact, to=TensorProto.FLOAT)
    scatter = _uniform_like(build, as_float, measurement.error.scale, seed)
    offset = build.add("Mul", scatter, error)
    element_type = helper.np_dtype_to_tensor_dtype(measurement.dtype)

    if measurement.dtype.kind != "f":
        limits = np.iinfo(measurement.dtype)
        moved = build.add("Add", as_float, offset)
        nearest = build.add("Floor", build.add("Add", moved, _number(build, 0.5)))
        clipped = build.add("Min", build.add("Max", nearest, _number(build, limits.min)), _number(build, limits.max))
        build.add("Cast", clipped, to=element_type)
        return build.ending_in(measurement.tensor)

    if not measurement.moves_zeros:  # the candidate kept exact zeros, and later nodes may depend on that
        is_nonzero = build.add("Greater", build.add("Abs", as_float), _number(build, 0))
        offset = build.add("Mul", offset, build.add("Cast", is_nonzero, to=TensorProto.FLOAT))
    # A product keeps the sign of a zero, and so does subtracting a positive zero.
    factor = build.add("Cast", build.add("Add", _number(build, 1), error), to=element_type)
    negated_offset = build.add("Cast", build.add("Sub", _number(build, 0), offset), to=element_type)
    moved = build.add("Sub", build.add("Mul", exact, factor), negated_offset)
    if not measurement.has_negatives:  # the injected error must not make such a tensor negative
        build.add("Abs", moved)
    return build.ending_in(measurement.tensor)


def _uniform_like(build: Builder, source: str, high: float, seed: int) -> str:
    """Add nodes that give random numbers from 0 to `high` in the shape of `source`, and return their output."""
    if build.opset < _FIRST_WITHOUT_RANDOM_KERNEL:
        return build.add("RandomUniformLike", source, high=high, seed=float(seed))
    table = build.floats(np.random.default_rng(seed).uniform(0, high, _TABLE_SIZE), np.dtype(np.float32))
    places = build.add("Range", build.ints(0), build.add("Size", source), build.ints(1))
    numbers = build.add("Gather", table, build.add("Mod", places, build.ints(_TABLE_SIZE)))
    return build.add("Reshape", numbers, build.add("Shape", source), allowzero=1)


def _number(build: Builder, value: float) -> str:
    return build.add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))
