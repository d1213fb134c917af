"""A site with its nearest neighbours, as a model that loads in milliseconds."""

from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import PatternSite

_STEPS_BACK = 3  # as far as an optimizer reaches that takes a part of a site for a fusion of its own
_MAX_READERS = 4


def around(graph: Graph, site: PatternSite, optimized: Model) -> Model | None:
    """None if the type of one of its inputs is not known. `optimized` has the shapes that the runtime worked out."""
    nodes = _with_constants(graph, _neighbourhood(graph, site))
    made = set(walk.outputs_of(nodes))
    read = dict.fromkeys(name for node in nodes for name in node.input if name)
    whole = graph.model.proto
    proto = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
    piece = proto.graph
    piece.name = "excerpt"
    piece.node.extend(nodes)
    piece.initializer.extend(t for body in walk.graphs(whole) for t in body.initializer if t.name in read)
    stored = {tensor.name for tensor in piece.initializer}
    piece.input.extend(value for value in whole.graph.input if value.name in stored)

    known_to_runtime = shapes.annotations(optimized.proto)
    for name in read:
        if name not in made and name not in stored:
            declared = _type_of(graph, name, known_to_runtime.get(name))
            if declared is None:
                return None
            piece.input.append(helper.make_value_info(name, declared))
    for name in walk.outputs_of(nodes):
        is_read_outside = any(made.isdisjoint(reader.output) for reader in graph.readers(name))
        if name not in graph.constants and (is_read_outside or name in graph.outputs):
            piece.output.append(ValueInfoProto(name=name))
    return graph.model.derive(proto)


def _neighbourhood(graph: Graph, site: PatternSite) -> list[NodeProto]:
    nodes = list(site.nodes)
    for _ in range(_STEPS_BACK):
        makers = (graph.producer(name) for node in nodes for name in graph.variables(node))
        nodes = graph.in_order([*nodes, *filter(None, makers)])
    for name in walk.outputs_of(site.nodes):
        nodes += graph.readers(name)[:_MAX_READERS]
    return [node for node in nodes if not any(walk.subgraphs(node))]


def _with_constants(graph: Graph, nodes: list[NodeProto]) -> list[NodeProto]:
    found = list(nodes)
    for node in found:  # the list grows meanwhile
        found += filter(None, (graph.producer(name) for name in node.input if name in graph.constants))
    return graph.in_order(found)


def _type_of(graph: Graph, name: str, known_to_runtime: TypeProto | None) -> TypeProto | None:
    """The runtime folds constants as it goes, and so knows more sizes than inference does."""
    dtype = graph.dtype(name)
    if dtype is None and known_to_runtime is not None and known_to_runtime.tensor_type.elem_type:
        dtype = shapes.dtype(known_to_runtime)
    if dtype is None:
        return None
    dims = shapes.dims(known_to_runtime) or graph.dims(name)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), dims)
