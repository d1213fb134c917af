"""Takes a fingerprint, a small fixed selection of values, of every float tensor in a run.

Fingerprints show which tensors of two models are equal, whatever their names. Gather nodes added to the model pick the
values, so no more memory is needed than for a normal run.
"""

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

_VALUES = 128  # per tensor; more values tell tensors apart better, but are slower to compare
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_HUGE = 1e30  # replaces infinity and NaN, so that distances stay finite


@dataclass(frozen=True)
class Fingerprint:
    """A tensor's shape, type and a few of its values. Tensors of the same size are sampled at the same indices."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    values: Array

    @property
    def is_flat(self) -> bool:
        """True if there are several values and all are equal, as with zeros, so that they identify no tensor."""
        return self.values.size > 1 and bool(np.all(self.values == self.values[0]))


Fingerprints = dict[str, Fingerprint]


def take(runtime: Runtime, model: Model, sample: Sample) -> Fingerprints:
    """Run `model` on `sample`, and return the fingerprints of the main graph's input-dependent float tensors.

    The result is in execution order. It is empty if the sample does not run.
    """
    index = model.index
    computed = walk.outputs_of(index.nodes[i] for i in index.working)
    names = [name for name in computed if name in index.value_dependent and may_be_float(model, name)]
    shapes = runtime.probe_shapes(model, [sample], names).get(sample, {})
    sizes = {}
    for name, shape in shapes.items():
        if size := math.prod(shape):
            sizes[name] = size
    picked = runtime.run_uncached(_with_fingerprint_outputs(model, sizes), [sample]).outputs(sample) if sizes else None

    found = {}
    for name in names:
        values = (picked or {}).get(_picked_name(name))
        if values is not None and values.dtype.kind == "f":
            finite = np.nan_to_num(values.astype(np.float64), nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
            found[name] = Fingerprint(shapes[name], values.dtype, finite)
    return found


def distances(one: Array, others: Array) -> Array:
    """Return the mean relative difference between the values `one` and each row of `others`.

    It is 0 for equal values and about 0.7 for unrelated ones. Every element has the same weight, so that the huge
    values of a mask do not make all attention scores look the same.
    """
    magnitudes = np.abs(one) + np.abs(others)
    return np.asarray(np.mean(np.abs(one - others) / np.where(magnitudes > 0, magnitudes, 1), axis=1))


def may_be_float(model: Model, name: str) -> bool:
    """Return True if the tensor is a float tensor, or if its type is unknown and it is probably not a sequence.

    onnx infers no types downstream of a contrib operator.
    """
    known = model.types.get(name)
    if known is None or known.WhichOneof("value") is None:
        return not model.index.nodes[model.index.producer[name]].op_type.endswith(("Sequence", "Construct", "Insert"))
    return known.tensor_type.elem_type in _FLOATS


def _picked_name(name: str) -> str:
    """Return the name of the added output that holds a tensor's fingerprint values."""
    return f"{name}#picked"


def _with_fingerprint_outputs(model: Model, sizes: dict[str, int]) -> Model:
    """Return a copy of `model` whose outputs are the fingerprint values of the tensors in `sizes`.

    `sizes` maps each tensor's name to its number of elements.
    """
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
        graph.node.append(helper.make_node("Gather", [f"{name}#flat", f"#places_in_{size}"], [_picked_name(name)]))
        graph.output.append(ValueInfoProto(name=_picked_name(name)))
    return model.derive(proto)
