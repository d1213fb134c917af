"""A model as one flat list of nodes, with the float type of each tensor."""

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
PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"})
"""The operators that float16 is wanted for, as they take the time and hold the weights."""

NodeKey = str
"""Stands for a node: the name of its first output. Nodes need no names, and a function's are not unique."""


def key_of(node: NodeProto) -> NodeKey:
    """The node's key."""
    return next(filter(None, node.output), node.op_type)


class Network:
    """The nodes of all subgraphs and function calls, in running order. Every tensor has a name of its own."""

    def __init__(self, model: Model) -> None:
        """`model` has its functions expanded."""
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
        """onnx knows no types for the runtime's own operators, so a run on `sample` supplies those."""
        expanded = model.inlined
        foreign = [node for node in expanded.index.nodes if not defs.has(node.op_type, node.domain)]
        untyped = [name for name in walk.outputs_of(foreign) if not expanded.scopes.element_type(name)]
        values = runtime.probe(expanded, [sample], untyped).get(sample, {})
        proto = walk.copy(expanded.proto)
        for name in untyped:
            if (dtype := getattr(values.get(name), "dtype", None)) is not None:
                element = helper.np_dtype_to_tensor_dtype(dtype)
                proto.graph.value_info.append(helper.make_tensor_value_info(name, element, None))
        return cls(model.derive(proto))

    def type_of(self, name: str) -> int | None:
        """`SINGLE` or `HALF`; None for any other tensor."""
        element = self.model.scopes.element_type(name)
        return element if element in (SINGLE, HALF) else None

    def floats_at(self, key: NodeKey) -> list[str]:
        """The float tensors that a node reads or makes."""
        node = self.nodes[key]
        return [name for name in (*_operands(node), *node.output) if self.type_of(name)]

    def touching(self, name: str) -> list[NodeKey]:
        """The nodes that must be float32 for a tensor never to be rounded."""
        return [key for key in (self.producer.get(name), *self.readers.get(name, ())) if key]

    def label(self, key: NodeKey) -> str:
        """What the user knows a node by."""
        return walk.label(self.nodes[key])

    def in_order(self, keys: Collection[NodeKey]) -> list[NodeKey]:
        """As they run."""
        return sorted(keys, key=self._position.__getitem__)

    def holds_weights(self, key: NodeKey) -> bool:
        """Whether the node is a product with a stored operand."""
        node = self.nodes[key]
        is_stored = self.model.index.constant.__contains__
        return node.op_type in PRODUCTS and any(name in self.constants or is_stored(name) for name in node.input)

    def role(self, key: NodeKey) -> object:
        """The same for nodes that stand in the same place of repeated blocks."""
        node = self.nodes[key]
        before = [self._operator(self.producer.get(name)) for name in node.input]
        after = {self._operator(reader) for name in node.output for reader in self.readers.get(name, ())}
        return node.op_type, tuple(before), frozenset(after)

    def stretches(self, keys: Iterable[NodeKey]) -> list[list[NodeKey]]:
        """These nodes, split into groups that float tensors connect."""
        left = set(keys)
        found = []
        for first in self.in_order(left):
            if first not in left:
                continue
            left.remove(first)
            stretch = [first]
            for key in stretch:  # it grows meanwhile
                computed = [name for name in self.floats_at(key) if name in self.producer]
                joined = left.intersection(other for name in computed for other in self.touching(name))
                stretch += joined
                left -= joined
            found.append(self.in_order(stretch))
        return found

    @cached_property
    def _position(self) -> dict[NodeKey, int]:
        return {key: position for position, key in enumerate(self.nodes)}

    def _operator(self, key: NodeKey | None) -> str:
        return self.nodes[key].op_type if key else ""


def _operands(node: NodeProto) -> list[str]:
    """A node with subgraphs takes their results too. Shape and Size read no value."""
    if node.op_type in ("Shape", "Size"):
        return []
    results = [value.name for graph in walk.subgraphs(node) for value in graph.output]
    return [*filter(None, node.input), *results]


def _overridable(model: Model) -> list[str]:
    return [value.name for graph in walk.graphs(model.proto) for value in graph.input]
