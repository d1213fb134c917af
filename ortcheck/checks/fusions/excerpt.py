"""Cuts a fusion site and its neighbouring nodes out of a model, to get a small model that loads in milliseconds."""

from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import PatternSite

# The neighbours are included because another optimizer may fuse them with a part of the site. Such a fusion reaches
# up to this many nodes upstream.
_UPSTREAM_DEPTH = 3
_MAX_READERS = 4  # consumers kept for each tensor of the site, which bounds the size of the excerpt


def around(graph: Graph, site: PatternSite, optimized: Model) -> Model | None:
    """Build a small model of the fusion site and its neighbours. Return None if an input's type is unknown.

    `optimized` is the graph that ONNX Runtime saved. It supplies the types and shapes that the runtime inferred.
    """
    nodes = _with_constants(graph, _neighbourhood(graph, site))
    produced = set(walk.outputs_of(nodes))
    read: dict[str, None] = {}  # an ordered set
    for node in nodes:
        read |= dict.fromkeys(filter(None, node.input))
    whole = graph.model.proto
    proto = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
    piece = proto.graph
    piece.name = "excerpt"
    piece.node.extend(nodes)
    for body in walk.graphs(whole):
        piece.initializer.extend(tensor for tensor in body.initializer if tensor.name in read)
    stored = {tensor.name for tensor in piece.initializer}
    piece.input.extend(value for value in whole.graph.input if value.name in stored)

    known_to_runtime = shapes.annotations(optimized.proto)
    for name in read:
        if name not in produced and name not in stored:
            declared = _type_of(graph, name, known_to_runtime.get(name))
            if declared is None:
                return None
            piece.input.append(helper.make_value_info(name, declared))
    for name in walk.outputs_of(nodes):
        is_read_outside = any(produced.isdisjoint(reader.output) for reader in graph.readers(name))
        if name not in graph.constants and (is_read_outside or name in graph.outputs):
            piece.output.append(ValueInfoProto(name=name))
    return graph.model.derive(proto)


def _neighbourhood(graph: Graph, site: PatternSite) -> list[NodeProto]:
    """Return the site's nodes, their nearest producers and their direct consumers, except nodes with subgraphs."""
    nodes = list(site.nodes)
    for _ in range(_UPSTREAM_DEPTH):
        producers = []
        for node in nodes:
            producers += [graph.producer(name) for name in graph.variables(node)]
        nodes = graph.in_order([*nodes, *filter(None, producers)])
    for name in walk.outputs_of(site.nodes):
        nodes += graph.readers(name)[:_MAX_READERS]
    return [node for node in nodes if not any(walk.subgraphs(node))]


def _with_constants(graph: Graph, nodes: list[NodeProto]) -> list[NodeProto]:
    """Return the nodes together with all the nodes that compute their constant inputs, in graph order."""
    found = list(nodes)
    for node in found:  # this also visits the nodes that the loop appends
        found += filter(None, (graph.producer(name) for name in node.input if name in graph.constants))
    return graph.in_order(found)


def _type_of(graph: Graph, name: str, known_to_runtime: TypeProto | None) -> TypeProto | None:
    """Return a tensor's type and shape, or None if its element type is unknown.

    The runtime's shape is preferred: it folds constants, and so knows more sizes than ONNX's shape inference does.
    """
    dtype = graph.dtype(name)
    if dtype is None and known_to_runtime is not None and known_to_runtime.tensor_type.elem_type:
        dtype = shapes.dtype(known_to_runtime)
    if dtype is None:
        return None
    dims = shapes.dims(known_to_runtime) or graph.dims(name)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), dims)
