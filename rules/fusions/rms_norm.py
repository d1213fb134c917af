"""Finds root mean square normalization, as in Llama and T5, whichever operators it is written with.

x / sqrt(mean(x * x) + epsilon) * scale  ->  SimplifiedLayerNormalization(x, scale)
"""

from collections.abc import Iterator

from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.rules.fusions import _normalization

NAME = "RMSNorm"
FUSED_INTO = ("RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[B,T,4] x) => (float[B,T,4] y)
<float two = {2}, float eps = {1e-6}, float[4] scale = {1, 2, 0.5, -1}>
{
    square = Pow(x, two)
    power = ReduceMean<axes=[-1]>(square)
    safe = Add(power, eps)
    root = Sqrt(safe)
    unit = Div(x, root)
    normalized = Mul(unit, scale)
    y = Neg(normalized)
}
"""


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each fused RMSNorm operator, and for each group of nodes that computes an RMSNorm."""
    yield from (PatternSite((node,)) for node in graph.of_type(*FUSED_INTO))
    yield from _normalization.sites(graph, centred=False)


def changes(graph: Graph, site: PatternSite) -> Iterator[Change]:
    """Yield the change that rewrites the RMSNorm in the form that ONNX Runtime fuses, over the last axes."""
    return _normalization.changes(graph, site, "x / Sqrt(ReduceMean(Pow(x, 2)) + eps) * scale")
