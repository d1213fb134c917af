"""A model as a pattern sees it: one flat graph, in which every name means one tensor."""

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
    """The nodes of a model with those of its subgraphs, and with its calls of functions expanded."""

    def __init__(self, model: Model) -> None:
        is_flat = not model.proto.functions and model.operators.isdisjoint({"If", "Loop", "Scan", "SequenceMap"})
        self.model = model if is_flat else model.derive(model.scopes.proto)
        """The model in this form. Edits are made to copies of it."""
        self.nodes = [node for node in walk.with_inner(self.model.index.nodes) if any(node.output)]
        self._stored = dict(walk.named_constants(self.model.proto))
        self.constants = set(self._stored)
        """The tensors that follow from stored values alone."""
        self._values: dict[str, Array | None] = {}
        self._positions: dict[str, int] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._by_operator: dict[str, list[NodeProto]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            inputs = set(node.input) - {""}
            for name in inputs:
                self._readers[name].append(node)
            self._positions.update(dict.fromkeys(node.output, position))
            if inputs and inputs <= self.constants and node.op_type not in ("If", "Loop", "Scan"):
                self.constants.update(node.output)
            else:
                self._by_operator[node.op_type].append(node)

    def of_type(self, *operators: str) -> list[NodeProto]:
        """The nodes of these operators, in order. Those that only compute a constant are left out."""
        return self.in_order(node for operator in operators for node in self._by_operator.get(operator, ()))

    def in_order(self, nodes: Iterable[NodeProto]) -> list[NodeProto]:
        """Each of these nodes once, every one after those that it reads."""
        positions = {self._positions[walk.outputs_of([node])[0]] for node in nodes}
        return [self.nodes[position] for position in sorted(positions)]

    def position(self, name: str) -> int:
        """Where the node that makes a tensor stands in `nodes`. -1 for an input."""
        return self._positions.get(name, -1)

    def producer(self, name: str) -> NodeProto | None:
        """None for an input or an initializer."""
        return self.nodes[self._positions[name]] if name in self._positions else None

    def readers(self, name: str) -> list[NodeProto]:
        """The nodes that have this tensor as an input."""
        return self._readers.get(name, [])

    def variables(self, node: NodeProto) -> list[str]:
        """The node's inputs that are no constants."""
        return [name for name in node.input if name and name not in self.constants]

    def before(self, name: str, through: Collection[str], depth: int) -> Iterator[NodeProto]:
        """The nodes that a tensor comes from, the nearest first. Only operators in `through` are looked past."""
        names = [name]
        for _ in range(depth):
            nodes = [node for node in map(self.producer, dict.fromkeys(names)) if node is not None]
            yield from nodes
            names = [name for node in nodes if node.op_type in through for name in self.variables(node)]

    def after(self, name: str, through: Collection[str], depth: int) -> Iterator[NodeProto]:
        """The nodes that a tensor goes into, the nearest first. Only operators in `through` are looked past."""
        names = [name]
        for _ in range(depth):
            nodes = self.in_order(node for name in names for node in self.readers(name))
            yield from nodes
            names = [node.output[0] for node in nodes if node.op_type in through]

    @cached_property
    def outputs(self) -> set[str]:
        """Those of the main graph and of every subgraph."""
        return {value.name for graph in walk.graphs(self.model.proto) for value in graph.output}

    @cached_property
    def overridable(self) -> set[str]:
        """The initializers that are also inputs, so that a caller may replace them."""
        proto = self.model.proto
        if proto.ir_version < walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS:
            return set()
        return {value.name for value in proto.graph.input if value.name in self._stored}

    def value(self, name: str) -> Array | None:
        """The value of a constant, with floats as float64. None if it is large, or cannot be worked out."""
        if name not in self._values:
            self._values[name] = self._work_out(name)
        return self._values[name]

    def _work_out(self, name: str) -> Array | None:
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
        """The shape of a tensor, as far as inference can tell. None if it does not know the rank."""
        if name in self._stored:
            return list(self._stored[name].dims)
        return shapes.dims(self.model.types.get(name))

    def dtype(self, name: str) -> np.dtype[Any] | None:
        """The element type of a tensor, if it is known."""
        if name in self._stored:
            return np.dtype(helper.tensor_dtype_to_np_dtype(self._stored[name].data_type))
        known = self.model.types.get(name)
        if known is not None and known.tensor_type.elem_type:
            return shapes.dtype(known)
        # Behind an operator that ONNX does not define, the neighbours tell: these have one type throughout.
        for node in [self.producer(name), *self.readers(name)]:
            if node is not None and node.op_type in ("Add", "Sub", "Mul", "Div", "MatMul", "Conv"):
                for operand in node.input:
                    if operand in self._stored:
                        return self.dtype(operand)
        return None
