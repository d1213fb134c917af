"""Finds a Conv followed by a batch normalization, which ONNX Runtime can fold into the Conv's weights.

    BatchNormalization(Conv(x, w, b))  ->  Conv(x, w * scale, b * scale + shift)

The normalization may be the operator, or separate nodes that scale and shift each channel by constants.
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
from ortcheck.patterns.spelling import rewrite_to_fusable_form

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
_MAX_AFFINE_NODES = 6  # how many nodes after a Conv are searched for the scale and the shift


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each Conv that is followed by BatchNormalization, or by a per-channel scale and shift."""
    if not graph.of_type(_BATCH_NORM, *_SCALING):
        return
    for conv in graph.of_type("Conv"):
        affine_nodes = _affine_nodes_after(graph, conv)
        operators = [node.op_type for node in affine_nodes]
        if _BATCH_NORM in operators:
            affine_nodes = affine_nodes[: operators.index(_BATCH_NORM) + 1]
        elif not (_any_per_channel(graph, affine_nodes, _SCALING) and _any_per_channel(graph, affine_nodes, _SHIFTING)):
            continue
        essential = tuple(node for node in affine_nodes if node.op_type != "Identity")
        yield PatternSite((conv, *affine_nodes), essential)


def _affine_nodes_after(graph: Graph, conv: NodeProto) -> list[NodeProto]:
    """Return the chain of nodes after the Conv that each scale or shift its channels, or pass them on unchanged."""
    affine_nodes: list[NodeProto] = []
    name = conv.output[0]
    while len(affine_nodes) < _MAX_AFFINE_NODES:
        affine_node = next((node for node in graph.readers(name) if _is_affine(graph, node, name, conv)), None)
        if affine_node is None:
            break
        affine_nodes.append(affine_node)
        name = affine_node.output[0]
    return affine_nodes


def _is_affine(graph: Graph, node: NodeProto, name: str, conv: NodeProto) -> bool:
    """Return True if `node` applies a fixed scale or shift, or the identity, to each channel of the tensor `name`."""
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
    """Return True if `value` is a single number, or broadcasts as one number per channel of a Conv's output."""
    return value.size == 1 or (0 < spatial_axes < value.ndim and value.size == value.shape[-spatial_axes - 1])


def _any_per_channel(graph: Graph, nodes: list[NodeProto], operators: tuple[str, str]) -> bool:
    """Return True if a node with one of the given operators has a constant operand of more than one element."""
    values: list[Array | None] = []
    for node in nodes:
        if node.op_type in operators:
            values.extend(graph.value(name) for name in node.input)
    return any(value is not None and value.size > 1 for value in values)


def is_unfused(site: PatternSite, optimized: Model) -> bool:
    """Return True if the site's BatchNormalization became a separate Conv in the optimized model.

    The NCHWc layout optimizer does that to an unfused BatchNormalization, so the original node is gone without a
    fusion.
    """
    return any(node.name.startswith(f"{site.result}_bn_nchwc") for node in optimized.index.nodes)


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield the changes that may let the site fuse: a constant Conv weight, and a real BatchNormalization node.

    The constant weight is made up, so that change only tests the reason. The BatchNormalization replaces separate scale
    and shift nodes.
    """
    conv, *affine_nodes = site.nodes
    dims, dtype = graph.dims(conv.input[1]), graph.dtype(conv.input[1])
    if not dims or dtype is None or not all(isinstance(size, int) for size in dims):
        return
    sizes = [int(size or 0) for size in dims]
    if conv.input[1] not in graph.constants:
        reason = f"The weight of {walk.label(conv)} is not a constant, so nothing can be folded into it."
        yield Change("weight", reason, partial(_store_weight, conv=conv, weight=np.ones(sizes, dtype)))
    if affine_nodes[-1].op_type == _BATCH_NORM:
        return
    # An affine function is determined by its values at 0 and at 1.
    affine = Formula(graph, tuple(affine_nodes), conv.output[0])
    zeros = np.zeros([1, sizes[0], *[1] * (len(sizes) - 2)])
    shift, at_one = affine(zeros), affine(zeros + 1)
    if shift is not None and at_one is not None:
        write = partial(_write, x=conv.output[0], scale=(at_one - shift).ravel(), shift=shift.ravel(), dtype=dtype)
        yield rewrite_to_fusable_form(graph, PatternSite(tuple(affine_nodes)), write, "one BatchNormalization")


def _store_weight(proto: ModelProto, conv: NodeProto, weight: Array) -> None:
    """Add `weight` as an initializer, and make the Conv read it in place of its computed weight."""
    name = f"{conv.input[1]}/stored"
    proto.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in walk.all_nodes(proto):
        if node.output == conv.output:
            node.input[1] = name


def _write(build: Builder, x: str, scale: Array, shift: Array, dtype: np.dtype[Any]) -> None:
    """Add a BatchNormalization node that computes `x * scale + shift`."""
    mean, variance = np.zeros_like(scale), np.ones_like(scale)
    build.add(_BATCH_NORM, x, *(build.floats(value, dtype) for value in (scale, shift, mean, variance)), epsilon=0.0)
