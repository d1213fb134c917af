"""Define `Model`, ortcheck's immutable wrapper around an ONNX model."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto, NodeProto, TypeProto, helper

from ortcheck.graph import shapes, tags, weights
from ortcheck.graph.index import Index
from ortcheck.graph.scopes import Scopes
from ortcheck.graph.walk import all_nodes, attribute, copy


def may_round_its_input(node: NodeProto) -> bool:
    """Return True for a MatMulNBits whose `accuracy_level` allows less than float32. Levels 0 and 1 do not."""
    return node.op_type == "MatMulNBits" and bool(attribute(node, "accuracy_level", 0) > 1)


@dataclass(frozen=True, eq=False)
class Model:
    """An ONNX model with its weights, and cached analysis such as its index and inferred types.

    Never modify `proto`, because the cached properties would go stale. Edit a copy and pass it to `derive`.
    """

    proto: ModelProto
    folder: Path
    """The scratch folder, which holds the large weights."""
    source: Path | None = None
    """The user's original file, if ONNX Runtime can load it directly and it has no random operators."""
    is_whole: bool = False
    """Whether this is a complete model from a file, possibly repaired, rather than an extract or a probe."""

    def derive(self, proto: ModelProto) -> "Model":
        """Wrap `proto` in a new `Model` that shares this model's folder of weights."""
        return Model(proto, self.folder)

    def in_order(self) -> "Model":
        """Return a copy with the main graph sorted topologically, as onnx's checker and shape inference require."""
        proto = copy(self.proto)
        proto.graph.ClearField("node")
        proto.graph.node.extend(self.index.nodes)
        return self.derive(proto)

    @cached_property
    def inlined(self) -> "Model":
        """A copy of this model with functions inlined, all tensor names unique, and nodes sorted topologically."""
        return self.derive(self.scopes.proto).in_order()

    @cached_property
    def without_activation_rounding(self) -> "Model":
        """A copy in which every MatMulNBits computes in full precision, or this model if they all do.

        Where an input is rounded to 8 bits, any tiny change moves values by whole steps. Over many layers that drowns
        the difference that a comparison is looking for.
        """
        if "MatMulNBits" not in self.operators or not any(map(may_round_its_input, all_nodes(self.proto))):
            return self
        proto = copy(self.proto)
        for node in filter(may_round_its_input, all_nodes(proto)):
            next(found for found in node.attribute if found.name == "accuracy_level").i = 0
        return replace(self, proto=proto, source=None)

    @cached_property
    def path(self) -> Path:
        """The path of a file that ONNX Runtime can load, written on first access. Equal models share one file."""
        data = self.proto.SerializeToString()
        path = self.folder / f"{weights.content_name(data)}.onnx"
        weights.write_once(path, data)
        return path

    @cached_property
    def index(self) -> Index:
        """The lookup tables for which nodes produce and read each tensor of the main graph."""
        return Index(self.proto)

    @cached_property
    def types(self) -> shapes.Types:
        """The type and shape of each tensor according to shape inference, which is what an optimizer knows."""
        return shapes.infer(self.proto)

    @cached_property
    def scopes(self) -> Scopes:
        """A view for looking up types, constants and attributes of nodes inside subgraphs and functions."""
        return Scopes(self.proto)

    def type_of(self, name: str) -> TypeProto | None:
        """Return the type of a main-graph tensor for use in a `value_info`, or None if its dtype or rank is unknown."""
        if (stored := self.index.initializers.get(name)) is not None:
            return helper.make_tensor_type_proto(stored.data_type, stored.dims)
        if (sparse := self.index.sparse_initializers.get(name)) is not None:
            return helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
        return shapes.for_annotation(self.types.get(name))

    @cached_property
    def fixed_input_shapes(self) -> dict[str, list[int]] | None:
        """The shape of each input, or None if any input has a dynamic axis or an unknown rank."""
        found = {}
        for name, value in self.index.inputs.items():
            dims = shapes.dims(value.type)
            if dims is None or not all(isinstance(dim, int) for dim in dims):
                return None
            found[name] = [int(dim or 0) for dim in dims]
        return found

    @cached_property
    def weight_bytes(self) -> int:
        """The total size in bytes of all stored tensors, including external data."""
        return weights.total_bytes(self.proto)

    @cached_property
    def operators(self) -> frozenset[str]:
        """The operator types used in the main graph, subgraphs and functions."""
        return frozenset(node.op_type for node in all_nodes(self.proto))

    @cached_property
    def is_random(self) -> bool:
        """Whether any node draws random numbers."""
        return any(map(tags.is_random, all_nodes(self.proto)))

    def __str__(self) -> str:
        """Describe the model for the log, by its node count and the start of its content hash."""
        count = len(self.proto.graph.node)
        noun = "node" if count == 1 else "nodes"
        text = f"{count} {noun} #{self.path.stem[:8]}"
        return f"{text} (copy of {self.source.name})" if self.source else text
