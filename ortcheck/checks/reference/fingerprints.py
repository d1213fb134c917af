"""Takes a few values from every float tensor of a run. The model picks them itself, so no whole tensor is kept."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.probes import freeing_order
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_VALUES = 128
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_HUGE = 1e30  # stands for infinity and NaN


@dataclass(frozen=True)
class Fingerprint:
    """Tensors of one shape give their values at the same places."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    values: Array

    @property
    def is_flat(self) -> bool:
        """One value throughout, such as zeros, tells no tensor from another."""
        return self.values.size > 1 and bool(np.all(self.values == self.values[0]))


Fingerprints = dict[str, Fingerprint]


def take(runtime: Runtime, model: Model, sample: Sample) -> Fingerprints:
    """Of the computed tensors of the main graph, in running order. Empty if the sample does not run."""
    index = model.index
    computed = walk.outputs_of(index.nodes[i] for i in index.working)
    names = [name for name in computed if name in index.value_dependent and may_be_float(model, name)]
    shapes = runtime.probe_shapes(model, [sample], names).get(sample, {})
    sizes = {name: size for name, shape in shapes.items() if (size := math.prod(shape))}
    picked = runtime.run_afresh(_picking(model, sizes), [sample]).outputs(sample) if sizes else None

    found = {}
    for name in names:
        values = (picked or {}).get(_picked(name))
        if values is not None and values.dtype.kind == "f":
            finite = np.nan_to_num(values.astype(np.float64), nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
            found[name] = Fingerprint(shapes[name], values.dtype, finite)
    return found


def distances(one: Array, others: Array) -> Array:
    """From one fingerprint's values to each row of `others`: 0 if equal, and about 0.7 if unrelated.

    Each value counts alike, so that the huge ones of a mask do not make all attention scores look the same.
    """
    magnitudes = np.abs(one) + np.abs(others)
    return np.asarray(np.mean(np.abs(one - others) / np.where(magnitudes > 0, magnitudes, 1), axis=1))


def may_be_float(model: Model, name: str) -> bool:
    """onnx infers no types from the runtime's own operators on."""
    known = model.types.get(name)
    if known is None or known.WhichOneof("value") is None:
        return not model.index.nodes[model.index.producer[name]].op_type.endswith(("Sequence", "Construct", "Insert"))
    return known.tensor_type.elem_type in _FLOATS


def _picked(name: str) -> str:
    return f"{name}#picked"


def _picking(model: Model, sizes: dict[str, int]) -> Model:
    proto = walk.copy(model.proto)
    proto.ir_version = max(proto.ir_version, walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS)
    graph = proto.graph
    graph.ClearField("output")
    graph.ClearField("value_info")
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), "#flat"))
    for size in set(sizes.values()):
        places = np.arange(size) if size <= _VALUES else np.random.default_rng(0).integers(size, size=_VALUES)
        graph.initializer.append(numpy_helper.from_array(places.astype(np.int64), f"#places_in_{size}"))
    for name in freeing_order(model, sizes):
        size = sizes[name]
        graph.node.append(helper.make_node("Reshape", [name, "#flat"], [f"{name}#flat"]))
        graph.node.append(helper.make_node("Gather", [f"{name}#flat", f"#places_in_{size}"], [_picked(name)]))
        graph.output.append(ValueInfoProto(name=_picked(name)))
    return model.derive(proto)
