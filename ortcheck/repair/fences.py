"""Fences: edits that keep a value exactly as it is, and that an optimizer does not see through.

A fence on one edge stops a fusion at that site alone, with no knowledge of why the fusion is wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model

PREFIX = "ortcheck_fence"
_FIRST_WITH_SEQUENCES = 11  # the opset
_RANK_OF_OUTPUTS = 3  # after every input edge, which ranks by its 0 to 2 ends that are not suspects


class FenceKind(StrEnum):
    """The ways to build a fence, the cheapest first. `RESHAPE` and `SQUEEZE` copy nothing."""

    RESHAPE = "reshape"
    SEQUENCE = "sequence"
    SQUEEZE = "squeeze"
    OPAQUE = "opaque"
    """A sequence that also hides the shape."""


_IN_WORDS = {
    FenceKind.RESHAPE: "a no-op Reshape",
    FenceKind.SEQUENCE: "a no-op sequence",
    FenceKind.SQUEEZE: "a no-op Unsqueeze and Squeeze",
    FenceKind.OPAQUE: "a no-op sequence that hides the shape",
}


@dataclass(frozen=True)
class Fence:
    """A fence on one input or output, number `slot`, of the node with this tag."""

    tag: int
    slot: int
    kind: FenceKind
    is_output: bool = False
    """Whether it stands on an output of the node, and not on an input."""
    annotated: bool = True
    """Without an annotation, fusions further on lose the shapes that they need."""

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Insert the fence, unless `proto` is a piece that lacks the node."""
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
        """A model that was repaired before may have a fence at this very place."""
        side = "out" if self.is_output else ""
        name = f"{PREFIX}_{self.tag}_{side}{self.slot}"
        while any(node.name.startswith(f"{name}/") for node in body.node):
            name += "_"
        return name

    def _known_types(self, name: str, typed: Sequence[Model], *, is_in_main_graph: bool) -> list[TypeProto]:
        """What each form of the model knows of the tensor that the node calls `name`."""
        if is_in_main_graph:
            return [known for model in typed if (known := model.type_of(name))]
        if not typed:
            return []
        original, *optimized = typed
        found = [original.scopes.type_seen_from(self.tag, name)]
        # The node may be gone from an optimized form, which leaves only the name to go by.
        if optimized and not original.proto.functions and walk.meanings(original.proto)[name] == 1:
            found += [model.type_of(name) for model in optimized]
        return [known for known in found if known]

    def describe(self, original: Model) -> str:
        """What was done, for the user."""
        (label,) = tags.labels(original.proto, frozenset([self.tag]))
        side = "output" if self.is_output else "input"
        return f"added a fence ({_IN_WORDS[self.kind]}) on {side} {self.slot} of {label}"


def _known_sizes(known: TypeProto) -> int:
    return sum(dim.HasField("dim_value") for dim in known.tensor_type.shape.dim)


def _nodes(kind: FenceKind, source: str, result: str, build: Builder) -> list[NodeProto]:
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
    """Each of the user's nodes with its tag, once for each place where it runs, under names that no scope shares."""
    tagged = {tag: node for node in walk.all_nodes(model.proto) if (tag := tags.of(node)) is not None}
    found = []
    for tag, node in tagged.items():
        found += [(tag, use) for use in model.scopes.uses(node)]
    return found


def edges(model: Model, suspects: frozenset[int]) -> list[Fence]:
    """A fence for each edge of a small model, from the inside of the suspect nodes outwards."""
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
                correct_ends = sum(end not in suspects for end in (tag, producer.get(name)))
                ranked[fence] = min(correct_ends, ranked.get(fence, correct_ends))
        for slot, name in enumerate(node.output):
            if name in results:
                ranked[Fence(tag, slot, FenceKind.RESHAPE, is_output=True)] = _RANK_OF_OUTPUTS
    return sorted(ranked, key=ranked.__getitem__)


def variants(model: Model, fences: list[Fence]) -> Iterator[list[Fence]]:
    """The same fences in each kind that the model's opset allows, and then without annotations."""
    kinds = list(FenceKind)
    if walk.opset(model.proto) < _FIRST_WITH_SEQUENCES:
        kinds = [FenceKind.RESHAPE, FenceKind.SQUEEZE]
    for annotated in (True, False):
        for kind in kinds:
            if annotated and kind is FenceKind.OPAQUE:
                continue  # an annotation would give the shape away
            yield [replace(fence, kind=kind, annotated=annotated) for fence in fences]


def twins(model: Model, fence: Fence) -> list[Fence]:
    """The same fence at each other node with the same operators around it."""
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
