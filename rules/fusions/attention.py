"""Finds attention: a Softmax between two matrix products whose operands are activations rather than weights.

    Softmax(q @ k * scale + mask) @ v  ->  Attention(...)

This pattern offers no rewrite. A session's AttentionFusion matches only three fixed graphs: BERT, DistilBERT and GPT-2,
as older versions of their code export. So the reason for an unfused site is how it differs from those.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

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

_PRODUCTS = ("MatMul", "Einsum", "FusedMatMul", "MatMulInteger", "QLinearMatMul")
_IN_BETWEEN = """Add Sub Mul Div Where Max Min Clip Tanh Cast Identity Dropout Reshape Flatten Transpose Squeeze
    Unsqueeze QuantizeLinear DequantizeLinear DynamicQuantizeLinear""".split()
_MAX_DISTANCE = 10  # how many nodes to search on each side of the Softmax for a matrix product
_MAX_PATH = 16  # how many nodes to follow from a product back to the projection of its operand
_PROJECTIONS = ("MatMul", "Gemm", "Conv", "MatMulNBits", "MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul")
_QUANTIZED = {"MatMulNBits", "MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul", "DequantizeLinear"}
_MAX_DIFFERENCES = 3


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


def read_reason(graph: Graph, site: PatternSite) -> str:
    """Say how an unfused site differs from the graphs that a session fuses."""
    differences = list(_differences(graph, site))[:_MAX_DIFFERENCES] if site.essential else []
    found = "; ".join(differences) or "its mask or its reshapes are written in another way"
    return (
        "A session fuses attention only as older exports of BERT, DistilBERT and GPT-2 write it. "
        f"This one differs: {found}. The offline transformer optimizer knows more forms."
    )


def _differences(graph: Graph, site: PatternSite) -> Iterator[str]:
    """Yield the ways in which a site differs from the fusable graphs, the most fundamental first."""
    product, softmax, weighted = site.nodes
    paths = [_path(graph, name) for name in (*graph.variables(product)[:2], graph.variables(weighted)[-1])]
    query, key, _ = paths
    between = _path(graph, softmax.input[0])
    sources = [path[-1].input[0] if path and path[-1].op_type in _PROJECTIONS else None for path in paths]
    operators = {node.op_type for node in chain(site.nodes, *paths)}

    if operators & _QUANTIZED:
        yield "it is quantized"
    if "Einsum" in operators:
        yield "it multiplies with Einsum"
    if any(node.op_type == "RotaryEmbedding" or _joins_two(graph, node, "Add", "Sub") for node in query):
        yield "it adds a position embedding to its queries, such as a rotary one"
    if None in sources:
        yield "it gets queries, keys or values from a cache or an input"
    elif len(set(sources)) > 1:
        yield "it takes its queries and its keys from different tensors"
    if any(_is_scaling(graph, node) for node in key) and not operators & _QUANTIZED:
        yield "it scales both queries and keys, as PyTorch exports scaled_dot_product_attention"
    elif not any(node.op_type == "Div" for node in (*query, *between)):
        yield "it does not scale its scores with a Div"
    if not any(_joins_two(graph, node, "Add", "Sub", "Where") for node in between):
        yield "it has no attention mask"
    is_one_projection = all(paths) and query[-1] is key[-1]
    if sources[0] and not is_one_projection and all(node.op_type != "Add" for node in graph.readers(sources[0])):
        yield "its residual connection does not start at its normalized input"


def _path(graph: Graph, name: str) -> list[NodeProto]:
    """Return the nodes that compute a tensor, from its producer back to the nearest matrix product or graph input."""
    path: list[NodeProto] = []
    while (node := graph.producer(name)) and len(path) < _MAX_PATH:
        path.append(node)
        variables = graph.variables(node)
        if node.op_type in (*_PROJECTIONS, *_PRODUCTS) or not variables:
            break
        # Follow the data rather than a condition, and new keys rather than the cache that they are appended to.
        name = variables[-1] if node.op_type in ("Concat", "Where") else variables[0]
    return path


def _joins_two(graph: Graph, node: NodeProto, *operators: str) -> bool:
    """Return True if the node is one of the operators and has at least two inputs that are not constants."""
    return node.op_type in operators and len(graph.variables(node)) > 1


def _is_scaling(graph: Graph, node: NodeProto) -> bool:
    """Return True for a Mul by a single number: a constant, or the square root that PyTorch computes from a shape."""
    if node.op_type != "Mul":
        return False
    value, producer = graph.value(node.input[1]), graph.producer(node.input[1])
    return (value is not None and value.size == 1) or (producer is not None and producer.op_type == "Sqrt")
