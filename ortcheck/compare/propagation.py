"""Builds a model that shows how far the rounding measured in its regions can move its outputs.

Each rounded tensor gets a random error of the size that was measured there, and the graph carries that to the outputs.
"""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortcheck.compare.difference import VISIBLE, is_discrete
from ortcheck.compare.measurement import Measurement
from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model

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


def _disturbance(measurement: Measurement, exact: str, boost: int, seed: int) -> list[NodeProto]:
    """exact * (1 + error) + error * scale * uniform(0, 1), with an error of either sign."""
    assert measurement.dtype is not None
    build = Builder(f"{measurement.tensor}#rounding", 0)
    add = build.add

    def number(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    measured = measurement.error.peak
    error = add("Mul", DIRECTION, number(min(boost * measured, max(measured, VISIBLE))))
    values = add("Cast", exact, to=TensorProto.FLOAT)
    scatter = add("RandomUniformLike", values, high=measurement.error.scale, seed=float(seed))
    element = helper.np_dtype_to_tensor_dtype(measurement.dtype)
    if measurement.dtype.kind == "f":
        # An exact zero was not rounded, and what follows may hang on it.
        is_nonzero = add("Cast", add("Greater", add("Abs", values), number(0)), to=TensorProto.FLOAT)
        offset = add("Mul", add("Mul", scatter, is_nonzero), error)
        factor = add("Add", number(1), error)
        # A product keeps the sign of a zero, and so does subtracting a positive zero.
        negated = add("Sub", number(0), offset)
        scaled = add("Mul", exact, add("Cast", factor, to=element))
        moved = add("Sub", scaled, add("Cast", negated, to=element))
        if not measurement.has_negatives:
            add("Abs", moved)
    else:
        limits = np.iinfo(measurement.dtype)
        moved = add("Add", values, add("Mul", scatter, error))
        nearest = add("Floor", add("Add", moved, number(0.5)))
        add("Cast", add("Min", add("Max", nearest, number(limits.min)), number(limits.max)), to=element)
    return build.ending_in(measurement.tensor)
