"""Replace an If, Loop or Scan node with the nodes of its subgraph."""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model


def with_branches(model: Model, taken: Mapping[str, bool]) -> Model:
    """Return a copy of the model in which some If nodes are replaced by the nodes of one branch.

    `taken` maps an output name of each If to its condition, which selects the branch.
    """
    proto = walk.copy(model.proto)
    for output, condition in taken.items():
        position, node = _producer_of(proto, output)
        branch = walk.attribute(node, "then_branch" if condition else "else_branch")
        _splice(proto, position, branch, [], list(node.output))
    return model.derive(proto)


def with_first_iteration(model: Model, output: str) -> Model:
    """Return a model in which the Loop or Scan that produces `output` is replaced by its first iteration.

    The results of that iteration become the model's outputs, so the model computes something different. This is used to
    test whether a fault needs the loop at all.
    """
    proto = walk.copy(model.proto)
    position, node = _producer_of(proto, output)
    body = GraphProto()
    body.CopyFrom(walk.attribute(node, "body"))
    zero = f"{output}/zero"
    setup = [walk.constant_node(zero, np.array(0, np.int64))]
    is_loop = node.op_type == "Loop"
    if is_loop:
        condition = f"{output}/go"
        setup.append(walk.constant_node(condition, np.array(True)))
        arguments = [zero, condition, *node.input[2:]]
    else:
        # A Scan's body takes the state, and then the first slice of each scanned input.
        count = walk.attribute(node, "num_scan_inputs")
        arguments = list(node.input[:-count])
        axes = walk.attribute(node, "scan_input_axes", [0] * count)
        for number, (name, axis) in enumerate(zip(node.input[-count:], axes, strict=True)):
            first_slice = f"{output}/slice{number}"
            arguments.append(first_slice)
            setup.append(helper.make_node("Gather", [name, zero], [first_slice], axis=axis))
    results = [f"{output}/result{k}" for k in range(len(body.output))]
    _splice(proto, position, body, arguments, results)
    walk.insert(proto.graph, position, setup)
    if is_loop:
        results = results[1:]  # a Loop body's first output is only the continue condition
    return cut.exposing(model.derive(proto), results)


def _producer_of(model: ModelProto, output: str) -> tuple[int, NodeProto]:
    return next((i, node) for i, node in enumerate(model.graph.node) if output in node.output)


def _splice(model: ModelProto, position: int, inner: GraphProto, arguments: list[str], results: list[str]) -> None:
    """Replace the node at `position` with the nodes of `inner`, wired to read `arguments` and produce `results`."""
    graph = model.graph
    body = GraphProto()
    body.CopyFrom(inner)
    del graph.node[position]

    names = _outer_names(graph, body, arguments, results)
    walk.rename(body.node, names)
    for node in body.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    for tensor in walk.named_initializers(body):
        tensor.name = names.get(tensor.name, tensor.name)
    for value in body.value_info:
        value.name = names.get(value.name, value.name)

    # An output that no node in the body produces, or that the body returns twice, needs an Identity node.
    copies = []
    for value, result in zip(body.output, results, strict=True):
        source = names.get(value.name, value.name)
        if result and source != result:
            copies.append(helper.make_node("Identity", [source], [result]))
    walk.insert(graph, position, [*body.node, *copies])
    graph.initializer.extend(body.initializer)
    graph.sparse_initializer.extend(body.sparse_initializer)
    graph.value_info.extend(body.value_info)


def _outer_names(graph: GraphProto, body: GraphProto, arguments: list[str], results: list[str]) -> dict[str, str]:
    """Return the renaming needed to move `body` into `graph`: its inputs, its outputs and any clashing names."""
    names = {value.name: argument for value, argument in zip(body.input, arguments, strict=True)}
    # Sibling subgraphs may use the same names.
    taken = set(results)
    for scope in walk.nested(graph):
        taken.update(walk.defined(scope))
    made = walk.outputs_of(body.node)
    stored = [tensor.name for tensor in walk.named_initializers(body)]
    for name in (*made, *stored):
        if name in taken:
            names[name] = f"{results[0]}/{name}"
    for value, result in zip(body.output, results, strict=True):
        if result and value.name in made:
            names[value.name] = result
    return names
