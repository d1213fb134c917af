"""ONNX Runtime's CommonSubexpressionElimination optimizer throws an exception on an attribute that holds a string
tensor. LabelEncoder also accepts the same strings as a list attribute, which avoids the exception.

    LabelEncoder<values_tensor, default_tensor>  ->  LabelEncoder<values_strings, default_string>
"""

from collections.abc import Iterator

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

EXAMPLE = """
<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 4]>
example (int64[N] x) => (string[N] y)
{
    y = ai.onnx.ml.LabelEncoder<
        keys_tensor = int64[2] {1, 2},
        values_tensor = string[2] {"low", "high"},
        default_tensor = string[1] {"none"}>(x)
}
"""
_AS_LISTS = {"keys_tensor": "keys_strings", "values_tensor": "values_strings", "default_tensor": "default_string"}


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each LabelEncoder that has a string tensor as an attribute."""
    if "LabelEncoder" not in model.operators:
        return
    for node in walk.all_nodes(model.proto):
        is_encoder = (node.domain, node.op_type) == ("ai.onnx.ml", "LabelEncoder")
        if is_encoder and _string_tensors(node) and (tag := tags.of(node)) is not None:
            yield Site(frozenset([tag]))


def rewrite(proto: ModelProto, site: Site) -> None:
    """Replace each string tensor attribute of the LabelEncoder with the equivalent string or string list attribute."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        for attribute in _string_tensors(body.node[position]):
            strings = list(attribute.t.string_data)
            value = strings[0] if attribute.name == "default_tensor" else strings
            attribute.CopyFrom(helper.make_attribute(_AS_LISTS[attribute.name], value))


def describe(model: Model, site: Site) -> str:
    """Tell the user which LabelEncoder's attributes were converted."""
    return f"stored the strings of {site.label(model)} as lists instead of tensors"


def _string_tensors(node: NodeProto) -> list[AttributeProto]:
    """Return the LabelEncoder's attributes that hold a non-empty string tensor."""
    found = []
    for attribute in node.attribute:
        if attribute.name in _AS_LISTS and attribute.t.data_type == TensorProto.STRING and attribute.t.string_data:
            found.append(attribute)
    return found
