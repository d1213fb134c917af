"""Edits of a flat graph, by the names of its tensors."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from onnx import GraphProto, ModelProto, helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.patterns.site import PatternSite

Writer = Callable[[Builder], object]
"""Adds the nodes of a site to a builder. The last one gives the site's result."""


def rewrite(proto: ModelProto, site: PatternSite, write: Writer) -> None:
    """Put new nodes in the site's place. Of the old ones, only those stay that something else reads."""
    graph, position = _place(proto, site.result)
    build = Builder(_prefix(proto, site.result, "fusable"), walk.opset(proto))
    write(build)
    read = list(graph.node[position].input)
    del graph.node[position]
    walk.insert(graph, position, build.ending_in(site.result))
    _drop_unread(proto, read)


def fence_input(proto: ModelProto, site: PatternSite, name: str) -> None:
    """Put two nodes that change nothing, and copy nothing, between a tensor and the site's readers of it."""
    graph, position = _place(proto, site.result)
    build = Builder(_prefix(proto, name, "fence"), walk.opset(proto))
    fenced = fence(build, name)
    # The site may have been written anew, so its readers are found from its result backwards.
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
    """The same between the site's last node and all that reads its result."""
    graph, position = _place(proto, site.result)
    build = Builder(_prefix(proto, site.result, "fence"), walk.opset(proto))
    graph.node[position].output[0] = build.prefix
    fence(build, build.prefix)
    walk.insert(graph, position + 1, build.ending_in(site.result))


def fence(build: Builder, name: str) -> str:
    """Append an Unsqueeze and a Squeeze, through which no fusion sees."""
    return build.on_first_axis("Squeeze", build.on_first_axis("Unsqueeze", name))


def detach(proto: ModelProto, site: PatternSite, name: str, dtype: np.dtype[np.generic]) -> None:
    """Leave an inner tensor to the site alone. Its other readers get a new input, so the results change."""
    inner = set(walk.outputs_of(site.nodes))
    stand_in = _prefix(proto, name, "detached")
    proto.graph.input.append(helper.make_tensor_value_info(stand_in, helper.np_dtype_to_tensor_dtype(dtype), None))
    for graph in walk.graphs(proto):
        for node in graph.node:
            if inner.isdisjoint(node.output):
                node.input[:] = [stand_in if operand == name else operand for operand in node.input]
        for value in [value for value in graph.output if value.name == name]:
            value.name = stand_in


def drop_inputs(proto: ModelProto, names: Iterable[str]) -> None:
    """Make these initializers constants, which a caller can no longer replace."""
    dropped = set(names)
    for value in [value for value in proto.graph.input if value.name in dropped]:
        proto.graph.input.remove(value)


def _place(proto: ModelProto, name: str) -> tuple[GraphProto, int]:
    """The graph that makes a tensor, and the position of that node."""
    for graph in walk.graphs(proto):
        for position, node in enumerate(graph.node):
            if name in node.output:
                return graph, position
    raise KeyError(name)


def _prefix(proto: ModelProto, name: str, purpose: str) -> str:
    """For new names. A model that was rewritten before may have some at this very place."""
    prefix = f"{name}/{purpose}"
    taken = [output for output in walk.outputs_of(walk.all_nodes(proto)) if output.startswith(prefix)]
    return f"{prefix}_{len(taken)}" if taken else prefix


def _drop_unread(proto: ModelProto, names: list[str]) -> None:
    """Remove those of these tensors that nothing reads, and then whatever only they needed."""
    graphs = list(walk.graphs(proto))
    reads = Counter(name for graph in graphs for node in graph.node for name in node.input)
    reads.update(value.name for graph in graphs for value in graph.output)
    makers = {name: node for graph in graphs for node in graph.node for name in node.output}
    unread = set()
    while names:
        name = names.pop()
        if reads[name] or name in unread:
            continue
        maker = makers.get(name)
        if maker is None:
            unread.add(name)
        elif not any(reads[output] for output in maker.output if output):
            unread.update(maker.output)
            reads.subtract(maker.input)
            names += maker.input
    unread -= {"", *(value.name for graph in graphs for value in graph.input)}
    for graph in graphs:
        for position in reversed(range(len(graph.node))):
            if unread.intersection(graph.node[position].output):
                del graph.node[position]
        for entries in (graph.initializer, graph.value_info):
            for position in reversed(range(len(entries))):
                if entries[position].name in unread:
                    del entries[position]
