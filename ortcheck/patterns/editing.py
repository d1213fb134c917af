"""Edits fusion sites in place, in a model whose functions are expanded and whose tensor names are unique.

Each edit finds its place by tensor name. A fence is a pair of no-op nodes that a fusion cannot match across.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from onnx import GraphProto, ModelProto, helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.patterns.site import PatternSite

Writer = Callable[[Builder], object]
"""A function that adds a site's replacement nodes to a builder. The last node added produces the site's result."""


def rewrite(proto: ModelProto, site: PatternSite, write: Writer) -> None:
    """Replace the site with the nodes that `write` builds, keeping only the old nodes that are still read."""
    graph, position = _locate_producer(proto, site.result)
    build = Builder(_unique_prefix(proto, site.result, "fusable"), walk.opset(proto))
    write(build)
    old_inputs = list(graph.node[position].input)
    del graph.node[position]
    walk.insert(graph, position, build.ending_in(site.result))
    _drop_unread(proto, old_inputs)


def fence_input(proto: ModelProto, site: PatternSite, name: str) -> None:
    """Insert a no-op fence between the tensor `name` and the nodes of the site that read that tensor.

    The fence changes no value and copies no data.
    """
    graph, position = _locate_producer(proto, site.result)
    build = Builder(_unique_prefix(proto, name, "fence"), walk.opset(proto))
    fenced = fence(build, name)
    # An earlier edit may have replaced `site.nodes`, so find the readers by walking back from the site's result.
    wanted = {site.result}
    for earlier in reversed(range(position + 1)):
        node = graph.node[earlier]
        if name not in node.output and wanted.intersection(node.output):
            wanted.update(node.input)
            if name in node.input:
                walk.rename([node], {name: fenced})
                position = earlier
    walk.insert(graph, position, build.nodes)


def fence_result(proto: ModelProto, site: PatternSite) -> None:
    """Insert a no-op fence between the site's last node and all readers of the site's result."""
    graph, position = _locate_producer(proto, site.result)
    build = Builder(_unique_prefix(proto, site.result, "fence"), walk.opset(proto))
    graph.node[position].output[0] = build.prefix
    fence(build, build.prefix)
    walk.insert(graph, position + 1, build.ending_in(site.result))


def fence(build: Builder, name: str) -> str:
    """Append an Unsqueeze and a Squeeze to the tensor `name`, and return the name of the result.

    The pair changes no value, and no fusion matches across it.
    """
    return build.on_first_axis("Squeeze", build.on_first_axis("Unsqueeze", name))


def detach(proto: ModelProto, site: PatternSite, name: str, dtype: np.dtype[np.generic]) -> None:
    """Make the site the only reader of its intermediate tensor `name`, by giving other readers a new graph input.

    This changes the model's results, so it serves only to test whether the other readers prevent the fusion.
    """
    inner = set(walk.outputs_of(site.nodes))
    new_input = _unique_prefix(proto, name, "detached")
    proto.graph.input.append(helper.make_tensor_value_info(new_input, helper.np_dtype_to_tensor_dtype(dtype), None))
    for graph in walk.graphs(proto):
        for node in graph.node:
            if inner.isdisjoint(node.output):
                node.input[:] = [new_input if operand == name else operand for operand in node.input]
        for value in [value for value in graph.output if value.name == name]:
            value.name = new_input


def drop_inputs(proto: ModelProto, names: Iterable[str]) -> None:
    """Remove the named initializers from the graph's inputs, so that they are constants and cannot be overridden."""
    dropped = set(names)
    for value in [value for value in proto.graph.input if value.name in dropped]:
        proto.graph.input.remove(value)


def _locate_producer(proto: ModelProto, name: str) -> tuple[GraphProto, int]:
    """Return the graph that holds the producer of the tensor `name`, and the producer's position in that graph."""
    for graph in walk.graphs(proto):
        for position, node in enumerate(graph.node):
            if name in node.output:
                return graph, position
    raise KeyError(name)


def _unique_prefix(proto: ModelProto, name: str, purpose: str) -> str:
    """Return a prefix for new tensor names, numbered if an earlier edit already used the same prefix."""
    prefix = f"{name}/{purpose}"
    taken = [output for output in walk.outputs_of(walk.all_nodes(proto)) if output.startswith(prefix)]
    return f"{prefix}_{len(taken)}" if taken else prefix


def _drop_unread(proto: ModelProto, names: list[str]) -> None:
    """Remove the named tensors if nothing reads them, and then the nodes and initializers that only they needed."""
    graphs = list(walk.graphs(proto))
    reads: Counter[str] = Counter()
    producers = {}
    for graph in graphs:
        reads.update(value.name for value in graph.output)
        for node in graph.node:
            reads.update(node.input)
            producers.update(dict.fromkeys(node.output, node))
    unread = set()
    while names:
        name = names.pop()
        if reads[name] or name in unread:
            continue
        producer = producers.get(name)
        if producer is None:
            unread.add(name)
        elif not any(reads[output] for output in producer.output if output):
            unread.update(producer.output)
            reads.subtract(producer.input)
            names += producer.input

    # Graph inputs are kept even if unread, and "" only marks an omitted operand.
    unread.discard("")
    for graph in graphs:
        unread.difference_update(value.name for value in graph.input)
    for graph in graphs:
        for position in reversed(range(len(graph.node))):
            if unread.intersection(graph.node[position].output):
                del graph.node[position]
        for entries in (graph.initializer, graph.value_info):
            for position in reversed(range(len(entries))):
                if entries[position].name in unread:
                    del entries[position]
