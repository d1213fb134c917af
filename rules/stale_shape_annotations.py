"""The file's annotations of inner tensors state sizes that those tensors do not have, as happens when an axis is made
dynamic by hand. Unoptimized runs ignore them, but optimizers build them into the graph.

    h: float[1,7,96]  ->  h: float[?,7,96]
"""

from collections.abc import Iterator, Mapping

from onnx import GraphProto, ModelProto, ValueInfoProto

from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[5,N,4] x) => (float[5,N,2] y)
<float[4,2] w = {1, -2, 0.5, 3, -1, 0.25, 2, -0.5}, float[2] b = {1, -1}, float[5,1,4] h>
{
    h = Relu(x)
    product = MatMul(h, w)
    y = Add(product, b)
}
"""

Stale = dict[str, set[int] | None]
"""For each tensor, the axes that are wrong; None if the rank is."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    stale: Stale = {}
    for declared, actual, bound in (*_observed(model, evidence), *_inferred(model)):
        dims = shapes.dims(declared.type)
        if dims is not None and len(dims) != len(actual):
            stale[declared.name] = None
        elif dims is not None and stale.get(declared.name, set()) is not None:
            sizes = [bound.get(dim) if isinstance(dim, str) else dim for dim in dims]
            if axes := {axis for axis, size in enumerate(sizes) if size not in (None, actual[axis])}:
                stale[declared.name] = axes | (stale.get(declared.name) or set())
    if stale:
        yield Site(tags.within(node for node in walk.all_nodes(model.proto) if stale.keys() & {*node.output}), stale)


def rewrite(proto: ModelProto, site: Site) -> None:
    for graph in walk.graphs(proto):
        for value in _inner_values(proto, graph):
            axes = site.details.get(value.name, ())
            if axes is None:
                value.type.tensor_type.ClearField("shape")
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if axis in axes:
                    dim.Clear()


Fact = tuple[ValueInfoProto, shapes.Dims, Mapping[str, int]]
"""An annotation, the shape that the tensor has, and the sizes that the inputs give to named axes."""


def _inner_values(proto: ModelProto, graph: GraphProto) -> list[ValueInfoProto]:
    return list(graph.value_info) if graph is proto.graph else [*graph.input, *graph.value_info, *graph.output]


def _observed(model: Model, evidence: Evidence) -> Iterator[Fact]:
    made = model.index.producer
    asked = {
        value.name: value for value in model.proto.graph.value_info if value.name in made and shapes.dims(value.type)
    }
    for sample, found in evidence.runtime.probe_shapes(model, evidence.samples, asked).items():
        bound = shapes.named_sizes(model.index.inputs, sample.values)
        yield from ((value, list(found[name]), bound) for name, value in asked.items())


def _inferred(model: Model) -> Iterator[Fact]:
    """Subgraphs cannot be asked, so their annotations are held against inference from the model's inputs alone."""
    inner = [graph for graph in walk.graphs(model.proto) if graph is not model.proto.graph]
    if not inner:
        return
    bare = walk.copy(model.proto)
    for graph in walk.graphs(bare):
        graph.ClearField("value_info")
    types = shapes.infer(bare)
    for graph in inner:
        for value in graph.value_info:
            if (actual := shapes.dims(types.get(value.name))) is not None:
                yield value, actual, {}
    # What a Loop carries must keep the shape that its body declares from one trip to the next.
    for node in walk.all_nodes(model.proto):
        if node.op_type == "Loop":
            body = walk.attribute(node, "body")
            for before, after in zip(body.input[2:], body.output[1:], strict=False):
                if (actual := shapes.dims(types.get(after.name))) is not None:
                    yield before, actual, {}
