"""Builds models that show how far the rounding measured in its regions can move its outputs.

Each rounded tensor gets a random error of the size that was measured there, and the graph carries that to the outputs.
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
"""The added input: 1 or -1. Whatever is near a tie crosses it in one of the two."""


def can_disturb(measurement: Measurement) -> bool:
    """Labels have no small error, and sequences no arithmetic."""
    return measurement.dtype is not None and not is_discrete(measurement.dtype) and measurement.error.peak > 0


def with_rounding(model: Model, measurements: Iterable[Measurement], boost: int) -> Model:
    """Faint errors are made `boost` times as large, since the real ones may have been unluckier than one draw."""
    by_tensor = {measurement.tensor: measurement for measurement in measurements if can_disturb(measurement)}
    proto = walk.copy(model.proto)
    graph = proto.graph
    graph.input.append(helper.make_tensor_value_info(DIRECTION, TensorProto.FLOAT, []))
    for position in reversed(range(len(graph.node))):
        outputs = graph.node[position].output
        for slot, name in enumerate(outputs):
            if name in by_tensor:
                outputs[slot] = f"{name}#exact"
                nodes = _disturbance(by_tensor[name], outputs[slot], boost, seed=position + boost)
                walk.insert(graph, position + 1, nodes)
    return model.derive(proto)


def with_values(model: Model, values: Values) -> Model:
    """These tensors become inputs, so that the graph goes on from values that were computed elsewhere."""
    proto = walk.copy(model.proto)
    graph = proto.graph
    for node in graph.node:
        for slot, name in enumerate(node.output):
            if name in values:
                node.output[slot] = f"{name}#replaced"
    graph.input.extend(shapes.declare(name, value) for name, value in values.items())
    return model.derive(proto)


def _disturbance(measurement: Measurement, exact: str, boost: int, seed: int) -> list[NodeProto]:
    """exact * (1 + error) + error * scale * uniform(0, 1), with an error of either sign."""
    assert measurement.dtype is not None
    build = Builder(f"{measurement.tensor}#rounding", 0)
    measured = measurement.error.peak
    boosted = min(boost * measured, max(measured, VISIBLE))
    error = build.add("Mul", DIRECTION, _number(build, boosted))
    as_float = build.add("Cast", exact, to=TensorProto.FLOAT)
    scatter = build.add("RandomUniformLike", as_float, high=measurement.error.scale, seed=float(seed))
    offset = build.add("Mul", scatter, error)
    element_type = helper.np_dtype_to_tensor_dtype(measurement.dtype)

    if measurement.dtype.kind != "f":
        limits = np.iinfo(measurement.dtype)
        moved = build.add("Add", as_float, offset)
        nearest = build.add("Floor", build.add("Add", moved, _number(build, 0.5)))
        clipped = build.add("Min", build.add("Max", nearest, _number(build, limits.min)), _number(build, limits.max))
        build.add("Cast", clipped, to=element_type)
        return build.ending_in(measurement.tensor)

    if not measurement.moves_zeros:  # then they were not rounded, and what follows may hang on them
        is_nonzero = build.add("Greater", build.add("Abs", as_float), _number(build, 0))
        offset = build.add("Mul", offset, build.add("Cast", is_nonzero, to=TensorProto.FLOAT))
    # A product keeps the sign of a zero, and so does subtracting a positive zero.
    factor = build.add("Cast", build.add("Add", _number(build, 1), error), to=element_type)
    negated_offset = build.add("Cast", build.add("Sub", _number(build, 0), offset), to=element_type)
    moved = build.add("Sub", build.add("Mul", exact, factor), negated_offset)
    if not measurement.has_negatives:
        build.add("Abs", moved)
    return build.ending_in(measurement.tensor)


def _number(build: Builder, value: float) -> str:
    return build.add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))
