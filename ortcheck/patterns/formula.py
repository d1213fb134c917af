"""Finds the pieces of a graph that are a function of one tensor, so that they can be tried against a formula."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from onnx import NodeProto

from ortcheck.graph.walk import Array
from ortcheck.patterns import arithmetic
from ortcheck.patterns.graph import Graph

STATISTICS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2")
_MAX_NODES = 28
_MAX_RESULTS = 12
_FARTHEST_RESULT = 6  # nodes after the anchor


@dataclass(frozen=True)
class Formula:
    """Nodes that compute `result` from `source` and from constants, and from nothing else."""

    graph: Graph
    nodes: tuple[NodeProto, ...]
    source: str

    @property
    def result(self) -> str:
        """The output of the last node."""
        return str(self.nodes[-1].output[0])

    @cached_property
    def constants(self) -> list[str]:
        """Those that its nodes read."""
        return [name for node in self.nodes for name in node.input if name in self.graph.constants]

    def __call__(self, x: Array) -> Array | None:
        """The result for this value of the source. None if it cannot be worked out."""
        values = {name: self.graph.value(name) for name in self.constants}
        values[self.source] = x
        for node in self.nodes:
            if _has_computed_target(self.graph, node):
                values[node.output[0]] = self._stretched(node, values)
            else:
                values[node.output[0]] = arithmetic.evaluate(node, values)
        return values[self.result]

    def _stretched(self, node: NodeProto, values: Mapping[str, Array | None]) -> Array | None:
        """A Reshape or Expand to a shape from elsewhere is taken to fit a statistic to the source again."""
        value, x = values.get(node.input[0]), values[self.source]
        if value is None or x is None or node.op_type == "Expand":
            return value
        reduced = {axis % x.ndim for axis in self.reduced_axes or ()}
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
        return value.reshape(shape) if value.size == math.prod(shape) else None

    @cached_property
    def reduced_axes(self) -> tuple[int, ...] | None:
        """Those of its first reduction of the data, if it has one and they are known."""
        for node in self.nodes:
            if node.op_type in STATISTICS:
                return arithmetic.axes_of(node, self.graph.value(node.input[1]) if len(node.input) > 1 else None)
        return None


def around(graph: Graph, anchor: NodeProto) -> Iterator[list[Formula]]:
    """The formulas that hold a node. Each list has those with one result, the nearest first, the shortest first."""
    later = graph.after(anchor.output[0], arithmetic.OPERATORS, _FARTHEST_RESULT)
    for last in islice(filter(arithmetic.is_known, later), _MAX_RESULTS):
        yield [formula for formula in _ending_in(graph, last) if any(node is anchor for node in formula.nodes)]


def _ending_in(graph: Graph, last: NodeProto) -> Iterator[Formula]:
    """Grow backwards, always at the latest tensor. Whenever only one tensor is left open, that is a source."""
    nodes = [last]
    open_tensors = set(_operands(graph, last))
    while open_tensors and len(nodes) <= _MAX_NODES:
        latest = max(open_tensors, key=graph.position)
        if len(open_tensors) == 1:
            yield Formula(graph, tuple(reversed(nodes)), latest)
        node = graph.producer(latest)
        if node is None or not arithmetic.is_known(node):
            return
        nodes.append(node)
        open_tensors.remove(latest)
        open_tensors.update(_operands(graph, node))


def _operands(graph: Graph, node: NodeProto) -> list[str]:
    """The inputs that a formula must account for."""
    variables = graph.variables(node)
    if _has_computed_target(graph, node):
        return [name for name in variables if name == node.input[0]]
    return variables


def _has_computed_target(graph: Graph, node: NodeProto) -> bool:
    return node.op_type in ("Reshape", "Expand") and node.input[-1] not in graph.constants
