"""The file's annotations of inner tensors state sizes that those tensors do not have, as happens when an axis is made
dynamic by hand. Unoptimized runs ignore them, but optimizers build them into the graph.

    h: float[1,7,96]  ->  h: float[?,7,96]
"""

from collections.abc import Iterator, Mapping

from onnx import ModelProto, ValueInfoProto

from ortcheck.graph import inline, shapes, tags, walk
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

Stale = dict[tuple[inline.Owner, str], set[int] | None]
"""For each tensor, by its graph and its name there, the axes that are wrong; None if the rank is."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    scopes = model.scopes
    stale: Stale = {}
    names = set()
    for declared, actual, bound in (*_observed(model, evidence), *_inferred(scopes.proto)):
        dims = shapes.dims(declared.type)
        if dims is None:
            continue
        tensor = scopes.origin(declared.name)
        known = stale.get(tensor, set())
        if len(dims) != len(actual) or known is None:
            stale[tensor] = None
            names.add(declared.name)
            continue
        sizes = [bound.get(dim) if isinstance(dim, str) else dim for dim in dims]
        if axes := {axis for axis, size in enumerate(sizes) if size not in (None, actual[axis])}:
            stale[tensor] = known | axes
            names.add(declared.name)
    if stale:
        uses = ((node, use) for node in walk.all_nodes(model.proto) for use in scopes.uses(node))
        yield Site(tags.within(node for node, use in uses if names.intersection(use.output)), stale)


def rewrite(proto: ModelProto, site: Site) -> None:
    for owner, value in _inner_values(proto):
        axes = site.details.get((owner, value.name), ())
        if axes is None:
            value.type.tensor_type.ClearField("shape")
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if axis in axes:
                dim.Clear()


Fact = tuple[ValueInfoProto, shapes.Dims, Mapping[str, int]]
"""An annotation, the shape that the tensor has, and the sizes that the inputs give to named axes."""


def _inner_values(proto: ModelProto) -> Iterator[tuple[inline.Owner, ValueInfoProto]]:
    """Each annotation but those of the model's inputs and outputs, with the graph that defines its tensor."""
    yield from ((inline.MAIN_GRAPH, value) for value in proto.graph.value_info)
    yield from _values_in_subgraphs(proto.graph, {})
    for function in proto.functions:
        yield from _values_in_subgraphs(function, {})


def _values_in_subgraphs(
    body: walk.Body, outer: Mapping[str, inline.Owner]
) -> Iterator[tuple[inline.Owner, ValueInfoProto]]:
    for node in body.node:
        for attribute in node.attribute:
            for graph in walk.graphs_in(attribute):
                owners = {**outer, **dict.fromkeys(walk.defined(graph), (tags.of(node), attribute.name))}
                for value in (*graph.input, *graph.value_info, *graph.output):
                    yield owners.get(value.name, inline.MAIN_GRAPH), value
                yield from _values_in_subgraphs(graph, owners)


def _observed(model: Model, evidence: Evidence) -> Iterator[Fact]:
    made = model.index.producer
    asked = {
        value.name: value for value in model.proto.graph.value_info if value.name in made and shapes.dims(value.type)
    }
    for sample, found in evidence.runtime.probe_shapes(model, evidence.samples, asked).items():
        bound = shapes.named_sizes(model.index.inputs, sample.values)
        yield from ((value, list(found[name]), bound) for name, value in asked.items())


def _inferred(expanded: ModelProto) -> Iterator[Fact]:
    """Subgraphs cannot be asked, so their annotations are held against inference from the model's inputs alone."""
    inner = list(walk.graphs(expanded))[1:]
    if not inner:
        return
    bare = walk.copy(expanded)
    for graph in walk.graphs(bare):
        graph.ClearField("value_info")
    types = shapes.infer(bare)
    for graph in inner:
        for value in graph.value_info:
            if (actual := shapes.dims(types.get(value.name))) is not None:
                yield value, actual, {}
    # What a Loop carries must keep the shape that its body declares from one trip to the next.
    for node in walk.all_nodes(expanded):
        if node.op_type == "Loop" and (body := walk.attribute(node, "body")):
            for before, after in zip(body.input[2:], body.output[1:], strict=False):
                if (actual := shapes.dims(types.get(after.name))) is not None:
                    yield before, actual, {}
