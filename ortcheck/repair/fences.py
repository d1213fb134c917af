"""Fences: edits that keep a value exactly as it is, and that an optimizer does not see through.

A fence on one edge stops a fusion at that site alone, with no knowledge of why the fusion is wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model

PREFIX = "ortcheck_fence"
# Cheapest first. `reshape` and `squeeze` copy nothing; `opaque` also hides the shape.
_KINDS = ("reshape", "sequence", "squeeze", "opaque")
_FIRST_WITH_SEQUENCES = 11


@dataclass(frozen=True)
class Fence:
    tag: int
    slot: int
    kind: str
    is_output: bool = False
    """Whether it stands on an output of the node, and not on an input."""
    annotated: bool = True
    """Without an annotation, fusions further on lose the shapes that they need."""

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        place = tags.find(proto, self.tag)
        if place is None:
            return
        body, position = place
        node = body.node[position]
        edges = node.output if self.is_output else node.input
        side = "out" if self.is_output else ""
        name = f"{PREFIX}_{self.tag}_{side}{self.slot}"
        taken = {other.name for other in body.node}
        while any(other.startswith(f"{name}/") for other in taken):
            name += "_"
        old, edges[self.slot] = edges[self.slot], name
        source, result = (name, old) if self.is_output else (old, name)
        nodes = _nodes(self.kind, source, result, Builder(name, walk.opset(proto)))
        walk.insert(body, position + self.is_output, nodes)
        if self.annotated and isinstance(body, GraphProto):
            known = self._known_types(old, typed, is_in_main_graph=body is proto.graph)
            if best := max(known, key=_known_sizes, default=None):
                body.value_info.append(helper.make_value_info(name, best))

    def _known_types(self, name: str, typed: Sequence[Model], *, is_in_main_graph: bool) -> list[TypeProto]:
        """What each form of the model knows of the tensor that the node calls `name`."""
        if is_in_main_graph:
            return [known for model in typed if (known := model.type_of(name))]
        found = [model.scopes.type_seen_from(self.tag, name) for model in typed[:1]]
        for optimized in typed[1:]:
            # The node may be gone from an optimized form, which leaves only the name to go by.
            if not typed[0].proto.functions and walk.meanings(typed[0].proto)[name] == 1:
                found.append(optimized.type_of(name))
        return [known for known in found if known]

    def describe(self, original: Model) -> str:
        (label,) = tags.labels(original.proto, frozenset([self.tag]))
        return f"{self.kind} fence on {'output' if self.is_output else 'input'} {self.slot} of {label}"


def _known_sizes(known: TypeProto) -> int:
    return sum(dim.HasField("dim_value") for dim in known.tensor_type.shape.dim)


def _nodes(kind: str, source: str, result: str, build: Builder) -> list[NodeProto]:
    if kind == "reshape":
        build.add("Reshape", source, build.add("Shape", source))
    elif kind == "squeeze":
        build.on_first_axis("Squeeze", build.on_first_axis("Unsqueeze", source))
    else:
        # Items of different rank leave a sequence without a shape.
        items = [source, build.on_first_axis("Unsqueeze", source)] if kind == "opaque" else [source]
        build.add("SequenceAt", build.add("SequenceConstruct", *items), build.ints(0))
    return build.ending_in(result)


def _uses(model: Model) -> list[tuple[int, NodeProto]]:
    """Each of the user's nodes with its tag, once for each place where it runs, under names that no scope shares."""
    tagged = {tag: node for node in walk.all_nodes(model.proto) if (tag := tags.of(node)) is not None}
    return [(tag, use) for tag, node in tagged.items() for use in model.scopes.uses(node)]


def edges(model: Model, suspects: frozenset[int]) -> list[Fence]:
    """A fence for each edge of a small model, from the inside of the suspect nodes outwards."""
    nodes = _uses(model)
    maker = {name: tag for tag, node in nodes for name in node.output}
    results = {value.name for graph in walk.graphs(model.scopes.proto) for value in graph.output}
    ranked: dict[Fence, int] = {}
    for tag, node in nodes:
        for slot, name in enumerate(node.input):
            if name:
                fence = Fence(tag, slot, _KINDS[0])
                innocent_ends = sum(end not in suspects for end in (tag, maker.get(name)))
                ranked[fence] = min(innocent_ends, ranked.get(fence, innocent_ends))
        for slot, name in enumerate(node.output):
            if name in results:
                ranked[Fence(tag, slot, _KINDS[0], is_output=True)] = 3
    return sorted(ranked, key=ranked.__getitem__)


def variants(model: Model, fences: list[Fence]) -> Iterator[list[Fence]]:
    """The same fences in each kind that the model's opset allows, and then without annotations."""
    kinds = _KINDS if walk.opset(model.proto) >= _FIRST_WITH_SEQUENCES else ("reshape", "squeeze")
    for annotated in (True, False):
        for kind in kinds:
            if kind != "opaque" or not annotated:
                yield [replace(fence, kind=kind, annotated=annotated) for fence in fences]


def twins(model: Model, fence: Fence) -> list[Fence]:
    """The same fence at each other node with the same operators around it."""
    nodes = list(walk.all_nodes(model.scopes.proto))
    maker = {name: node.op_type for node in nodes for name in node.output if node.op_type != "Constant"}
    readers: dict[str, set[str]] = {}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, set()).add(node.op_type)
    around = {
        tag: (node.op_type, [maker.get(name) for name in node.input], [readers.get(name) for name in node.output])
        for tag, node in _uses(model)
    }
    return [replace(fence, tag=tag) for tag in around if tag != fence.tag and around[tag] == around.get(fence.tag)]
