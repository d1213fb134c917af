"""Walks over the nodes and tensors of a model, into subgraphs and local functions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

Body = GraphProto | FunctionProto
Array = NDArray[Any]
FunctionKey = tuple[str, str, str]
"""The domain, name and overload by which a node calls a local function."""

FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4
"""Before it, each initializer must be an input of the graph too."""
STANDARD_DOMAINS = ("", "ai.onnx")


def key(function: FunctionProto) -> FunctionKey:
    """What a node calls this local function by."""
    return function.domain, function.name, function.overload


def callee(node: NodeProto) -> FunctionKey:
    """The key of the local function that the node calls, if there is such a function."""
    return node.domain, node.op_type, node.overload


def graphs_in(attribute: AttributeProto) -> Iterator[GraphProto]:
    """The graphs that an attribute holds."""
    if attribute.HasField("g"):
        yield attribute.g
    yield from attribute.graphs


def dense_in(attribute: AttributeProto) -> Iterator[TensorProto]:
    """The dense tensors that an attribute holds."""
    if attribute.HasField("t"):
        yield attribute.t
    yield from attribute.tensors


def sparse_in(attribute: AttributeProto) -> Iterator[SparseTensorProto]:
    """The sparse tensors that an attribute holds."""
    if attribute.HasField("sparse_tensor"):
        yield attribute.sparse_tensor
    yield from attribute.sparse_tensors


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The node's own branches or body, without the graphs inside those."""
    for attribute in node.attribute:
        # Not through `graphs_in`: every walk comes here, and would pay for a generator on each attribute.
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
        for default in function.attribute_proto:
            for graph in graphs_in(default):
                yield from nested(graph)


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    """The main graph first, and then every subgraph, those in functions too."""
    return (body for body in bodies(model) if isinstance(body, GraphProto))


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of every graph and function."""
    for body in bodies(model):
        yield from body.node


def with_inner(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes` and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_inner(graph.node)


def all_attributes(model: ModelProto) -> Iterator[AttributeProto]:
    """Those of the nodes, and the defaults of the functions."""
    for node in all_nodes(model):
        yield from node.attribute
    for function in model.functions:
        yield from function.attribute_proto


def dense_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The dense initializers and attributes, wherever they are."""
    for graph in graphs(model):
        yield from graph.initializer
    for attribute in all_attributes(model):
        yield from dense_in(attribute)


def sparse_tensors(model: ModelProto) -> Iterator[SparseTensorProto]:
    """The sparse initializers and attributes, wherever they are."""
    for graph in graphs(model):
        yield from graph.sparse_initializer
    for attribute in all_attributes(model):
        yield from sparse_in(attribute)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """All that holds data: the dense tensors, and the values and indices of the sparse ones.

    To change a tensor's shape, or its integers, go through `dense_tensors` and `sparse_tensors` instead.
    """
    yield from dense_tensors(model)
    for sparse in sparse_tensors(model):
        yield sparse.values
        if sparse.HasField("indices"):
            yield sparse.indices


def named_initializers(graph: GraphProto) -> list[TensorProto]:
    """The tensors that bear the names of a graph's initializers. A sparse one goes by the name of its values."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def outputs_of(nodes: Iterable[NodeProto]) -> list[str]:
    """The tensors that these nodes make, without the optional outputs that they leave out."""
    names: list[str] = []
    for node in nodes:
        names += filter(None, node.output)
    return names


def defined(body: Body) -> list[str]:
    """The names that belong to this body's own scope."""
    if isinstance(body, GraphProto):
        names = [value.name for value in body.input]
        names += [tensor.name for tensor in named_initializers(body)]
    else:
        names = list(body.input)
    names += outputs_of(body.node)
    return list(dict.fromkeys(names))


def meanings(model: ModelProto) -> Counter[str]:
    """For each name, the number of scopes that define it."""
    counts: Counter[str] = Counter()
    for body in bodies(model):
        counts.update(defined(body))
    return counts


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = set(defined(graph))
        used = []
        for inner in graph.node:
            used += reads(inner)
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def rename(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Make `nodes` read the new names, and their subgraphs too unless those define the name themselves."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        for graph in subgraphs(node):
            own = set(defined(graph))
            outer = {old: new for old, new in names.items() if old not in own}
            rename(graph.node, outer)
            for value in (*graph.value_info, *graph.output):
                value.name = outer.get(value.name, value.name)


def label(node: NodeProto) -> str:
    """What the user knows a node by."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """The value of a node's attribute.

    In a function an attribute may refer to the caller's, and has no value here. `Scopes.uses` has those values.
    """
    for found in node.attribute:
        if found.name == name and not found.ref_attr_name:
            return helper.get_attribute_value(found)
    return default


def opset(model: ModelProto) -> int:
    """The version of the standard operators. A main graph that only calls functions need not import them."""
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        if versions := [entry.version for entry in imports if entry.domain in STANDARD_DOMAINS]:
            return int(max(versions))
    return 0


def constants_of(body: Body) -> Iterator[tuple[str, TensorProto]]:
    """The dense initializers and numeric Constant nodes of this body alone."""
    if isinstance(body, GraphProto):
        yield from ((tensor.name, tensor) for tensor in body.initializer)
    for node in body.node:
        if node.op_type != "Constant" or not node.attribute or node.attribute[0].ref_attr_name:
            continue
        form = node.attribute[0].name
        value = helper.get_attribute_value(node.attribute[0])
        if form == "value":
            yield node.output[0], value
        elif form.startswith("value_int"):
            yield node.output[0], numpy_helper.from_array(np.array(value, np.int64))
        elif form.startswith("value_float"):
            yield node.output[0], numpy_helper.from_array(np.array(value, np.float32))


def named_constants(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """The dense constants of every scope. Sibling subgraphs and functions may use the same name."""
    for body in bodies(model):
        yield from constants_of(body)


def constants(model: ModelProto) -> dict[str, TensorProto]:
    """The dense constants by name: right for the main graph's names, and a guess for the others.

    An edit needs `Scopes.constant`.
    """
    main = set(defined(model.graph))
    inner = {name: tensor for name, tensor in named_constants(model) if name not in main}
    return dict(constants_of(model.graph)) | inner


def sure_constants(model: ModelProto) -> dict[str, TensorProto]:
    """The constants whose name means nothing else in any scope, and that no input can override."""
    counts = meanings(model)
    inputs: set[str] = set()
    for graph in graphs(model):
        inputs.update(value.name for value in graph.input)
    return {name: tensor for name, tensor in named_constants(model) if counts[name] == 1 and name not in inputs}


def constant_node(name: str, value: Array) -> NodeProto:
    """A Constant node that makes the tensor `name`."""
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(value))


def insert(body: Body, position: int, nodes: Iterable[NodeProto]) -> None:
    """Put nodes into a body, the first of them at `position`."""
    for offset, node in enumerate(nodes):
        body.node.insert(position + offset, node)


def drop_if_unread(model: ModelProto, name: str) -> None:
    """Remove a constant that an edit has left over. ONNX Runtime would warn of it at each load."""
    declared: set[str] = set()
    for graph in graphs(model):
        declared.update(value.name for value in (*graph.input, *graph.output))
    for function in model.functions:
        declared.update(function.output)
    if name in declared or any(name in node.input for node in all_nodes(model)):
        return
    for graph in graphs(model):
        for tensor in [tensor for tensor in graph.initializer if tensor.name == name]:
            graph.initializer.remove(tensor)
    for body in list(bodies(model)):
        for node in [node for node in body.node if node.op_type == "Constant" and name in node.output]:
            body.node.remove(node)


def copy(model: ModelProto) -> ModelProto:
    """A deep copy, which may be edited."""
    twin = ModelProto()
    twin.CopyFrom(model)
    return twin
