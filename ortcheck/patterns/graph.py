"""Provides the flat, indexed view of a model that fusion patterns search.

Function calls are expanded and the nodes of subgraphs are included, so that each name identifies exactly one tensor.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ortcheck.graph import shapes, walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.patterns import arithmetic


class Graph:
    """An index of all nodes of a model, including those in subgraphs and in expanded function calls."""

    def __init__(self, model: Model) -> None:
        is_flat = not model.proto.functions and model.operators.isdisjoint({"If", "Loop", "Scan", "SequenceMap"})
        self.model = model if is_flat else model.derive(model.scopes.proto)
        """The model with function calls expanded and tensor names made unique. Edits are applied to copies of it."""
        self._scopes = None if is_flat else model.scopes
        self.nodes = [node for node in walk.with_inner(self.model.index.nodes) if any(node.output)]
        self._stored = dict(walk.named_constants(self.model.proto))
        self.constants = set(self._stored)
        """The names of the tensors that are stored in the model, or computed only from stored tensors."""
        self._values: dict[str, Array | None] = {}
        self._positions: dict[str, int] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._by_operator: dict[str, list[NodeProto]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            inputs = set(node.input) - {""}
            for name in inputs:
                self._readers[name].append(node)
            self._positions.update(dict.fromkeys(node.output, position))
            # A control-flow node is never constant, because its subgraphs may read tensors that are not its inputs.
            if inputs and inputs <= self.constants and node.op_type not in ("If", "Loop", "Scan"):
                self.constants.update(node.output)
            else:
                self._by_operator[node.op_type].append(node)

    def nodes_of(self, other: Model) -> list[NodeProto]:
        """Return all nodes of an optimized version of the model, with the tensor names of this graph.

        The two branches of an If may use the same names, and ONNX Runtime does not keep the branches in order.
        """
        if self._scopes is None:
            return list(walk.all_nodes(other.proto))
        own = {self._scopes.origin(name): name for name in self._positions}
        nodes = list(walk.all_nodes(walk.copy(other.scopes.proto)))
        for node in nodes:
            for names in (node.input, node.output):
                names[:] = [own.get(other.scopes.origin(name), name) for name in names]
        return nodes

    def of_type(self, *operators: str) -> list[NodeProto]:
        """Return the nodes with these operator types in graph order, except nodes that only compute a constant."""
        nodes: list[NodeProto] = []
        for operator in operators:
            nodes.extend(self._by_operator.get(operator, ()))
        return self.in_order(nodes)

    def in_order(self, nodes: Iterable[NodeProto]) -> list[NodeProto]:
        """Return the given nodes in topological order, without duplicates."""
        positions = {self._positions[walk.outputs_of([node])[0]] for node in nodes}
        return [self.nodes[position] for position in sorted(positions)]

    def position(self, name: str) -> int:
        """Return the index in `nodes` of the tensor's producer, or -1 for an input or an initializer."""
        return self._positions.get(name, -1)

    def producer(self, name: str) -> NodeProto | None:
        """Return the node that outputs the tensor `name`, or None for an input or an initializer."""
        return self.nodes[self._positions[name]] if name in self._positions else None

    def readers(self, name: str) -> list[NodeProto]:
        """Return the nodes that have the tensor `name` as an input."""
        return self._readers.get(name, [])

    def variables(self, node: NodeProto) -> list[str]:
        """Return the names of the node's inputs that are not constants."""
        return [name for name in node.input if name and name not in self.constants]

    def before(self, name: str, through: Collection[str], depth: int) -> Iterator[NodeProto]:
        """Yield the nodes up to `depth` steps upstream of the tensor `name`, nearest first.

        The search continues past a node only if its operator is in `through`, and never into constant inputs.
        """
        names = [name]
        for _ in range(depth):
            nodes = [node for node in map(self.producer, dict.fromkeys(names)) if node is not None]
            yield from nodes
            names = []
            for node in nodes:
                if node.op_type in through:
                    names.extend(self.variables(node))

    def after(self, name: str, through: Collection[str], depth: int) -> Iterator[NodeProto]:
        """Yield the nodes up to `depth` steps downstream of the tensor `name`, nearest first.

        The search continues past a node only if the node's operator is in `through`.
        """
        names = [name]
        for _ in range(depth):
            readers: list[NodeProto] = []
            for tensor in names:
                readers.extend(self.readers(tensor))
            nodes = self.in_order(readers)
            yield from nodes
            names = [node.output[0] for node in nodes if node.op_type in through]

    @cached_property
    def outputs(self) -> set[str]:
        """The names of the outputs of the main graph and of every subgraph."""
        names: set[str] = set()
        for graph in walk.graphs(self.model.proto):
            names.update(value.name for value in graph.output)
        return names

    @cached_property
    def overridable(self) -> set[str]:
        """The names of the initializers that are also graph inputs, and that a caller can therefore override."""
        proto = self.model.proto
        if proto.ir_version < walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS:
            return set()
        return {value.name for value in proto.graph.input if value.name in self._stored}

    def value(self, name: str) -> Array | None:
        """Return the value of a constant tensor, with floats as float64.

        Return None if the tensor is not constant, is too large, or cannot be computed in numpy.
        """
        if name not in self._values:
            self._values[name] = self._compute_value(name)
        return self._values[name]

    def _compute_value(self, name: str) -> Array | None:
        if name in self._stored:
            tensor = self._stored[name]
            if math.prod(tensor.dims) > arithmetic.MAX_ELEMENTS or tensor.string_data:
                return None
            return arithmetic.widened(weights.array(tensor, self.model.folder))
        node = self.producer(name)
        if name not in self.constants or node is None or not arithmetic.is_known(node):
            return None
        return arithmetic.evaluate(node, {operand: self.value(operand) for operand in node.input})

    def dims(self, name: str) -> shapes.Dims | None:
        """Return the tensor's stored or inferred shape, or None if even its rank is unknown."""
        if name in self._stored:
            return list(self._stored[name].dims)
        return shapes.dims(self.model.types.get(name))

    def dtype(self, name: str) -> np.dtype[Any] | None:
        """Return the tensor's element type, or None if the type is unknown."""
        if name in self._stored:
            return np.dtype(helper.tensor_dtype_to_np_dtype(self._stored[name].data_type))
        known = self.model.types.get(name)
        if known is not None and known.tensor_type.elem_type:
            return shapes.dtype(known)
        # Type inference stops at an operator that ONNX does not define. The operators below use one type for all
        # inputs and outputs, so a stored operand of a neighbouring node gives the type.
        for node in [self.producer(name), *self.readers(name)]:
            if node is not None and node.op_type in ("Add", "Sub", "Mul", "Div", "MatMul", "Conv"):
                for operand in node.input:
                    if operand in self._stored:
                        return self.dtype(operand)
        return None
