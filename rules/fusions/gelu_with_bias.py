"""Finds a GELU whose input has a constant bias added along the last axis, as after a linear layer.

Gelu(x + bias)  ->  BiasGelu(x, bias)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.patterns import editing
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.rules.fusions import gelu

NAME = "BiasGelu"
FUSED_INTO = ("BiasGelu", "FastGelu")
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[B,T,4] x) => (float[B,T,4] y)
<float[4] bias = {0.5, -1, 2, 0.25}, float root_two = {1.4142135}, float one = {1}, float half = {0.5}>
{
    biased = Add(x, bias)
    scaled = Div(biased, root_two)
    erf = Erf(scaled)
    gate = Add(erf, one)
    gated = Mul(biased, gate)
    gelu = Mul(gated, half)
    y = Neg(gelu)
}
"""


@dataclass(frozen=True)
class _BiasNodes:
    """The parts of a site whose bias is applied by a separate Add or Sub node."""

    add: NodeProto
    bias: str
    activation: PatternSite


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each fused GELU operator with a bias input, and for each GELU that follows a bias addition."""
    for activation in gelu.find(graph):
        first = activation.nodes[0]
        if _takes_bias(first):
            yield activation
            continue
        add = graph.producer(activation.details.source if activation.details else first.input[0])
        casts = []
        if add is not None and add.op_type == "Cast":
            casts.append(add)
            add = graph.producer(add.input[0])
        if add is None or add.op_type not in ("Add", "Sub") or len(graph.variables(add)) != 1:
            continue
        bias = next(name for name in add.input if name in graph.constants)
        is_negated = add.op_type == "Sub" and bias == add.input[0]
        if not is_negated and _runs_along_last_axis(graph, bias):
            nodes = (add, *casts, *activation.nodes)
            yield PatternSite(nodes, (add, *activation.essential), _BiasNodes(add, bias, activation))


def _takes_bias(node: NodeProto) -> bool:
    """Return True if the node is a BiasGelu or FastGelu with a bias input."""
    return node.op_type in FUSED_INTO and len(node.input) > 1


def _runs_along_last_axis(graph: Graph, bias: str) -> bool:
    """Return True if the bias has size 1 on every axis except the last."""
    value = graph.value(bias)
    dims = graph.dims(bias) if value is None else value.shape
    return bool(dims and dims[-1] != 1 and all(size == 1 for size in dims[:-1]))


def is_unfused(site: PatternSite, optimized: Model) -> bool:
    """Return True if the site became a FastGelu without a bias input in the optimized model.

    That happens when the bias is fused into the preceding matrix product instead.
    """
    index = optimized.index
    if site.result not in index.producer:
        return False
    node = index.nodes[index.producer[site.result]]
    return node.op_type == "FastGelu" and not _takes_bias(node)


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield the changes for the site's GELU, and a change that turns the bias into an Add of a 1-D tensor."""
    if not isinstance(site.details, _BiasNodes):
        return
    add, bias = site.details.add, site.details.bias
    yield from gelu.changes(graph, site.details.activation)

    value, dtype = graph.value(bias), graph.dtype(add.output[0])
    if value is None or dtype is None or (value.ndim == 1 and add.op_type == "Add"):
        return
    (x,) = graph.variables(add)
    label = walk.label(add)
    if add.op_type == "Sub":
        reason = f"{label} subtracts the bias, but ONNX Runtime's fusion requires an Add."
        value = -value
    else:
        reason = f"The bias of {label} has {value.ndim} axes, but ONNX Runtime's fusion requires a 1-D bias."
    write = partial(_write_sum, x=x, bias=value.ravel(), dtype=dtype)
    edit = partial(editing.rewrite, site=PatternSite((add,)), write=write)
    yield Change(f"bias of {add.op_type}", reason, edit, f"rewrote {label} as an Add of a 1-D bias")


def _write_sum(build: Builder, x: str, bias: Array, dtype: np.dtype[Any]) -> None:
    build.add("Add", x, build.floats(bias, dtype))
