"""Walks over the nodes and tensors of a model, into subgraphs and local functions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

Body = GraphProto | FunctionProto
Array = NDArray[Any]


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(body: Body) -> Iterator[Body]:
    """`body` and every graph inside it."""
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from nested(graph)


def bodies(model: ModelProto) -> Iterator[Body]:
    """Everything in `model` that holds nodes."""
    yield from nested(model.graph)
    for function in model.functions:
        yield from nested(function)


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    return (body for body in bodies(model) if isinstance(body, GraphProto))


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for body in bodies(model) for node in body.node)


def with_inner(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes` and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_inner(graph.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in graphs(model):
        yield from graph.initializer
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def rename(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Make `nodes`, and their subgraphs, read the new names."""
    for node in with_inner(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]


def label(node: NodeProto) -> str:
    """What the user knows a node by."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(a) for a in node.attribute if a.name == name and not a.ref_attr_name)
    return next(found, default)


def opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def named_constants(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every initializer and numeric Constant node. Sibling subgraphs and functions may use the same name."""
    yield from ((tensor.name, tensor) for graph in graphs(model) for tensor in graph.initializer)
    for node in all_nodes(model):
        if node.op_type == "Constant" and node.attribute and not node.attribute[0].ref_attr_name:
            name, value = node.attribute[0].name, helper.get_attribute_value(node.attribute[0])
            if name == "value":
                yield node.output[0], value
            elif name.startswith(("value_int", "value_float")):
                yield node.output[0], numpy_helper.from_array(np.array(value, "i8" if "int" in name else "f4"))


def constants(model: ModelProto) -> dict[str, TensorProto]:
    """By name, whatever their scope: good for a guess. An edit that depends on a value needs `sure_constants`."""
    return dict(named_constants(model))


def sure_constants(model: ModelProto) -> dict[str, TensorProto]:
    """Those whose name means nothing else in any scope, and that no input can override."""
    meanings = Counter(name for node in all_nodes(model) for name in node.output)
    meanings.update(value.name for graph in graphs(model) for value in graph.input)
    meanings.update(tensor.name for graph in graphs(model) for tensor in graph.initializer)
    meanings.update(name for function in model.functions for name in function.input)
    return {name: tensor for name, tensor in named_constants(model) if meanings[name] == 1}


def constant_node(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(value))


def insert(body: Body, position: int, nodes: Iterable[NodeProto]) -> None:
    for offset, node in enumerate(nodes):
        body.node.insert(position + offset, node)


def drop_if_unread(model: ModelProto, name: str) -> None:
    """Remove a constant that an edit has left over. ONNX Runtime would warn of it at each load."""
    results = [value.name for graph in graphs(model) for value in graph.output]
    results += [result for function in model.functions for result in function.output]
    if name in results or any(name in node.input for node in all_nodes(model)):
        return
    for graph in graphs(model):
        for tensor in [tensor for tensor in graph.initializer if tensor.name == name]:
            graph.initializer.remove(tensor)
    for body in list(bodies(model)):
        for node in [node for node in body.node if node.op_type == "Constant" and name in node.output]:
            body.node.remove(node)


def copy(model: ModelProto) -> ModelProto:
    twin = ModelProto()
    twin.CopyFrom(model)
    return twin
