"""A MatMulNBits with an accuracy_level is far more wrong than rounding its input to 8 bits explains, with and without
optimization. That happens when its scales are not an initializer, or when ONNX Runtime inserts a Cast for float16
scales. The kernel without an accuracy_level is right, but slower.

    MatMulNBits<accuracy_level=4>(x, packed, scales)  ->  MatMulNBits(x, packed, scales)
"""

import math
from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto

from ortcheck.compare.rounding.activations import RoundingLimit, float_type
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model, may_round_its_input
from ortcheck.isolate.minimal import minimal
from ortcheck.results import Stage
from ortcheck.rules import Evidence, Site
from ortcheck.rules.lowerings import attributes_key
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
example (float[4,16] x, float[2] scales) => (float[4,2] y)
<uint8[2,1,8] packed = {17, 250, 3, 96, 141, 78, 200, 35, 119, 164, 9, 231, 60, 182, 47, 213}>
{
    y = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16, accuracy_level=4>(x, packed, scales)
}
"""
_MAX_SAMPLES = 3  # each takes one or two more runs of a model that is usually large
_PACKED, _SCALES = 1, 2  # positions among the node's inputs
_ROWS = 4
_SCALES_MESSAGE = "On random input, each such node is far from its result without an accuracy_level"
_OUTPUTS_MESSAGE = "The outputs are far from those of the same model without an accuracy_level"


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield one site with the nodes that must lose their accuracy_level.

    A model that is right with its shipped options is left to the check of the levels, which sees that difference.
    """
    if model.without_activation_rounding is model or not evidence.samples:
        return
    # Later nodes can hide a wrong layer from the outputs, as a residual connection or an ArgMax does.
    misread = _nodes_that_misread_scales(evidence.runtime, model, evidence.shipped)
    if misread and not misread.isdisjoint(_nodes_that_misread_scales(evidence.runtime, model, UNOPTIMIZED)):
        yield Site(misread, message=_SCALES_MESSAGE)
    else:
        yield from _site_from_outputs(model, evidence)


def _nodes_that_misread_scales(runtime: Runtime, model: Model, options: SessionOptions) -> frozenset[int]:
    """Return the tags of the nodes whose scales are still computed after optimization, and whose kernel is then wrong.

    The saved graph is read, because it has the Casts that ONNX Runtime inserts. Exposing a node's result would not
    work, as a float16 node then gets no Cast.
    """
    saved = runtime.run(model, (), options, save=True).graph
    if saved is None:
        return frozenset()
    is_wrong: dict[tuple[object, ...], bool | None] = {}
    found: set[int] = set()
    for node in filter(may_round_its_input, walk.all_nodes(saved.scopes.proto)):
        is_stored = [saved.scopes.constant(name) is not None for name in node.input]
        if is_stored[_SCALES] or not is_stored[_PACKED]:
            continue
        key = (attributes_key(node), float_type(saved, node), *is_stored)
        if is_wrong.get(key) is None:
            is_wrong[key] = _is_wrong_alone(runtime, saved, node)
        if is_wrong[key]:
            found |= tags.within([node]) or _readers_of(model, node.input[_PACKED])  # a fused node has no tag
    return frozenset(found)


def _readers_of(model: Model, packed: str) -> frozenset[int]:
    """Return the tags of the nodes that have an accuracy_level and the weight `packed`."""
    nodes = filter(may_round_its_input, walk.all_nodes(model.scopes.proto))
    return tags.within(node for node in nodes if node.input[_PACKED] == packed)


def _is_wrong_alone(runtime: Runtime, model: Model, node: NodeProto) -> bool | None:
    """Return True if the node is worse than rounding explains, when it runs alone on a random input and scales.

    None means that the run says nothing about the kernel, as when all weights are zero.
    """
    width, columns, block_size = (walk.attribute(node, name) for name in ("K", "N", "block_size"))
    dtype = float_type(model, node)
    random = np.random.default_rng(0)
    values = {
        node.input[0]: random.standard_normal((_ROWS, width)).astype(dtype),
        node.input[_SCALES]: random.uniform(0.01, 0.02, columns * math.ceil(width / block_size)).astype(dtype),
    }
    stored = {name: tensor for name in node.input if (tensor := model.scopes.constant(name)) and name not in values}

    ir_version = max(model.proto.ir_version, walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS)
    proto = ModelProto(ir_version=ir_version, opset_import=model.proto.opset_import)
    graph = proto.graph
    graph.name = "alone"
    graph.node.append(node)
    graph.node[0].input[:] = [name if name in values or name in stored else "" for name in node.input]
    graph.input.extend(shapes.declare(name, value, value.shape) for name, value in values.items())
    graph.output.add(name=node.output[0])
    for name, tensor in stored.items():
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name

    alone, sample = model.derive(proto), Sample("", values)
    outcome = runtime.run_uncached(alone, [sample])
    if RoundingLimit(runtime, alone, [sample]).far_exceeded_on(outcome):
        return True
    outputs = outcome.outputs(sample)
    return False if outputs and outputs[node.output[0]].any() else None


def _site_from_outputs(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield the fewest nodes that must lose their accuracy_level, if the model's outputs are grossly wrong with it."""
    runtime, samples = evidence.runtime, evidence.given_first[:_MAX_SAMPLES]
    limit = RoundingLimit(runtime, model, samples)
    file = model.source or model
    if not limit.far_exceeded_on(runtime.run(file, samples)):
        return
    sample = limit.far_exceeded_on(runtime.run(file, samples, evidence.shipped))
    if sample is None:
        return

    def is_enough(nodes: list[int]) -> bool:
        proto = walk.copy(model.proto)
        rewrite(proto, Site(frozenset(nodes)))
        return not limit.far_exceeded_on(runtime.run_uncached(model.derive(proto), samples, evidence.shipped))

    candidates = sorted(tags.within(filter(may_round_its_input, walk.all_nodes(model.proto))))
    yield Site(frozenset(minimal(candidates, is_enough)), sample=sample, message=_OUTPUTS_MESSAGE)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Remove the accuracy_level of the site's nodes."""
    for node in walk.all_nodes(proto):
        if tags.of(node) in site.nodes:
            kept = [attribute for attribute in node.attribute if attribute.name != "accuracy_level"]
            node.ClearField("attribute")
            node.attribute.extend(kept)


def describe(model: Model, site: Site) -> str:
    """Tell the user which nodes now compute in full precision."""
    return f"removed the accuracy_level of {site.label(model)}"
