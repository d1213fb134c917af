"""Finds GELU, exact or approximated with tanh, whichever operators it is written with.

    x * (1 + erf(x / sqrt(2))) * 0.5                            ->  Gelu(x)
    x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) * 0.5  ->  FastGelu(x)

Candidate nodes are evaluated in numpy at a few points, and their results are compared with these formulas.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.patterns import editing, formula
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.patterns.spelling import rewrite_to_fusable_form

NAME = "Gelu"
FUSED_INTO = ("Gelu", "FastGelu", "BiasGelu", "GemmFastGelu", "BiasSplitGelu")
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[B,T,4] x) => (float[B,T,4] y) <float root_two = {1.4142135}, float one = {1}, float half = {0.5}>
{
    scaled = Div(x, root_two)
    erf = Erf(scaled)
    gate = Add(erf, one)
    gated = Mul(x, gate)
    gelu = Mul(gated, half)
    y = Neg(gelu)
}
"""
_CUBIC = 0.044715  # the coefficient of x**3 in the tanh approximation
_X = np.linspace(-4, 4, 33)  # the points to compare at; outside this range GELU is almost the same as Relu
_WITH_ERF = np.array([x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in _X])
_WITH_TANH = _X * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + _CUBIC * _X**3))) / 2
_MIN_NODES = 4  # shorter formulas are not evaluated
_MAX_ERROR = 5e-3  # excludes QuickGelu, x * sigmoid(1.702 * x), which is 2e-2 away from GELU
_EXACT_IN_ULPS = 2  # a site this close counts as exact, because its constants are rounded to the model's type


@dataclass(frozen=True)
class Gelu:
    """The input tensor and the kind of GELU that a site was found to compute."""

    source: str
    has_tanh: bool
    error: float = 0
    """The max absolute error of the site against the GELU formula, at the points `_X`."""


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each fused GELU operator, and for each group of nodes that computes a GELU."""
    for node in graph.of_type(*FUSED_INTO):
        is_plain = node.op_type == "Gelu"
        has_tanh = walk.attribute(node, "approximate") == b"tanh"
        yield PatternSite((node,), details=Gelu(node.input[0], has_tanh) if is_plain else None)
    for anchor in graph.of_type("Erf", "Tanh", "Sigmoid"):
        if site := _site_at(graph, anchor):
            yield site


def _site_at(graph: Graph, anchor: NodeProto) -> PatternSite | None:
    """Return the GELU site that contains the Erf, Tanh or Sigmoid node `anchor`, or None if there is none."""
    has_tanh = anchor.op_type != "Erf"  # a Sigmoid can express tanh: 1 + tanh(z) = 2 * sigmoid(2 * z)
    for candidates in formula.around(graph, anchor):
        for candidate in candidates:
            if len(candidate.nodes) < _MIN_NODES:
                continue
            values = map(graph.value, candidate.constants)
            if not all(value is not None and value.size == 1 for value in values):
                continue
            got = candidate(_X)
            if got is None or got.size != _X.size:
                continue
            error = float(np.abs(got.ravel() - (_WITH_TANH if has_tanh else _WITH_ERF)).max())
            if error <= _MAX_ERROR:
                return PatternSite(candidate.nodes, (anchor,), Gelu(candidate.source, has_tanh, error))
    return None


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield the change that rewrites the GELU in the form that ONNX Runtime fuses.

    For a float16 site, also yield a rewrite in float32, which only tests whether the float16 constants are the
    obstacle.
    """
    gelu: Gelu | None = site.details
    dtype = graph.dtype(gelu.source) if gelu else None
    if gelu is None or dtype is None or dtype.kind != "f":
        return
    is_exact = gelu.error <= _EXACT_IN_ULPS * max(np.finfo(dtype).eps, np.finfo(np.float32).eps)
    if gelu.has_tanh:
        write = _write_with_tanh
        usual = "(x * 0.5) * (Tanh((x + Pow(x, 3) * 0.044715) * 0.7978846) + 1)"
    else:
        write = _write_with_erf
        usual = "(x * (Erf(x / 1.4142135) + 1)) * 0.5"
    yield rewrite_to_fusable_form(
        graph, site, partial(write, x=gelu.source, dtype=dtype), usual, is_exact=bool(is_exact)
    )

    def write_in_float32(build: Builder) -> None:
        write(build, build.add("Cast", gelu.source, to=TensorProto.FLOAT), np.dtype(np.float32))
        build.add("Cast", build.nodes[-1].output[0], to=TensorProto.FLOAT16)

    if dtype == np.float16:
        reason = (
            f"The GELU at {site.labels[0]} has float16 constants. "
            "Converted to float32, they differ from the values that ONNX Runtime's fusion expects."
        )
        yield Change("float16 constants", reason, partial(editing.rewrite, site=site, write=write_in_float32))


def _write_with_erf(build: Builder, x: str, dtype: np.dtype[Any]) -> None:
    """Add the nodes of the exact GELU, in the order that ONNX Runtime fuses."""
    erf = build.add("Erf", build.add("Div", x, build.floats(math.sqrt(2), dtype)))
    gated = build.add("Mul", x, build.add("Add", erf, build.floats(1, dtype)))
    build.add("Mul", gated, build.floats(0.5, dtype))


def _write_with_tanh(build: Builder, x: str, dtype: np.dtype[Any]) -> None:
    """Add the nodes of GELU's tanh approximation, in the order that ONNX Runtime fuses."""
    cubic = build.add("Mul", build.add("Pow", x, build.floats(3, dtype)), build.floats(_CUBIC, dtype))
    inner = build.add("Mul", build.add("Add", x, cubic), build.floats(math.sqrt(2 / math.pi), dtype))
    gate = build.add("Add", build.add("Tanh", inner), build.floats(1, dtype))
    build.add("Mul", build.add("Mul", x, build.floats(0.5, dtype)), gate)
