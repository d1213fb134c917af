"""Replaces constants that a model computes with initializers, as constant folding would."""

from collections.abc import Collection
from itertools import chain

import numpy as np
from onnx import NodeProto, numpy_helper

from ortcheck.graph import cut, walk, weights
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


def readers_of_computed_constants(model: Model, operators: Collection[str]) -> list[NodeProto]:
    """Return the nodes of the given operator types that read a constant which other nodes compute."""
    model = _flat(model)
    nodes = (model.index.nodes[i] for i in model.index.working)
    return [node for node in nodes if node.op_type in operators and _computed_constants(model, node)]


def folded(runtime: Runtime, model: Model, sample: Sample, operators: Collection[str]) -> Model | None:
    """Return a copy of the model in which the computed constants that the given operator types read are initializers.

    The result is None if there is no such constant, or if none of their values could be read.
    """
    model = _flat(model)
    readers = readers_of_computed_constants(model, operators)
    constants = chain.from_iterable(_computed_constants(model, node) for node in readers)
    names = list(dict.fromkeys(constants))
    values = runtime.probe(model, [sample], names).get(sample, {}) if names else {}
    arrays = {name: values[name] for name in names if isinstance(values.get(name), np.ndarray)}
    if not arrays:
        return None
    proto = walk.copy(model.proto)
    for node in proto.graph.node:
        node.output[:] = [f"{name}#folded" if name in arrays else name for name in node.output]
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in arrays.items())
    proto.ir_version = max(proto.ir_version, walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS)
    weights.set_large_aside(proto, model.folder)
    return cut.without_unused(model.derive(proto))


def _flat(model: Model) -> Model:
    """Return the model with its functions inlined, since the inputs of a node in a function depend on the call."""
    return model.inlined if model.proto.functions else model


def _computed_constants(model: Model, node: NodeProto) -> list[str]:
    """Return the node's inputs that are constant but computed by other nodes.

    The result of a DequantizeLinear is left out: ONNX Runtime does not fold it, and folding it would undo the
    quantization.
    """
    index = model.index
    computed = [name for name in node.input if name in index.constant and name in index.producer]
    return [
        name for name in computed if index.nodes[index.producer[name]].op_type not in ("Constant", "DequantizeLinear")
    ]
