"""Find the user's data in a model, so that it can be kept out of a shared reproducer.

A "payload" is a weight, table or vocabulary, whether it is stored in an initializer or in an attribute. Single-element
constants, short int64 lists such as shapes and axes, and operator settings count as graph structure, not as data.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from ortcheck.graph import walk

_MAX_SHAPE_LENGTH = 16  # elements; a list up to this length is taken to be a shape, axes or a setting
_MAX_SETTING_BYTES = 256  # bytes; a longer string is taken to be a vocabulary or a compiled graph
_SETTINGS = frozenset({"activations", "activation_alpha", "activation_beta", "activation_params", "kernel_params"})
_SCALED_BY_ATTRIBUTE = ("Upsample", "Resize")
_OPERATORS_WITH_TABLES = ("TfIdfVectorizer",)
# Attributes that link the entries of a tree ensemble, an SVM or an n-gram table. Random values would make them invalid.
_LAYOUT = re.compile(
    r"nodes_(\w+ids|modes|missing_value_tracks_true|(true|false)leafs)"
    r"|(class|target|leaf)_\w*ids|tree_roots|vectors_per_class|ngram_(counts|indexes)"
)

Holder = TensorProto | SparseTensorProto | AttributeProto


@dataclass(frozen=True)
class Payload:
    """One tensor or attribute that holds the user's data."""

    name: str
    """The tensor's name, or `node.attribute`. Payloads in different scopes may have the same name."""
    holder: Holder
    """The protobuf message that holds the values: a tensor, or an attribute with a list or a long string."""
    is_replaceable: bool = True
    """False if random values would make the node invalid, and could send its kernel into an endless loop."""


def find(model: ModelProto) -> Iterator[Payload]:
    """Yield all user data in the model's initializers, node attributes and function attribute defaults."""
    for graph in walk.graphs(model):
        yield from (Payload(tensor.name, tensor) for tensor in graph.initializer if _is_data(tensor))
        yield from (Payload(tensor.values.name, tensor) for tensor in graph.sparse_initializer if _is_data(tensor))
    for node in walk.all_nodes(model):
        for attribute in node.attribute:
            if not _is_setting(node, attribute):
                has_tables = node.domain == "ai.onnx.ml" or node.op_type in _OPERATORS_WITH_TABLES
                yield from _in_attribute(_name(node, attribute), attribute, has_tables=has_tables)
    for function in model.functions:
        for default in function.attribute_proto:
            yield from _in_attribute(f"{function.name}.{default.name}", default, has_tables=False)


def _name(node: NodeProto, attribute: AttributeProto) -> str:
    if node.op_type == "Constant" and node.output:
        return str(node.output[0])
    return f"{walk.label(node)}.{attribute.name}"


def _is_setting(node: NodeProto, attribute: AttributeProto) -> bool:
    """Return True if the attribute configures its operator, as strides or scales do, and is not user data."""
    if node.op_type in _SCALED_BY_ATTRIBUTE:
        return True
    if attribute.ints and node.domain in walk.STANDARD_DOMAINS:
        return node.op_type not in ("Constant", *_OPERATORS_WITH_TABLES)
    length = len(attribute.floats or attribute.strings)
    return attribute.name in _SETTINGS and 0 < length <= _MAX_SHAPE_LENGTH


def _is_data(tensor: TensorProto | SparseTensorProto) -> bool:
    """Return True if the tensor is user data: it has several elements, and is not a short int64 list."""
    count = math.prod(tensor.dims)
    if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.INT64:
        return count > _MAX_SHAPE_LENGTH
    return count > 1


def _in_attribute(name: str, attribute: AttributeProto, *, has_tables: bool) -> Iterator[Payload]:
    """Yield the user data in one attribute.

    `has_tables` means that the operator's integer lists are keys and labels, so even short lists count as data.
    """
    is_replaceable = not _LAYOUT.fullmatch(attribute.name)
    tensors: list[TensorProto | SparseTensorProto] = [*walk.dense_in(attribute), *walk.sparse_in(attribute)]
    for tensor in tensors:
        if _is_data(tensor) or (has_tables and math.prod(tensor.dims) > 1):
            yield Payload(name, tensor, is_replaceable)
    max_integers = 1 if has_tables else _MAX_SHAPE_LENGTH
    if len(attribute.floats) > 1 or len(attribute.strings) > 1 or len(attribute.ints) > max_integers:
        yield Payload(name, attribute, is_replaceable)
    elif any(len(text) > _MAX_SETTING_BYTES for text in (attribute.s, *attribute.strings)):
        yield Payload(name, attribute, is_replaceable=False)
