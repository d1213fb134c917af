"""The shape annotations (value_info) of some intermediate tensors state sizes that those tensors do not have. This
happens when an axis is made dynamic by hand. Unoptimized runs ignore the annotations, but optimizers build the wrong
sizes into the graph. Marking those sizes as unknown fixes it.

    h: float[1,7,96]  ->  h: float[?,7,96]
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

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

ScopedName = tuple[inline.Owner, str]
"""The graph that defines a tensor, and the tensor's name in that graph."""
ShapeObservation = tuple[ValueInfoProto, shapes.Dims, Mapping[str, int]]
"""A tensor's annotation, its actual shape, and the size of each named input axis when that shape was observed."""


@dataclass(frozen=True)
class WrongSize:
    """One dimension of a shape annotation that contradicts the tensor's actual size."""

    stated: int | str | None
    input_axes: frozenset[str]
    """The names of the input axes whose size equalled the tensor's actual size on the same sample."""


@dataclass
class StaleAnnotations:
    """The details of a site: the tensors with a wrong rank, the wrong axes of each tensor, and the wrong sizes."""

    ranks: set[ScopedName] = field(default_factory=set)
    axes: dict[ScopedName, set[int]] = field(default_factory=dict)
    sizes: set[WrongSize] = field(default_factory=set)


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a single site with all shape annotations that a run on a sample, or shape inference, contradicts."""
    scopes = model.scopes
    stale = StaleAnnotations()
    names = set()
    for declared, actual, named_sizes in (*_observed(model, evidence), *_inferred(scopes.proto)):
        dims = shapes.dims(declared.type)
        if dims is None:
            continue
        tensor = scopes.origin(declared.name)
        if len(dims) != len(actual) or tensor in stale.ranks:
            stale.ranks.add(tensor)
            names.add(declared.name)
            continue
        for axis, dim in enumerate(dims):
            stated = named_sizes.get(dim) if isinstance(dim, str) else dim
            if stated in (None, actual[axis]):
                continue
            stale.axes.setdefault(tensor, set()).add(axis)
            input_axes = frozenset(name for name, size in named_sizes.items() if size == actual[axis])
            stale.sizes.add(WrongSize(dim, input_axes))
            names.add(declared.name)
    if not names:
        return
    producers = []
    for node in walk.all_nodes(model.proto):
        if any(names.intersection(use.output) for use in scopes.uses(node)):
            producers.append(node)
    yield Site(tags.within(producers), stale)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Mark each wrong size as unknown, and remove the whole shape from annotations with a wrong rank."""
    stale: StaleAnnotations = site.details
    for owner, value in _inner_values(proto):
        tensor = (owner, value.name)
        if tensor in stale.ranks:
            value.type.tensor_type.ClearField("shape")
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if axis in stale.axes.get(tensor, ()):
                dim.Clear()


def describe(model: Model, site: Site) -> str:
    """Tell the user how many shape annotations were relaxed.

    The description names an input axis only if every wrong size fixed that same axis at the same number.
    """
    stale: StaleAnnotations = site.details
    tensors = stale.ranks | stale.axes.keys()
    count = sum((owner, value.name) in tensors for owner, value in _inner_values(model.proto))
    annotations = "1 shape annotation" if count == 1 else f"{count} shape annotations"
    stated = {size.stated for size in stale.sizes}
    if len(stated) == 1 and not stale.ranks:
        (frozen,) = stated
        input_axes = frozenset.intersection(*(size.input_axes for size in stale.sizes))
        if isinstance(frozen, int) and len(input_axes) == 1:
            (name,) = input_axes
            axis = "the batch" if "batch" in name.lower() else f"axis {name}"
            return f"relaxed {annotations} that fixed {axis} at {frozen}"
    return f"relaxed {annotations} that stated wrong sizes"


def _inner_values(proto: ModelProto) -> Iterator[tuple[inline.Owner, ValueInfoProto]]:
    """Yield each shape annotation, except those of the model's inputs and outputs, with its tensor's graph."""
    yield from ((inline.MAIN_GRAPH, value) for value in proto.graph.value_info)
    yield from _values_in_subgraphs(proto.graph, {})
    for function in proto.functions:
        yield from _values_in_subgraphs(function, {})


def _values_in_subgraphs(
    body: walk.Body, outer: Mapping[str, inline.Owner]
) -> Iterator[tuple[inline.Owner, ValueInfoProto]]:
    """Yield each shape annotation in the nested subgraphs of `body`, with the graph that defines its tensor.

    `outer` maps the tensor names of the enclosing subgraphs to their graphs.
    """
    for node in body.node:
        for attribute in node.attribute:
            for graph in walk.graphs_in(attribute):
                owner = (tags.of(node), attribute.name)
                owners = {**outer, **dict.fromkeys(walk.defined(graph), owner)}
                for value in (*graph.input, *graph.value_info, *graph.output):
                    yield owners.get(value.name, inline.MAIN_GRAPH), value
                yield from _values_in_subgraphs(graph, owners)


def _observed(model: Model, evidence: Evidence) -> Iterator[ShapeObservation]:
    """Yield each shape annotation of the main graph with the tensor's actual shape, once for each sample."""
    annotations = {}
    for value in model.proto.graph.value_info:
        if value.name in model.index.producer and shapes.dims(value.type):
            annotations[value.name] = value
    for sample, found in evidence.runtime.probe_shapes(model, evidence.samples, annotations).items():
        named_sizes = shapes.named_sizes(model.index.inputs, sample.values)
        yield from ((value, list(found[name]), named_sizes) for name, value in annotations.items())


def _inferred(expanded: ModelProto) -> Iterator[ShapeObservation]:
    """Yield each shape annotation in a subgraph with the shape that inference derives from the model's inputs.

    Inference is used because a run cannot return the tensors of a subgraph.
    """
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
    # A loop-carried output is the next iteration's input, so it must have the shape that the body's input declares.
    for node in walk.all_nodes(expanded):
        if node.op_type == "Loop" and (body := walk.attribute(node, "body")):
            for before, after in zip(body.input[2:], body.output[1:], strict=False):
                if (actual := shapes.dims(types.get(after.name))) is not None:
                    yield before, actual, {}
