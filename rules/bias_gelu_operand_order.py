"""ONNX Runtime 1.2 and 1.3 connect the inputs of BiasGelu in the wrong order when the bias is the first operand of the
Add. PyTorch exports the linear layers of ConvNeXt that way. With the operands swapped, the fusion is correct.

    Gelu(Add(bias, x))  ->  Gelu(Add(x, bias))
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

EXAMPLE = """
<ir_version: 6, opset_import: ["": 11]>
example (float[N,3,4] x) => (float[N,3,4] y)
<float[4] bias = {0.5, -1, 2, 0.25}, float root2 = {1.4142135}, float one = {1}, float half = {0.5}>
{
    activation = Neg(x)
    biased = Add(bias, activation)
    scaled = Div(biased, root2)
    erf = Erf(scaled)
    shifted = Add(erf, one)
    product = Mul(biased, shifted)
    gelu = Mul(product, half)
    y = Neg(gelu)
}
"""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each Add that has a constant bias as its first operand and feeds a GELU.

    The GELU may be the Gelu operator, or its formula written with Erf.
    """
    scopes = model.scopes
    nodes = list(walk.all_nodes(scopes.proto))
    stored = walk.constants(scopes.proto)  # the swap is exact even if an input overrides the bias
    into_erf = {node.input[0] for node in nodes if node.op_type == "Erf"}
    into_gelu = {node.input[0] for node in nodes if node.op_type == "Gelu" or into_erf.intersection(node.output)}

    def has_bias_first(add: NodeProto) -> bool:
        if add.output[0] not in into_gelu or add.input[1] in stored:
            return False
        bias = stored.get(add.input[0])
        return bias is not None and len(bias.dims) == 1

    for tag, uses in scopes.nodes("Add"):
        if any(map(has_bias_first, uses)):
            yield Site(frozenset([tag]))


def rewrite(proto: ModelProto, site: Site) -> None:
    """Swap the operands of the Add."""
    for node in walk.all_nodes(proto):
        if tags.of(node) in site.nodes:
            node.input.reverse()


def describe(model: Model, site: Site) -> str:
    """Tell the user which Add had its operands swapped."""
    return f"swapped the operands of the Add {site.label(model)}, so that its bias comes second"
