"""A float16 converter changed the tensors around this node, but left it to make float32. That happens to operators
that name their own type, such as a Cast or a random one.

    Mul(x, RandomNormal())  ->  Mul(x, Cast<to=float16>(RandomNormal()))
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto, TensorProto, defs, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.graph.scopes import Scopes
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float16[N,4] x, int64[N,4] mask) => (float16[N,4] y)
{
    keep = Cast<to=1>(mask)
    y = Mul(x, keep)
}
"""
_SINGLE, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_FLOAT32_BY_DEFAULT = ("ConstantOfShape", "RandomNormal", "RandomUniform")


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Each such node whose result is declared float16, or meets a float16 operand. No runtime loads either."""
    if evidence.samples:
        return
    scopes = model.scopes
    nodes = list(walk.all_nodes(scopes.proto))
    makers = {name: node for node in nodes for name in node.output}
    faulty = [node for node in nodes if _names_float32(node) and scopes.element_type(node.output[0]) == _HALF]

    pending = [name for node in nodes for name in _beside_half(node, scopes, walk.opset(model.proto))]
    seen = set(pending)
    while pending:
        maker = makers.get(pending.pop())
        if maker and _names_float32(maker):
            faulty.append(maker)
        elif maker:
            earlier = {name for name in maker.input if scopes.element_type(name) == _SINGLE} - seen
            pending += earlier
            seen |= earlier
    for tag in sorted(tags.within(faulty)):
        yield Site(frozenset([tag]), kind=Kind.LOAD_ERROR)


def _names_float32(node: NodeProto) -> bool:
    if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
        (value,) = node.attribute
        return bool(value.t.data_type == _SINGLE or value.name.startswith("value_float"))
    default = _SINGLE if node.op_type in _FLOAT32_BY_DEFAULT else None
    return bool(walk.attribute(node, "to" if node.op_type == "Cast" else "dtype", default) == _SINGLE)


def _beside_half(node: NodeProto, scopes: Scopes, opset: int) -> list[str]:
    """The node's float32 operands that must have the type of a float16 one."""
    if node.domain not in walk.STANDARD_DOMAINS or not defs.has(node.op_type, opset):
        return []
    parameters = defs.get_schema(node.op_type, opset).inputs
    by_type_variable: dict[str, list[str]] = {}
    for slot, name in enumerate(node.input):
        if parameters and (parameter := parameters[min(slot, len(parameters) - 1)]).is_homogeneous:
            by_type_variable.setdefault(parameter.type_str, []).append(name)
    mixed = [names for names in by_type_variable.values() if _HALF in map(scopes.element_type, names)]
    return [name for names in mixed for name in names if scopes.element_type(name) == _SINGLE]


def rewrite(proto: ModelProto, site: Site) -> None:
    """Put a Cast after the node."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        result = node.output[0]
        node.output[0] = f"{result}/float32"
        cast = helper.make_node("Cast", [node.output[0]], [result], f"{result}/to_float16", to=_HALF)
        walk.insert(body, position + 1, [cast])
        for value in body.value_info:
            if value.name == result:
                value.type.tensor_type.elem_type = _HALF


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"cast the result of {site.label(model)} to float16"
