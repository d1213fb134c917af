"""A convolution and the batch normalization after it, as an operator or as a scale and a shift for each channel.

BatchNormalization(Conv(x, w, b))  ->  Conv(x, w * scale, b * scale + shift)
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.patterns.formula import Formula
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.patterns.spelling import respelling

NAME = "ConvBatchNorm"
FUSED_INTO = ("Conv", "FusedConv", "NhwcFusedConv")
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[B,1,T] x) => (float[B,2,T] y)
<float[2,1,1] w = {2, -3}, float[2] scale = {1, 2}, float[2] bias = {0.5, -1}, float[2] mean = {0.1, 0.2},
 float[2] variance = {0.5, 2}>
{
    features = Conv(x, w)
    normalized = BatchNormalization(features, scale, bias, mean, variance)
    y = Neg(normalized)
}
"""
_BATCH_NORM = "BatchNormalization"
_SCALING, _SHIFTING = ("Mul", "Div"), ("Add", "Sub")
_MAX_STEPS = 6


def find(graph: Graph) -> Iterator[PatternSite]:
    """Each Conv whose channels are then scaled and shifted by stored values."""
    if not graph.of_type(_BATCH_NORM, *_SCALING):
        return
    for conv in graph.of_type("Conv"):
        steps = _steps_after(graph, conv)
        operators = [step.op_type for step in steps]
        if _BATCH_NORM in operators:
            steps = steps[: operators.index(_BATCH_NORM) + 1]
        elif not (_any_per_channel(graph, steps, _SCALING) and _any_per_channel(graph, steps, _SHIFTING)):
            continue
        yield PatternSite((conv, *steps), tuple(step for step in steps if step.op_type != "Identity"))


def _steps_after(graph: Graph, conv: NodeProto) -> list[NodeProto]:
    steps: list[NodeProto] = []
    name = conv.output[0]
    while len(steps) < _MAX_STEPS:
        step = next((node for node in graph.readers(name) if _is_affine(graph, node, name, conv)), None)
        if step is None:
            break
        steps.append(step)
        name = step.output[0]
    return steps


def _is_affine(graph: Graph, node: NodeProto, name: str, conv: NodeProto) -> bool:
    """Whether a node treats each channel of a tensor alike throughout, and linearly."""
    if node.op_type == _BATCH_NORM:
        return node.input[0] == name and not walk.attribute(node, "training_mode")
    if node.op_type not in ("Identity", *_SCALING, *_SHIFTING) or graph.variables(node) != [name]:
        return False
    if node.op_type == "Div" and node.input[0] != name:
        return False
    spatial_axes = len(graph.dims(conv.input[1]) or ()) - 2
    values = [graph.value(operand) for operand in node.input if operand != name]
    return all(value is not None and _is_one_for_each_channel(value, spatial_axes) for value in values)


def _is_one_for_each_channel(value: Array, spatial_axes: int) -> bool:
    return value.size == 1 or (0 < spatial_axes < value.ndim and value.size == value.shape[-spatial_axes - 1])


def _any_per_channel(graph: Graph, steps: list[NodeProto], operators: tuple[str, str]) -> bool:
    values = [graph.value(name) for step in steps if step.op_type in operators for name in step.input]
    return any(value is not None and value.size > 1 for value in values)


def is_left(site: PatternSite, optimized: Model) -> bool:
    """For the blocked layout, a BatchNormalization that was not fused becomes a Conv of its own."""
    return any(node.name.startswith(f"{site.result}_bn_nchwc") for node in optimized.index.nodes)


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Stored weights, and the operator in place of its formula."""
    conv, *steps = site.nodes
    dims, dtype = graph.dims(conv.input[1]), graph.dtype(conv.input[1])
    if not dims or dtype is None or not all(isinstance(size, int) for size in dims):
        return
    sizes = [int(size or 0) for size in dims]
    if conv.input[1] not in graph.constants:
        reason = f"The weight of {walk.label(conv)} is not stored in the file, so nothing can be folded into it."
        yield Change("weight", reason, partial(_store_weight, conv=conv, weight=np.ones(sizes, dtype)))
    if steps[-1].op_type == _BATCH_NORM:
        return
    affine = Formula(graph, tuple(steps), conv.output[0])
    zeros = np.zeros([1, sizes[0], *[1] * (len(sizes) - 2)])
    shift, at_one = affine(zeros), affine(zeros + 1)
    if shift is not None and at_one is not None:
        write = partial(_write, x=conv.output[0], scale=(at_one - shift).ravel(), shift=shift.ravel(), dtype=dtype)
        yield respelling(graph, PatternSite(tuple(steps)), write, "one BatchNormalization")


def _store_weight(proto: ModelProto, conv: NodeProto, weight: Array) -> None:
    name = f"{conv.input[1]}/stored"
    proto.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in walk.all_nodes(proto):
        if node.output == conv.output:
            node.input[1] = name


def _write(build: Builder, x: str, scale: Array, shift: Array, dtype: np.dtype[Any]) -> None:
    mean, variance = np.zeros_like(scale), np.ones_like(scale)
    build.add(_BATCH_NORM, x, *(build.floats(value, dtype) for value in (scale, shift, mean, variance)), epsilon=0.0)
