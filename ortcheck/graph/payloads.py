"""Finds the user's data in a model, as opposed to its structure: weights, tables and vocabularies, wherever stored.

Constants of one element, short lists of int64 such as shapes and axes, and the settings of operators are structure.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from ortcheck.graph import walk

_LONGEST_SHAPE = 16
_LONGEST_SETTING = 256  # bytes; a longer string is a vocabulary or a compiled graph
_SETTINGS = frozenset({"activations", "activation_alpha", "activation_beta", "activation_params", "kernel_params"})
_SCALED_BY_ATTRIBUTE = ("Upsample", "Resize")
_OPERATORS_WITH_TABLES = ("TfIdfVectorizer",)
# How the entries of a tree, a support vector machine or an n-gram table refer to each other.
_LAYOUT = re.compile(
    r"nodes_(\w+ids|modes|missing_value_tracks_true|(true|false)leafs)"
    r"|(class|target|leaf)_\w*ids|tree_roots|vectors_per_class|ngram_(counts|indexes)"
)

Holder = TensorProto | SparseTensorProto | AttributeProto


@dataclass(frozen=True)
class Payload:
    """One piece of the user's data."""

    name: str
    """The tensor's name, or `node.attribute`. Payloads in different scopes may share one."""
    holder: Holder
    """The part of the model that holds the values. An attribute holds a list or a long string."""
    is_replaceable: bool = True
    """False where random values could not make a valid node, and might send its kernel round in circles."""


def find(model: ModelProto) -> Iterator[Payload]:
    """Every payload of the model: in initializers, in attributes, and in the defaults of functions."""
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
    if node.op_type in _SCALED_BY_ATTRIBUTE:
        return True
    if attribute.ints and node.domain in walk.STANDARD_DOMAINS:
        return node.op_type not in ("Constant", *_OPERATORS_WITH_TABLES)
    length = len(attribute.floats or attribute.strings)
    return attribute.name in _SETTINGS and 0 < length <= _LONGEST_SHAPE


def _is_data(tensor: TensorProto | SparseTensorProto) -> bool:
    count = math.prod(tensor.dims)
    if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.INT64:
        return count > _LONGEST_SHAPE
    return count > 1


def _in_attribute(name: str, attribute: AttributeProto, *, has_tables: bool) -> Iterator[Payload]:
    """`has_tables` says that the operator's lists of integers are keys and labels, however short they are."""
    is_replaceable = not _LAYOUT.fullmatch(attribute.name)
    tensors: list[TensorProto | SparseTensorProto] = [*walk.dense_in(attribute), *walk.sparse_in(attribute)]
    for tensor in tensors:
        if _is_data(tensor) or (has_tables and math.prod(tensor.dims) > 1):
            yield Payload(name, tensor, is_replaceable)
    most_integers = 1 if has_tables else _LONGEST_SHAPE
    if len(attribute.floats) > 1 or len(attribute.strings) > 1 or len(attribute.ints) > most_integers:
        yield Payload(name, attribute, is_replaceable)
    elif any(len(text) > _LONGEST_SETTING for text in (attribute.s, *attribute.strings)):
        yield Payload(name, attribute, is_replaceable=False)
