"""The file's annotations of inner tensors state sizes that those tensors do not have, as happens when an axis is made
dynamic by hand. Unoptimized runs ignore them, but optimizers build them into the graph.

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
"""The graph that defines a tensor, and its name there."""
Fact = tuple[ValueInfoProto, shapes.Dims, Mapping[str, int]]
"""An annotation, the shape that the tensor has, and the sizes that the inputs give to named axes."""


@dataclass(frozen=True)
class WrongSize:
    """One size in an annotation that a tensor did not have."""

    stated: int | str | None
    input_axes: frozenset[str]
    """The named axes of the inputs that had the tensor's real size at that time."""


@dataclass
class Stale:
    """The details of a site: what is wrong in the annotations."""

    ranks: set[ScopedName] = field(default_factory=set)
    axes: dict[ScopedName, set[int]] = field(default_factory=dict)
    sizes: set[WrongSize] = field(default_factory=set)


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """One site with all the annotations that the samples, or inference, contradict."""
    scopes = model.scopes
    stale = Stale()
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
    """Make each wrong size unknown, and the whole shape where the rank is wrong."""
    stale: Stale = site.details
    for owner, value in _inner_values(proto):
        tensor = (owner, value.name)
        if tensor in stale.ranks:
            value.type.tensor_type.ClearField("shape")
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if axis in stale.axes.get(tensor, ()):
                dim.Clear()


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did. It names the axis only if every wrong size froze that one."""
    stale: Stale = site.details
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
                owner = (tags.of(node), attribute.name)
                owners = {**outer, **dict.fromkeys(walk.defined(graph), owner)}
                for value in (*graph.input, *graph.value_info, *graph.output):
                    yield owners.get(value.name, inline.MAIN_GRAPH), value
                yield from _values_in_subgraphs(graph, owners)


def _observed(model: Model, evidence: Evidence) -> Iterator[Fact]:
    """The main graph's annotations, each with the shape that a run on a sample gives."""
    asked = {}
    for value in model.proto.graph.value_info:
        if value.name in model.index.producer and shapes.dims(value.type):
            asked[value.name] = value
    for sample, found in evidence.runtime.probe_shapes(model, evidence.samples, asked).items():
        named_sizes = shapes.named_sizes(model.index.inputs, sample.values)
        yield from ((value, list(found[name]), named_sizes) for name, value in asked.items())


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
