"""Makes a float16 node compute in float32, for a machine or provider whose float16 kernel is wrong or imprecise."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, helper

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model


@dataclass(frozen=True)
class Widened:
    """An edit that casts the float16 inputs of the node with the given tag to float32, and its results back."""

    tag: int

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Edit `proto` in place. Do nothing if `proto` is a cut-down model without the node."""
        for body, position in tags.places(proto, self.tag):
            node = body.node[position]
            before = Builder(f"{node.output[0]}/float32", walk.opset(proto))
            after = []
            casts = {other.output[0]: other for other in body.node if other.op_type == "Cast"}
            bypassed = []
            for slot, name in enumerate(node.input):
                # After a node that is already widened, a round trip through float16 would bring an overflow back.
                if name in casts and casts[name].input[0] == f"{name}/float32":
                    node.input[slot] = f"{name}/float32"
                    bypassed.append(casts[name])
                elif _is_half(typed[0], self.tag, name):
                    node.input[slot] = before.add("Cast", name, to=TensorProto.FLOAT)
            for slot, name in enumerate(node.output):
                if _is_half(typed[0], self.tag, name):
                    node.output[slot] = f"{name}/float32"
                    after.append(
                        helper.make_node("Cast", [node.output[slot]], [name], f"{name}/float16", to=TensorProto.FLOAT16)
                    )
            walk.insert(body, position + 1, after)
            walk.insert(body, position, before.nodes)
            for cast in bypassed:
                walk.drop_if_unread(proto, cast.output[0])

    def describe(self, original: Model) -> str:
        """Return a phrase that tells the user which node now computes in float32."""
        return f"made {tags.labels(original.proto, frozenset([self.tag]))[0]} compute in float32"


def widenings_at(model: Model, nodes: frozenset[int]) -> list[Widened]:
    """Return an edit for each of the tagged `nodes` that reads a float16 tensor, except for casts."""
    edits = []
    for node in walk.all_nodes(model.proto):
        tag = tags.of(node)
        if (
            tag is not None
            and tag in nodes
            and node.op_type not in ("Cast", "CastLike")
            and not any(walk.subgraphs(node))
        ):
            edits += [Widened(tag)] if any(_is_half(model, tag, name) for name in node.input) else []
    return edits


def _is_half(model: Model, tag: int, name: str) -> bool:
    known = model.scopes.type_seen_from(tag, name) if name else None
    return known is not None and known.tensor_type.elem_type == TensorProto.FLOAT16
