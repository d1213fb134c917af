"""Moves the nodes of an If, Loop or Scan out into the main graph."""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model


def with_branches(model: Model, taken: Mapping[str, bool]) -> Model:
    """Each If, named by an output, is replaced by one of its branches."""
    proto = walk.copy(model.proto)
    for output, condition in taken.items():
        position, node = _making(proto, output)
        branch = walk.attribute(node, "then_branch" if condition else "else_branch")
        _splice(proto, position, branch, [], list(node.output))
    return model.derive(proto)


def with_first_trip(model: Model, output: str) -> Model:
    """The Loop or Scan that makes `output` is replaced by one trip of its body, whose results become the outputs.

    This changes what the model computes. It serves to ask whether a fault needs the loop at all.
    """
    proto = walk.copy(model.proto)
    position, node = _making(proto, output)
    body = GraphProto()
    body.CopyFrom(walk.attribute(node, "body"))
    zero, go = f"{output}/zero", f"{output}/go"
    setup = [walk.constant_node(zero, np.array(0, np.int64))]
    if node_is_loop := node.op_type == "Loop":
        setup.append(walk.constant_node(go, np.array(True)))
        arguments = [zero, go, *node.input[2:]]
    else:
        count = walk.attribute(node, "num_scan_inputs")
        arguments = list(node.input[:-count])
        axes = walk.attribute(node, "scan_input_axes", [0] * count)
        for k, (name, axis) in enumerate(zip(node.input[-count:], axes, strict=True)):
            arguments.append(f"{output}/slice{k}")
            setup.append(helper.make_node("Gather", [name, zero], arguments[-1:], axis=axis))
    results = [f"{output}/result{k}" for k in range(len(body.output))]
    _splice(proto, position, body, arguments, results)
    walk.insert(proto.graph, position, setup)
    return cut.exposing(model.derive(proto), results[node_is_loop:])


def _making(model: ModelProto, output: str) -> tuple[int, NodeProto]:
    return next((i, node) for i, node in enumerate(model.graph.node) if output in node.output)


def _splice(model: ModelProto, position: int, inner: GraphProto, arguments: list[str], results: list[str]) -> None:
    graph, body = model.graph, GraphProto()
    body.CopyFrom(inner)
    del graph.node[position]
    names = {value.name: argument for value, argument in zip(body.input, arguments, strict=True)}
    # Sibling subgraphs may use the same names.
    taken = {name for scope in walk.nested(graph) for name in walk.defined(scope)}
    taken.update(results)
    made = [name for node in body.node for name in node.output if name]
    own = [*made, *(tensor.name for tensor in walk.named_initializers(body))]
    names |= {name: f"{results[0]}/{name}" for name in own if name in taken}
    direct = {value.name: result for value, result in zip(body.output, results, strict=True) if result}
    names |= {name: result for name, result in direct.items() if name in made}
    walk.rename(body.node, names)
    for node in body.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    for tensor in walk.named_initializers(body):
        tensor.name = names.get(tensor.name, tensor.name)
    for value in body.value_info:
        value.name = names.get(value.name, value.name)
    sources = [names.get(value.name, value.name) for value in body.output]
    copies = [helper.make_node("Identity", [a], [b]) for a, b in zip(sources, results, strict=True) if b and a != b]
    walk.insert(graph, position, [*body.node, *copies])
    graph.initializer.extend(body.initializer)
    graph.sparse_initializer.extend(body.sparse_initializer)
    graph.value_info.extend(body.value_info)
