"""Finds attention: a Softmax between two matrix products whose operands are activations rather than weights.

    Softmax(q @ k * scale + mask) @ v  ->  Attention(...)

Sites are only counted. This pattern offers no rewrite.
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
ADVICE = (
    "An ONNX Runtime session fuses attention only if it is written in one of a few exact forms. "
    "The offline transformer optimizer recognizes more forms."
)

_PRODUCTS = ("MatMul", "Einsum", "FusedMatMul", "MatMulInteger", "QLinearMatMul")
_IN_BETWEEN = """Add Sub Mul Div Where Max Min Clip Tanh Cast Identity Dropout Reshape Flatten Transpose Squeeze
    Unsqueeze QuantizeLinear DequantizeLinear DynamicQuantizeLinear""".split()
_MAX_DISTANCE = 10  # how many nodes to search on each side of the Softmax for a matrix product


def find(graph: Graph) -> Iterator[PatternSite]:
    """Yield a site for each fused attention operator, and for each Softmax between two products of activations."""
    yield from (PatternSite((node,)) for node in graph.of_type(*FUSED_INTO))
    for softmax in graph.of_type("Softmax", "BiasSoftmax"):
        scores = _product_among(graph, graph.before(softmax.input[0], _IN_BETWEEN, _MAX_DISTANCE))
        weighted = _product_among(graph, graph.after(softmax.output[0], _IN_BETWEEN, _MAX_DISTANCE))
        if scores and weighted:
            yield PatternSite((scores, softmax, weighted), (softmax,))


def _product_among(graph: Graph, nodes: Iterable[NodeProto]) -> NodeProto | None:
    """Return the first of `nodes` that is a matrix product of non-constant tensors, or None if there is none."""
    for node in nodes:
        if node.op_type in _PRODUCTS and len(graph.variables(node)) > 1:
            return node
    return None
