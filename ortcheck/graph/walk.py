"""Iterate over the nodes and tensors of a model, including its subgraphs and local functions.

A "body" is anything that holds a list of nodes: the main graph, a subgraph or a function. The module also has a few
small in-place edits, such as renaming tensors and inserting nodes.
"""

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
"""The first IR version in which an initializer does not also have to be a graph input."""
STANDARD_DOMAINS = ("", "ai.onnx")


def key(function: FunctionProto) -> FunctionKey:
    """Return the domain, name and overload that identify a local function."""
    return function.domain, function.name, function.overload


def callee(node: NodeProto) -> FunctionKey:
    """Return the node's domain, operator and overload, which equal the `key` of any local function it calls."""
    return node.domain, node.op_type, node.overload


def graphs_in(attribute: AttributeProto) -> Iterator[GraphProto]:
    """Yield the graphs that an attribute holds."""
    if attribute.HasField("g"):
        yield attribute.g
    yield from attribute.graphs


def dense_in(attribute: AttributeProto) -> Iterator[TensorProto]:
    """Yield the dense tensors that an attribute holds."""
    if attribute.HasField("t"):
        yield attribute.t
    yield from attribute.tensors


def sparse_in(attribute: AttributeProto) -> Iterator[SparseTensorProto]:
    """Yield the sparse tensors that an attribute holds."""
    if attribute.HasField("sparse_tensor"):
        yield attribute.sparse_tensor
    yield from attribute.sparse_tensors


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the node's direct subgraphs, such as If branches or a Loop body, without descending into them."""
    for attribute in node.attribute:
        # This repeats `graphs_in` for speed: every walk passes here, and would create a generator per attribute.
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(body: Body) -> Iterator[Body]:
    """Yield `body` and, recursively, every subgraph inside it."""
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from nested(graph)


def bodies(model: ModelProto) -> Iterator[Body]:
    """Yield the main graph, every local function, and all of their subgraphs."""
    yield from nested(model.graph)
    for function in model.functions:
        yield from nested(function)
        for default in function.attribute_proto:
            for graph in graphs_in(default):
                yield from nested(graph)


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    """Yield the main graph first and then every subgraph, including subgraphs inside functions."""
    return (body for body in bodies(model) if isinstance(body, GraphProto))


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield every node of the main graph, the subgraphs and the functions."""
    for body in bodies(model):
        yield from body.node


def with_inner(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield each of `nodes`, followed recursively by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_inner(graph.node)


def all_attributes(model: ModelProto) -> Iterator[AttributeProto]:
    """Yield every node attribute in the model, and every default attribute of its functions."""
    for node in all_nodes(model):
        yield from node.attribute
    for function in model.functions:
        yield from function.attribute_proto


def dense_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every dense tensor stored in an initializer or an attribute, anywhere in the model."""
    for graph in graphs(model):
        yield from graph.initializer
    for attribute in all_attributes(model):
        yield from dense_in(attribute)


def sparse_tensors(model: ModelProto) -> Iterator[SparseTensorProto]:
    """Yield every sparse tensor stored in an initializer or an attribute, anywhere in the model."""
    for graph in graphs(model):
        yield from graph.sparse_initializer
    for attribute in all_attributes(model):
        yield from sparse_in(attribute)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every `TensorProto` in the model: dense tensors, and the values and indices of sparse tensors.

    To change shapes or integer values, use `dense_tensors` and `sparse_tensors`, so that sparse indices stay valid.
    """
    yield from dense_tensors(model)
    for sparse in sparse_tensors(model):
        yield sparse.values
        if sparse.HasField("indices"):
            yield sparse.indices


def named_initializers(graph: GraphProto) -> list[TensorProto]:
    """Return a graph's dense initializers, plus the `values` tensor that carries each sparse initializer's name."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def outputs_of(nodes: Iterable[NodeProto]) -> list[str]:
    """Return the output names of these nodes, skipping omitted optional outputs."""
    names: list[str] = []
    for node in nodes:
        names += filter(None, node.output)
    return names


def defined(body: Body) -> list[str]:
    """Return the tensor names that a graph or function defines itself: inputs, initializers and node outputs."""
    if isinstance(body, GraphProto):
        names = [value.name for value in body.input]
        names += [tensor.name for tensor in named_initializers(body)]
    else:
        names = list(body.input)
    names += outputs_of(body.node)
    return list(dict.fromkeys(names))


def definition_counts(model: ModelProto) -> Counter[str]:
    """Count, for each tensor name, how many graphs and functions in the model define it."""
    counts: Counter[str] = Counter()
    for body in bodies(model):
        counts.update(defined(body))
    return counts


def reads(node: NodeProto) -> list[str]:
    """Return the tensor names that a node reads: its inputs, and the outer-scope tensors that its subgraphs use."""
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
    """Rename the inputs of `nodes` in place, following the old-to-new mapping `names`.

    Uses inside subgraphs are renamed too, unless the subgraph defines that name itself.
    """
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        for graph in subgraphs(node):
            own = set(defined(graph))
            outer = {old: new for old, new in names.items() if old not in own}
            rename(graph.node, outer)
            for value in (*graph.value_info, *graph.output):
                value.name = outer.get(value.name, value.name)


def label(node: NodeProto) -> str:
    """Return a display name for a node: its name, or else its first output name, or else its operator type."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute, or `default` if the node does not set it.

    An attribute in a function that refers to the caller's attribute also gives `default`. Use `Scopes.uses` to resolve
    such references.
    """
    for found in node.attribute:
        if found.name == name and not found.ref_attr_name:
            return helper.get_attribute_value(found)
    return default


def opset(model: ModelProto) -> int:
    """Return the model's opset version for the standard ONNX domain, or 0 if it imports none.

    A main graph that only calls functions need not import that domain, so the functions' imports are tried next.
    """
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        if versions := [entry.version for entry in imports if entry.domain in STANDARD_DOMAINS]:
            return int(max(versions))
    return 0


def constants_of(body: Body) -> Iterator[tuple[str, TensorProto]]:
    """Yield the name and value of each dense initializer and numeric Constant node, ignoring subgraphs."""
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
    """Yield the name and value of every dense constant in the model. Names may repeat across scopes."""
    for body in bodies(model):
        yield from constants_of(body)


def constants(model: ModelProto) -> dict[str, TensorProto]:
    """Return the model's dense constants by name.

    The result is exact for the main graph. Subgraphs and functions may reuse a name, so their entries are only a best
    guess. Code that edits the model must use `Scopes.constant` instead.
    """
    main = set(defined(model.graph))
    inner = {name: tensor for name, tensor in named_constants(model) if name not in main}
    return dict(constants_of(model.graph)) | inner


def unambiguous_constants(model: ModelProto) -> dict[str, TensorProto]:
    """Return, by name, the dense constants whose name is unique in the model and that no input can override."""
    counts = definition_counts(model)
    inputs: set[str] = set()
    for graph in graphs(model):
        inputs.update(value.name for value in graph.input)
    return {name: tensor for name, tensor in named_constants(model) if counts[name] == 1 and name not in inputs}


def constant_node(name: str, value: Array) -> NodeProto:
    """Build a Constant node that outputs `value` as the tensor `name`."""
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(value))


def insert(body: Body, position: int, nodes: Iterable[NodeProto]) -> None:
    """Insert nodes into a graph or function in place, starting at `position`."""
    for offset, node in enumerate(nodes):
        body.node.insert(position + offset, node)


def drop_if_unread(model: ModelProto, name: str) -> None:
    """Remove the constant or the cast `name` in place, unless a node reads it or it is a declared input or output.

    Edits call this because ONNX Runtime warns about unused initializers on every load.
    """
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
        for node in [node for node in body.node if node.op_type in ("Constant", "Cast") and name in node.output]:
            body.node.remove(node)


def copy(model: ModelProto) -> ModelProto:
    """Return a deep copy of a model, which is safe to edit."""
    duplicate = ModelProto()
    duplicate.CopyFrom(model)
    return duplicate
