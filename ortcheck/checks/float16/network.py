"""Presents a model as one flat list of nodes, including those in subgraphs, with the float type of each tensor."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from onnx import NodeProto, TensorProto, defs, helper

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

SINGLE: int = TensorProto.FLOAT
HALF: int = TensorProto.FLOAT16
PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "MatMulNBits"})
"""The operators that gain most from float16, because they take most of the time and have most of the weights."""

NodeKey = str
"""A node's identifier: the name of its first output. Node names may be missing or, in functions, repeated."""


def key_of(node: NodeProto) -> NodeKey:
    """Return the node's identifier: the name of its first output, or its operator type if it has no output."""
    return next(filter(None, node.output), node.op_type)


class Network:
    """A model's nodes in execution order, including those in subgraphs and functions, with unique tensor names."""

    def __init__(self, model: Model) -> None:
        """Index the nodes and tensors of `model`, whose functions must be inlined already."""
        self.model = model
        self.constants = walk.constants(model.proto)
        for name in _overridable(model):
            self.constants.pop(name, None)
        working = (node for node in walk.with_inner(model.index.nodes) if key_of(node) not in self.constants)
        self.nodes = {key_of(node): node for node in working}
        self.producer: dict[str, NodeKey] = {}
        self.readers: dict[str, list[NodeKey]] = defaultdict(list)
        for key, node in self.nodes.items():
            self.producer |= dict.fromkeys(filter(None, node.output), key)
            for name in _operands(node):
                self.readers[name].append(key)
            for graph in walk.subgraphs(node):
                self.producer |= dict.fromkeys((value.name for value in graph.input), key)

    @classmethod
    def of(cls, model: Model, runtime: Runtime, sample: Sample) -> "Network":
        """Build the network of `model`, with its functions inlined.

        onnx cannot infer the output types of contrib operators, so the model is run on `sample` to learn them.
        """
        expanded = model.inlined
        contrib_nodes = [node for node in expanded.index.nodes if not defs.has(node.op_type, node.domain)]
        untyped = [name for name in walk.outputs_of(contrib_nodes) if not expanded.scopes.element_type(name)]
        values = runtime.probe(expanded, [sample], untyped).get(sample, {})
        proto = walk.copy(expanded.proto)
        for name in untyped:
            if (dtype := getattr(values.get(name), "dtype", None)) is not None:
                element = helper.np_dtype_to_tensor_dtype(dtype)
                proto.graph.value_info.append(helper.make_tensor_value_info(name, element, None))
        return cls(model.derive(proto))

    def type_of(self, name: str) -> int | None:
        """Return the tensor's element type if it is float32 (`SINGLE`) or float16 (`HALF`), or else None."""
        element = self.model.scopes.element_type(name)
        return element if element in (SINGLE, HALF) else None

    def floats_at(self, key: NodeKey) -> list[str]:
        """Return the names of the node's float32 and float16 inputs and outputs."""
        node = self.nodes[key]
        return [name for name in (*_operands(node), *node.output) if self.type_of(name)]

    def touching(self, name: str) -> list[NodeKey]:
        """Return the tensor's producer and consumers. All must be float32 for the tensor not to be rounded."""
        return [key for key in (self.producer.get(name), *self.readers.get(name, ())) if key]

    def label(self, key: NodeKey) -> str:
        """Return the name by which reports refer to the node."""
        return walk.label(self.nodes[key])

    def in_order(self, keys: Collection[NodeKey]) -> list[NodeKey]:
        """Return the given nodes sorted in execution order."""
        return sorted(keys, key=self._position.__getitem__)

    def holds_weights(self, key: NodeKey) -> bool:
        """Return True if the node is a MatMul, Conv or other `PRODUCTS` operator with a constant input."""
        node = self.nodes[key]
        is_stored = self.model.index.constant.__contains__
        return node.op_type in PRODUCTS and any(name in self.constants or is_stored(name) for name in node.input)

    def role(self, key: NodeKey) -> object:
        """Return a value that is equal for corresponding nodes of repeated blocks.

        It consists of the operator types of the node, of its producers and of its consumers.
        """
        node = self.nodes[key]
        before = [self._operator(self.producer.get(name)) for name in node.input]
        after: set[str] = set()
        for name in node.output:
            after.update(map(self._operator, self.readers.get(name, ())))
        return node.op_type, tuple(before), frozenset(after)

    def connected_groups(self, keys: Iterable[NodeKey]) -> list[list[NodeKey]]:
        """Split the given nodes into groups that are connected by computed float tensors, each in execution order."""
        remaining = set(keys)
        groups = []
        for first in self.in_order(remaining):
            if first not in remaining:
                continue
            remaining.remove(first)
            group = [first]
            for key in group:  # a breadth-first search: the list grows during the loop
                neighbours = []
                for name in self.floats_at(key):
                    if name in self.producer:
                        neighbours += self.touching(name)
                joined = remaining.intersection(neighbours)
                group += joined
                remaining -= joined
            groups.append(self.in_order(group))
        return groups

    @cached_property
    def _position(self) -> dict[NodeKey, int]:
        return {key: position for position, key in enumerate(self.nodes)}

    def _operator(self, key: NodeKey | None) -> str:
        return self.nodes[key].op_type if key else ""


def _operands(node: NodeProto) -> list[str]:
    """Return the tensors whose values the node reads.

    A node with subgraphs also reads their outputs. Shape and Size read no values.
    """
    if node.op_type in ("Shape", "Size"):
        return []
    names = list(filter(None, node.input))
    for graph in walk.subgraphs(node):
        names.extend(value.name for value in graph.output)
    return names


def _overridable(model: Model) -> list[str]:
    """Return the inputs of all graphs. An initializer with such a name can be overridden, so it is not a constant."""
    names: list[str] = []
    for graph in walk.graphs(model.proto):
        names.extend(value.name for value in graph.input)
    return names
