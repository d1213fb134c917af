"""What a node sees where it runs: the types and constant values of its tensors, and its own attributes.

A name alone does not identify a tensor. Sibling subgraphs and functions may share it, and in a function it stands for
another tensor at each call. So ask for a node's `uses`, and look up the names that those bear:

    for use in model.scopes.uses(node):
        indices = model.scopes.type_of(use.input[1])

An edit of a node in a function reaches every call, so it must be right for all of the node's uses.
"""

from collections.abc import Iterator
from functools import cached_property

from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from ortcheck.graph import inline, shapes, tags, walk


class Scopes:
    """A view of a model in which every name means one tensor. The names of the main graph stay as they are."""

    def __init__(self, model: ModelProto) -> None:
        self._expansion = inline.expand(model)

    @property
    def proto(self) -> ModelProto:
        """The model with its calls expanded and its tensors renamed. It is for reading only."""
        return self._expansion.proto

    def uses(self, node: NodeProto) -> list[NodeProto]:
        """The node as it runs: once for each call of its function, and not at all if it is never called."""
        return [use.node for use in self._uses(tags.of(node))]

    def nodes(self, *op_types: str) -> Iterator[tuple[int, list[NodeProto]]]:
        """The tag and the uses of each of the user's nodes that is one of these standard operators."""
        for tag, uses in self._expansion.uses.items():
            node = uses[0].node
            if node.op_type in op_types and node.domain in walk.STANDARD_DOMAINS:
                yield tag, [use.node for use in uses]

    def type_of(self, name: str) -> TypeProto | None:
        """The declared or inferred type of a tensor of this view."""
        return self._types.get(name)

    def element_type(self, name: str) -> int:
        """A `TensorProto.DataType`, which is UNDEFINED if it is not known."""
        return int(self._types.get(name, TypeProto()).tensor_type.elem_type)

    def constant(self, name: str) -> TensorProto | None:
        """The value of a tensor of this view, if it is stored densely and no input can override it."""
        return self._constants.get(name)

    def type_seen_from(self, tag: int, name: str) -> TypeProto | None:
        """The type of what `name` means in the scope of a node. None if the calls of its function disagree."""
        found = []
        for use in self._uses(tag):
            known = self.type_of(use.names.get(name, name))
            found.append(shapes.for_annotation(known))
        if found and all(other == found[0] for other in found):
            return found[0]
        return None

    def origin(self, name: str) -> tuple[inline.Owner, str]:
        """The graph that defines a tensor of this view, and the name that it has there."""
        return self._expansion.origins.get(name, (inline.MAIN_GRAPH, name))

    def _uses(self, tag: int | None) -> list[inline.NodeInstance]:
        return [] if tag is None else self._expansion.uses.get(tag, [])

    @cached_property
    def _types(self) -> shapes.Types:
        return shapes.infer(self.proto) | shapes.of_initializers(self.proto)

    @cached_property
    def _constants(self) -> dict[str, TensorProto]:
        return walk.sure_constants(self.proto)
