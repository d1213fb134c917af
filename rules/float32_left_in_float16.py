"""A float16 converter changed the tensors around this node to float16, but the node still outputs float32. This happens
to operators that set their own output type, such as Cast or RandomNormal. Casting the node's result to float16 fixes
it.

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
_FLOAT32, _FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16
_FLOAT32_BY_DEFAULT = ("ConstantOfShape", "RandomNormal", "RandomUniform")


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each node that sets its output type to float32 where float16 is required.

    Either the output is declared float16, or it reaches an operator whose other operand is float16. No runtime loads
    such a model, so a model that runs is not searched.
    """
    if evidence.samples:
        return
    scopes = model.scopes
    nodes = list(walk.all_nodes(scopes.proto))
    producers = {}
    for node in nodes:
        producers.update(dict.fromkeys(node.output, node))
    faulty = [node for node in nodes if _specifies_float32(node) and scopes.element_type(node.output[0]) == _FLOAT16]

    # Follow each mismatched float32 operand upstream, to the nodes that introduce the type.
    pending = []
    for node in nodes:
        pending += _mismatched_operands(node, scopes, walk.opset(model.proto))
    seen = set(pending)
    while pending:
        producer = producers.get(pending.pop())
        if producer and _specifies_float32(producer):
            faulty.append(producer)
        elif producer:
            earlier = {name for name in producer.input if scopes.element_type(name) == _FLOAT32} - seen
            pending += earlier
            seen |= earlier
    for tag in sorted(tags.within(faulty)):
        yield Site(frozenset([tag]), kind=Kind.LOAD_ERROR)


def _specifies_float32(node: NodeProto) -> bool:
    """Return True if the node's attributes, or their defaults, set its output type to float32."""
    if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
        (value,) = node.attribute
        return bool(value.t.data_type == _FLOAT32 or value.name.startswith("value_float"))
    default = _FLOAT32 if node.op_type in _FLOAT32_BY_DEFAULT else None
    type_attribute = "to" if node.op_type == "Cast" else "dtype"
    return bool(walk.attribute(node, type_attribute, default) == _FLOAT32)


def _mismatched_operands(node: NodeProto, scopes: Scopes, opset: int) -> list[str]:
    """Return the node's float32 inputs that its schema requires to have the same type as a float16 input."""
    if node.domain not in walk.STANDARD_DOMAINS or not defs.has(node.op_type, opset):
        return []
    parameters = defs.get_schema(node.op_type, opset).inputs
    by_type_variable: dict[str, list[str]] = {}
    for slot, name in enumerate(node.input):
        if not parameters:
            break
        parameter = parameters[min(slot, len(parameters) - 1)]  # the last parameter may be variadic
        if parameter.is_homogeneous:
            by_type_variable.setdefault(parameter.type_str, []).append(name)
    mismatched: list[str] = []
    for names in by_type_variable.values():
        if _FLOAT16 in map(scopes.element_type, names):
            mismatched.extend(name for name in names if scopes.element_type(name) == _FLOAT32)
    return mismatched


def rewrite(proto: ModelProto, site: Site) -> None:
    """Insert a Cast to float16 after the site's node."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        result = node.output[0]
        node.output[0] = f"{result}/float32"
        cast = helper.make_node("Cast", [node.output[0]], [result], f"{result}/to_float16", to=_FLOAT16)
        walk.insert(body, position + 1, [cast])
        for value in body.value_info:
            if value.name == result:
                value.type.tensor_type.elem_type = _FLOAT16


def describe(model: Model, site: Site) -> str:
    """Tell the user which node's result was cast to float16."""
    return f"cast the result of {site.label(model)} to float16"
