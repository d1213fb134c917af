"""Attention: a softmax of products of two activations, which then weighs a third.

Softmax(q @ k * scale + mask) @ v  ->  Attention(...)
"""

from collections.abc import Iterable, Iterator

from onnx import NodeProto

from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import PatternSite

NAME = "Attention"
FUSED_INTO = """Attention MultiHeadAttention GroupQueryAttention QAttention PackedAttention PackedMultiHeadAttention
    DecoderAttention DecoderMaskedSelfAttention DecoderMaskedMultiHeadAttention LongformerAttention SparseAttention
    PagedAttention""".split()
EXAMPLE = """
<ir_version: 10, opset_import: ["": 23]>
example (float[B,2,T,4] q, float[B,2,T,4] k, float[B,2,T,4] v) => (float[B,2,T,4] y) { y = Attention(q, k, v) }
"""
ADVICE = "A session matches only a few exact spellings of attention; the offline optimizer knows more."

_PRODUCTS = ("MatMul", "Einsum", "FusedMatMul", "MatMulInteger", "QLinearMatMul")
_IN_BETWEEN = """Add Sub Mul Div Where Max Min Clip Tanh Cast Identity Dropout Reshape Flatten Transpose Squeeze
    Unsqueeze QuantizeLinear DequantizeLinear DynamicQuantizeLinear""".split()
_FARTHEST = 10  # nodes between a product and the softmax


def find(graph: Graph) -> Iterator[PatternSite]:
    """Each operator that the file has already, and each softmax between two products of activations."""
    yield from (PatternSite((node,)) for node in graph.of_type(*FUSED_INTO))
    for softmax in graph.of_type("Softmax", "BiasSoftmax"):
        scores = _product_among(graph, graph.before(softmax.input[0], _IN_BETWEEN, _FARTHEST))
        weighted = _product_among(graph, graph.after(softmax.output[0], _IN_BETWEEN, _FARTHEST))
        if scores and weighted:
            yield PatternSite((scores, softmax, weighted), (softmax,))


def _product_among(graph: Graph, nodes: Iterable[NodeProto]) -> NodeProto | None:
    return next((node for node in nodes if node.op_type in _PRODUCTS and len(graph.variables(node)) > 1), None)
