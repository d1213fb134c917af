"""Builds fences: no-op nodes that leave a tensor's value unchanged, but that optimizers do not remove or match.

A fence on one edge of the graph prevents a fusion at that place only, without needing to know why the fusion is wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model

PREFIX = "ortcheck_fence"
_FIRST_OPSET_WITH_SEQUENCES = 11
# Fences on graph outputs are tried last. An input edge has rank 0 to 2: the number of its ends that are not suspects.
_RANK_OF_OUTPUTS = 3


class FenceKind(StrEnum):
    """The ways to build a no-op fence, in the order in which they are tried. `RESHAPE` and `SQUEEZE` copy no data."""

    RESHAPE = "reshape"
    SEQUENCE = "sequence"
    SQUEEZE = "squeeze"
    OPAQUE = "opaque"
    """A sequence fence that also hides the tensor's shape from shape inference."""


_IN_WORDS = {
    FenceKind.RESHAPE: "Reshape",
    FenceKind.SEQUENCE: "SequenceConstruct and SequenceAt",
    FenceKind.SQUEEZE: "Unsqueeze and Squeeze",
    FenceKind.OPAQUE: "a sequence that hides the shape",
}


@dataclass(frozen=True)
class Fence:
    """An edit that inserts no-op nodes at input or output number `slot` of the node with the given tag."""

    tag: int
    slot: int
    kind: FenceKind
    is_output: bool = False
    """Whether the fence goes on an output of the node instead of an input."""
    annotated: bool = True
    """Whether to declare the new tensor's type and shape. Without that, later fusions lose the shapes they need."""
    culprits: tuple[str, ...] = field(default=(), compare=False)
    """The optimizers that the fence is meant to stop. They are used only in its description."""

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Insert the fence into `proto` in place. Do nothing if `proto` is a cut-down model without the node."""
        place = tags.find(proto, self.tag)
        if place is None:
            return
        body, position = place
        node = body.node[position]
        name = self._unused_name(body)
        build = Builder(name, walk.opset(proto))
        if self.is_output:
            old = node.output[self.slot]
            node.output[self.slot] = name
            walk.insert(body, position + 1, _nodes(self.kind, name, old, build))
        else:
            old = node.input[self.slot]
            node.input[self.slot] = name
            walk.insert(body, position, _nodes(self.kind, old, name, build))
        if self.annotated and isinstance(body, GraphProto):
            known = self._known_types(old, typed, is_in_main_graph=body is proto.graph)
            if best := max(known, key=_known_sizes, default=None):
                body.value_info.append(helper.make_value_info(name, best))

    def _unused_name(self, body: walk.Body) -> str:
        """Return an unused name for the fence. A model that was fixed before may already have a fence here."""
        side = "out" if self.is_output else ""
        name = f"{PREFIX}_{self.tag}_{side}{self.slot}"
        while any(node.name.startswith(f"{name}/") for node in body.node):
            name += "_"
        return name

    def _known_types(self, name: str, typed: Sequence[Model], *, is_in_main_graph: bool) -> list[TypeProto]:
        """Return the types that the model and its optimized graphs have for the tensor that the node calls `name`."""
        if is_in_main_graph:
            return [known for model in typed if (known := model.type_of(name))]
        if not typed:
            return []
        original, *optimized = typed
        found = [original.scopes.type_seen_from(self.tag, name)]
        # An optimized graph may have lost the node, so the tensor can be looked up there only if its name is unique.
        if optimized and not original.proto.functions and walk.definition_counts(original.proto)[name] == 1:
            found += [model.type_of(name) for model in optimized]
        return [known for known in found if known]

    def describe(self, original: Model) -> str:
        """Return a phrase that tells the user where the no-op was inserted and why."""
        (label,) = tags.labels(original.proto, frozenset([self.tag]))
        position, side = ("after", "output") if self.is_output else ("before", "input")
        action = f"inserted a no-op {position} {label} ({_IN_WORDS[self.kind]} on {side} {self.slot})"
        if not self.culprits:
            return action
        if len(self.culprits) == 1:
            return f"{action}, so that {self.culprits[0]} skips it"
        return f"{action}, to avoid the fault in {' + '.join(self.culprits)}"


def _known_sizes(known: TypeProto) -> int:
    """Return the number of dimensions that have a fixed size in a tensor type."""
    return sum(dim.HasField("dim_value") for dim in known.tensor_type.shape.dim)


def _nodes(kind: FenceKind, source: str, result: str, build: Builder) -> list[NodeProto]:
    """Return the nodes of a fence that passes the tensor `source` on unchanged under the name `result`."""
    if kind == FenceKind.RESHAPE:
        build.add("Reshape", source, build.add("Shape", source))
    elif kind == FenceKind.SQUEEZE:
        build.on_first_axis("Squeeze", build.on_first_axis("Unsqueeze", source))
    else:
        items = [source]
        if kind == FenceKind.OPAQUE:
            # Items of different rank leave a sequence without a shape.
            items.append(build.on_first_axis("Unsqueeze", source))
        build.add("SequenceAt", build.add("SequenceConstruct", *items), build.ints(0))
    return build.ending_in(result)


def _uses(model: Model) -> list[tuple[int, NodeProto]]:
    """Return (tag, node) for each of the user's nodes, with a node in a function listed once for each call.

    The nodes' tensor names are unique across all subgraphs and functions.
    """
    tagged = {}
    for node in walk.all_nodes(model.proto):
        tag = tags.of(node)
        if tag is not None:
            tagged[tag] = node
    found = []
    for tag, node in tagged.items():
        found += [(tag, use) for use in model.scopes.uses(node)]
    return found


def edges(model: Model, suspects: frozenset[int]) -> list[Fence]:
    """Return a possible fence for each edge of a small model, with the edges between `suspects` nodes first.

    Edges that touch one suspect come next, then the other node inputs, and graph outputs last.
    """
    nodes = _uses(model)
    producer: dict[str, int] = {}
    for tag, node in nodes:
        producer |= dict.fromkeys(node.output, tag)
    results: set[str] = set()
    for graph in walk.graphs(model.scopes.proto):
        results.update(value.name for value in graph.output)
    ranked: dict[Fence, int] = {}
    for tag, node in nodes:
        for slot, name in enumerate(node.input):
            if name:
                fence = Fence(tag, slot, FenceKind.RESHAPE)
                rank = sum(end not in suspects for end in (tag, producer.get(name)))
                ranked[fence] = min(rank, ranked.get(fence, rank))
        for slot, name in enumerate(node.output):
            if name in results:
                ranked[Fence(tag, slot, FenceKind.RESHAPE, is_output=True)] = _RANK_OF_OUTPUTS
    return sorted(ranked, key=ranked.__getitem__)


def variants(model: Model, fences: list[Fence]) -> Iterator[list[Fence]]:
    """Yield the list of fences once in each kind that the model's opset allows, first with and then without shapes."""
    kinds = list(FenceKind)
    if walk.opset(model.proto) < _FIRST_OPSET_WITH_SEQUENCES:
        kinds = [FenceKind.RESHAPE, FenceKind.SQUEEZE]
    for annotated in (True, False):
        for kind in kinds:
            if annotated and kind is FenceKind.OPAQUE:
                continue  # an annotation would reveal the shape that this kind is meant to hide
            yield [replace(fence, kind=kind, annotated=annotated) for fence in fences]


def twins(model: Model, fence: Fence) -> list[Fence]:
    """Return a copy of the fence for each other node whose own and neighbouring operator types are the same."""
    producer: dict[str, str] = {}
    readers: dict[str, set[str]] = {}
    for node in walk.all_nodes(model.scopes.proto):
        if node.op_type != "Constant":
            producer |= dict.fromkeys(node.output, node.op_type)
        for name in node.input:
            readers.setdefault(name, set()).add(node.op_type)
    surroundings = {}
    for tag, node in _uses(model):
        before = [producer.get(name) for name in node.input]
        after = [readers.get(name) for name in node.output]
        surroundings[tag] = (before, node.op_type, after)
    wanted = surroundings.get(fence.tag)
    alike = [tag for tag, found in surroundings.items() if found == wanted]
    return [replace(fence, tag=tag) for tag in alike if tag != fence.tag]
