"""Look up tensor types, constants and attributes for nodes in subgraphs and functions.

A name alone does not identify a tensor. Sibling subgraphs and functions may share a name, and a name in a function
refers to a different tensor in each call. So ask for a node's `uses`, which are copies of the node with unique tensor
names, one per call. Then look up those names:

    for use in model.scopes.uses(node):
        indices = model.scopes.type_of(use.input[1])

Editing a node in a function affects every call, so the edit must be valid for all of the node's uses.
"""

from collections.abc import Iterator
from functools import cached_property

from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from ortcheck.graph import inline, shapes, tags, walk


class Scopes:
    """A view of a model with functions inlined and every tensor name unique. Main-graph names are unchanged."""

    def __init__(self, model: ModelProto) -> None:
        self._expansion = inline.expand(model)

    @property
    def proto(self) -> ModelProto:
        """The model with functions inlined and tensors renamed. Do not modify it."""
        return self._expansion.proto

    def uses(self, node: NodeProto) -> list[NodeProto]:
        """Return copies of the node with unique tensor names and resolved attributes, one per call of its function.

        A node outside any function has one copy. An untagged node, or a node in an uncalled function, has none.
        """
        return [use.node for use in self._uses(tags.of(node))]

    def nodes(self, *op_types: str) -> Iterator[tuple[int, list[NodeProto]]]:
        """Yield the tag and the per-call copies (see `uses`) of each tagged standard ONNX node in `op_types`."""
        for tag, uses in self._expansion.uses.items():
            node = uses[0].node
            if node.op_type in op_types and node.domain in walk.STANDARD_DOMAINS:
                yield tag, [use.node for use in uses]

    def type_of(self, name: str) -> TypeProto | None:
        """Return the declared or inferred type of the tensor with this unique name, or None if it is unknown."""
        return self._types.get(name)

    def element_type(self, name: str) -> int:
        """Return the tensor's element type as a `TensorProto.DataType`, or UNDEFINED if it is unknown."""
        return int(self._types.get(name, TypeProto()).tensor_type.elem_type)

    def constant(self, name: str) -> TensorProto | None:
        """Return the tensor's value if it is a dense constant that no input can override, and otherwise None."""
        return self._constants.get(name)

    def type_seen_from(self, tag: int, name: str) -> TypeProto | None:
        """Return the type of the tensor called `name` in the scope of the node with this tag.

        Returns None if the type is unknown, or if it differs between calls of the node's function.
        """
        found = []
        for use in self._uses(tag):
            known = self.type_of(use.names.get(name, name))
            found.append(shapes.for_annotation(known))
        if found and all(other == found[0] for other in found):
            return found[0]
        return None

    def origin(self, name: str) -> tuple[inline.Owner, str]:
        """Return the graph that defines the tensor with this unique name, and the tensor's original name there."""
        return self._expansion.origins.get(name, (inline.MAIN_GRAPH, name))

    def _uses(self, tag: int | None) -> list[inline.NodeInstance]:
        return [] if tag is None else self._expansion.uses.get(tag, [])

    @cached_property
    def _types(self) -> shapes.Types:
        return shapes.infer(self.proto) | shapes.of_initializers(self.proto)

    @cached_property
    def _constants(self) -> dict[str, TensorProto]:
        return walk.unambiguous_constants(self.proto)
