"""Finds layer normalization over one axis or the last few axes, whichever operators it is written with.

(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias  ->  LayerNormalization(x, scale, bias)
"""

from collections.abc import Iterator

from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.rules.fusions import _normalization

NAME = "LayerNorm"
FUSED_INTO = ("LayerNormalization", "SkipLayerNormalization", "EmbedLayerNormalization", "QEmbedLayerNormalization")
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[B,T,4] x) => (float[B,T,4] y)
<float two = {2}, float eps = {1e-5}, float[4] scale = {1, 2, 0.5, -1}, float[4] bias = {0.5, -1, 2, 0.25}>
{
    mean = ReduceMean<axes=[-1]>(x)
    centred = Sub(x, mean)
    square = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(square)
    safe = Add(variance, eps)
    deviation = Sqrt(safe)
    unit = Div(centred, deviation)
    scaled = Mul(unit, scale)
    normalized = Add(scaled, bias)
    y = Neg(normalized)
}
"""
_USUAL = "d / Sqrt(ReduceMean(Pow(d, 2)) + eps) * scale + bias, with d = x - ReduceMean(x)"


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each fused LayerNorm operator, and for each group of nodes that computes a LayerNorm."""
    yield from (PatternSite((node,)) for node in graph.of_type(*FUSED_INTO))
    yield from _normalization.sites(graph, centred=True)


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield the change that rewrites the LayerNorm in the form that ONNX Runtime fuses, over the last axes."""
    return _normalization.changes(graph, site, _USUAL)
