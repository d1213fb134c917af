"""Finds groups of nodes that compute a function of a single tensor.

Such a group is a `Formula`, and can be evaluated in numpy. A fusion pattern compares its values with those of, say,
GELU, and so recognizes the function no matter which operators it is written with.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from onnx import NodeProto

from ortcheck.graph.walk import Array
from ortcheck.patterns import arithmetic
from ortcheck.patterns.graph import Graph

MEANS = ("ReduceMean", "GlobalAveragePool")
SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL2")
STATISTICS = (*MEANS, *SUMS)
"""The reductions that a normalization may compute its mean or variance with."""

# These limits bound the search around one anchor node. Higher limits find longer formulas, but take more time.
_MAX_NODES = 28  # in one formula
_MAX_RESULTS = 12  # nodes that are tried as a formula's last node
_MAX_RESULT_DISTANCE = 6  # from the anchor to the last node, in nodes


@dataclass(frozen=True)
class Formula:
    """A group of nodes that computes `result` from only the tensor `source` and constants."""

    graph: Graph
    nodes: tuple[NodeProto, ...]
    source: str

    @property
    def result(self) -> str:
        """The name of the last node's output."""
        return str(self.nodes[-1].output[0])

    @cached_property
    def constants(self) -> list[str]:
        """The names of the constant tensors that the formula's nodes read."""
        names: list[str] = []
        for node in self.nodes:
            names.extend(name for name in node.input if name in self.graph.constants)
        return names

    def __call__(self, x: Array) -> Array | None:
        """Evaluate the formula with `x` as its source tensor. Return None if a node cannot be evaluated."""
        values = {name: self.graph.value(name) for name in self.constants}
        values[self.source] = x
        for node in self.nodes:
            if _has_computed_target(self.graph, node):
                values[node.output[0]] = self._reshape_to_broadcast(node, values)
            else:
                values[node.output[0]] = arithmetic.evaluate(node, values)
        return values[self.result]

    def _reshape_to_broadcast(self, node: NodeProto, values: Mapping[str, Array | None]) -> Array | None:
        """Approximate a Reshape or Expand whose target shape is computed at run time.

        The node is assumed to make a reduced value, such as a mean, broadcast against the source again. Return None if
        an input is unknown, or if the value has the wrong number of elements for that.
        """
        value, x = values.get(node.input[0]), values[self.source]
        if value is None or x is None or node.op_type == "Expand":
            return value
        reduced = {axis % x.ndim for axis in self.reduced_axes or ()}
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
        return value.reshape(shape) if value.size == math.prod(shape) else None

    @cached_property
    def reduced_axes(self) -> tuple[int, ...] | None:
        """The axes of the formula's first reduction in `STATISTICS`; None if there is none or its axes are unknown."""
        for node in self.nodes:
            if node.op_type == "GlobalAveragePool":
                dims = self.graph.dims(node.input[0]) or self.graph.dims(self.source)
                return tuple(range(2, len(dims))) if dims else None
            if node.op_type in STATISTICS:
                axes_input = self.graph.value(node.input[1]) if len(node.input) > 1 else None
                return arithmetic.axes_of(node, axes_input)
        return None


def around(graph: Graph, anchor: NodeProto) -> Iterator[list[Formula]]:
    """Yield the formulas that contain the node `anchor`, as one list for each possible last node.

    Last nodes that are nearer to the anchor come first. Within a list, shorter formulas come first.
    """
    later = graph.after(anchor.output[0], arithmetic.OPERATORS, _MAX_RESULT_DISTANCE)
    for last in islice(filter(arithmetic.is_known, later), _MAX_RESULTS):
        formulas = []
        for formula in _ending_in(graph, last):
            if any(node is anchor for node in formula.nodes):
                formulas.append(formula)
        yield formulas


def _ending_in(graph: Graph, last: NodeProto) -> Iterator[Formula]:
    """Yield the formulas whose last node is `last`, shortest first.

    The group of nodes grows backwards, always by the producer of its latest external input. Whenever the group has only
    one external input, it is a formula with that input as its source.
    """
    nodes = [last]
    external_inputs = set(_operands(graph, last))
    while external_inputs and len(nodes) <= _MAX_NODES:
        latest = max(external_inputs, key=graph.position)
        if len(external_inputs) == 1:
            yield Formula(graph, tuple(reversed(nodes)), latest)
        node = graph.producer(latest)
        if node is None or not arithmetic.is_known(node):
            return
        nodes.append(node)
        external_inputs.remove(latest)
        external_inputs.update(_operands(graph, node))


def _operands(graph: Graph, node: NodeProto) -> list[str]:
    """Return the node's non-constant inputs, without the computed target shape of a Reshape or Expand."""
    variables = graph.variables(node)
    if _has_computed_target(graph, node):
        return [name for name in variables if name == node.input[0]]
    return variables


def _has_computed_target(graph: Graph, node: NodeProto) -> bool:
    """Return True if the node is a Reshape or Expand whose target shape is not a constant."""
    return node.op_type in ("Reshape", "Expand") and node.input[-1] not in graph.constants
