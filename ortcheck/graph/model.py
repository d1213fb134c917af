"""A model as ortcheck handles it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnx import ModelProto, TypeProto, helper

from ortcheck.graph import shapes, tags, weights
from ortcheck.graph.index import Index
from ortcheck.graph.scopes import Scopes
from ortcheck.graph.walk import all_nodes, copy


@dataclass(frozen=True, eq=False)
class Model:
    """A graph with its weights, and what has been worked out about it.

    It is never changed: an edit goes to a copy of `proto`, and `derive` makes a model of that.
    """

    proto: ModelProto
    folder: Path
    """The scratch folder, which holds the large weights."""
    source: Path | None = None
    """The file that this is the working copy of, if ONNX Runtime can load it as it is and its runs repeat."""
    is_whole: bool = False
    """Whether this is a file's model, perhaps repaired, and not a piece or a probe that was made of it."""

    def derive(self, proto: ModelProto) -> "Model":
        """A model of another graph that shares this one's weights."""
        return Model(proto, self.folder)

    def in_order(self) -> "Model":
        """With the main graph's nodes in topological order, as onnx's checker and its inference need them."""
        proto = copy(self.proto)
        proto.graph.ClearField("node")
        proto.graph.node.extend(self.index.nodes)
        return self.derive(proto)

    @cached_property
    def inlined(self) -> "Model":
        """With the calls of functions expanded, every name unique, and the nodes in order."""
        return self.derive(self.scopes.proto).in_order()

    @cached_property
    def path(self) -> Path:
        """A file for ONNX Runtime to load. Equal models have the same one."""
        data = self.proto.SerializeToString()
        path = self.folder / f"{weights.content_name(data)}.onnx"
        weights.write_once(path, data)
        return path

    @cached_property
    def index(self) -> Index:
        """Which node makes and which read each tensor of the main graph."""
        return Index(self.proto)

    @cached_property
    def types(self) -> shapes.Types:
        """What shape inference, and so an optimizer, knows of each tensor."""
        return shapes.infer(self.proto)

    @cached_property
    def scopes(self) -> Scopes:
        """For what a node in a subgraph or a function sees."""
        return Scopes(self.proto)

    def type_of(self, name: str) -> TypeProto | None:
        """The type of a tensor of the main graph, fit for an annotation."""
        if (stored := self.index.initializers.get(name)) is not None:
            return helper.make_tensor_type_proto(stored.data_type, stored.dims)
        if (sparse := self.index.sparse_initializers.get(name)) is not None:
            return helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
        return shapes.for_annotation(self.types.get(name))

    @cached_property
    def fixed_input_shapes(self) -> dict[str, list[int]] | None:
        """The shape of each input, unless the model leaves any size open."""
        found = {}
        for name, value in self.index.inputs.items():
            dims = shapes.dims(value.type)
            if dims is None or not all(isinstance(dim, int) for dim in dims):
                return None
            found[name] = [int(dim or 0) for dim in dims]
        return found

    @cached_property
    def weight_bytes(self) -> int:
        """The size of all the stored tensors."""
        return weights.total_bytes(self.proto)

    @cached_property
    def operators(self) -> frozenset[str]:
        """The operator types in every graph and function."""
        return frozenset(node.op_type for node in all_nodes(self.proto))

    @cached_property
    def is_random(self) -> bool:
        """Whether any node draws random numbers."""
        return any(map(tags.is_random, all_nodes(self.proto)))

    def __str__(self) -> str:
        """For the log: its size, and the start of its content's hash."""
        count = len(self.proto.graph.node)
        text = f"{count} {'node' if count == 1 else 'nodes'} #{self.path.stem[:8]}"
        return f"{text} (copy of {self.source.name})" if self.source else text
