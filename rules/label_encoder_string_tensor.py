"""CommonSubexpressionElimination throws on an attribute that holds strings in a tensor. A LabelEncoder takes the same
strings as a list.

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
    """Find each LabelEncoder with such an attribute."""
    for node in walk.all_nodes(model.proto) if "LabelEncoder" in model.operators else ():
        is_encoder = (node.domain, node.op_type) == ("ai.onnx.ml", "LabelEncoder")
        if is_encoder and _string_tensors(node) and (tag := tags.of(node)) is not None:
            yield Site(frozenset([tag]))


def rewrite(proto: ModelProto, site: Site) -> None:
    """Put the list in the place of each tensor."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        for attribute in _string_tensors(body.node[position]):
            strings = list(attribute.t.string_data)
            value = strings[0] if attribute.name == "default_tensor" else strings
            attribute.CopyFrom(helper.make_attribute(_AS_LISTS[attribute.name], value))


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"stored the strings of {site.label(model)} as lists"


def _string_tensors(node: NodeProto) -> list[AttributeProto]:
    tensors = (attribute for attribute in node.attribute if attribute.name in _AS_LISTS)
    return [
        attribute for attribute in tensors if attribute.t.data_type == TensorProto.STRING and attribute.t.string_data
    ]
