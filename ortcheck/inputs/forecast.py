"""Propagates shapes and small tensor values through a graph, without running ONNX Runtime.

A forecast is the result of that propagation for one set of input shapes. It uses ONNX shape inference node by node, and
`onnx.reference` for small values. It also records the constraints of each node: the pairs of sizes that the operator
requires to be compatible (see `constraints`).
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TypeProto, ValueInfoProto, defs, helper, numpy_helper, shape_inference

from ortcheck.graph import shapes, tags, walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs import constraints
from ortcheck.inputs.constraints import Operands, Shape, SizeConstraint

ConstraintKey = tuple[str, int]
"""The identity of a constraint: the name of its node's first output, and its index among that node's constraints."""

_MAX_ELEMENTS = 1 << 18  # larger tensors get a shape but no value, which bounds time and memory
_MAX_FOR_INFERENCE = 64  # no operator takes its output shape from a value with more elements
_SHAPE_ONLY_OPERATORS = ("Shape", "Size")


class ShapePropagator:
    """The constants, opsets and cached evaluators that all forecasts for one model share."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._opsets = {entry.domain: entry.version for entry in model.proto.opset_import}
        self._opsets[""] = walk.opset(model.proto)
        self._evaluators: dict[bytes, Any] = {}

    @cached_property
    def constants(self) -> tuple[shapes.Types, dict[str, Array]]:
        """The types of all the model's constants, and the values of the small numeric constants."""
        types = {}
        values = {}
        for name, tensor in walk.constants(self.model.proto).items():
            types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if math.prod(tensor.dims) <= _MAX_ELEMENTS and shapes.dtype(types[name]).kind in "iubf":
                values[name] = weights.array(tensor, self.model.folder)
        return types, values

    def run(self, sizes: Mapping[str, Shape], values: Mapping[str, Array]) -> "ShapePropagation":
        """Propagate the input shapes `sizes`, and the known input `values`, through the whole graph."""
        forecast = ShapePropagation(self, sizes, values)
        for _ in forecast.steps():
            pass
        return forecast

    def infer(self, node: NodeProto, types: shapes.Types, values: Mapping[str, Array]) -> shapes.Types | None:
        """Infer the types of a node's outputs with ONNX shape inference.

        Return None if inference rejects the inputs, and an empty dict if the operator or an input type is unknown.
        """
        if not defs.has(node.op_type, node.domain) or not all(name in types for name in walk.reads(node)):
            return {}
        data = {}
        for name in node.input:
            if name in values and values[name].size <= _MAX_FOR_INFERENCE:
                data[name] = numpy_helper.from_array(values[name])
        imports = list(self.model.proto.opset_import)
        try:
            schema = defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
            return shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        except shape_inference.InferenceError:
            return None
        except Exception:  # ONNX Runtime accepts nodes that have no ONNX schema, or that violate their schema
            return {}

    def evaluate(self, node: NodeProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Compute a node's outputs with `onnx.reference`, by name. Return an empty dict if the evaluation fails."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and few models need it

        key = node.SerializeToString()
        outputs = list(filter(None, node.output))
        try:
            if key not in self._evaluators:
                graph = GraphProto(node=[node], output=[ValueInfoProto(name=name) for name in outputs])
                self._evaluators[key] = ReferenceEvaluator(graph, opsets=self._opsets)
            with warnings.catch_warnings(action="ignore"):
                results = self._evaluators[key].run(None, dict(feeds))
        except Exception:  # the evaluator passes on any exception from numpy
            return {}
        return {name: value for name, value in zip(outputs, results, strict=False) if isinstance(value, np.ndarray)}


class ShapePropagation:
    """The predicted shape of each tensor, and the value of small tensors, for one set of inputs.

    Propagation continues past incompatible sizes, so that all of them are found.
    """

    def __init__(self, forecaster: ShapePropagator, sizes: Mapping[str, Shape], values: Mapping[str, Array]) -> None:
        self._forecaster = forecaster
        types, constants = forecaster.constants
        self._types = dict(types)
        self.values = {**constants, **values}
        self.constraints: dict[ConstraintKey, SizeConstraint] = {}
        self.refused: list[NodeProto] = []
        """The nodes for which shape inference fails, or gives a negative size."""
        self.visited: list[NodeProto] = []
        for name, declared in forecaster.model.index.inputs.items():
            if declared.type.HasField("tensor_type"):
                self._types[name] = helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, sizes[name])

    def steps(self) -> Iterator[NodeProto]:
        """Propagate through the graph, yielding each node just before it is processed.

        The caller can therefore still change the node's inputs with `assign`.
        """
        return self._propagate(self._forecaster.model.index.nodes)

    def shape(self, name: str) -> Shape | None:
        """Return the shape of a tensor as known so far, or None if its rank is unknown."""
        dims = shapes.dims(self._types.get(name))
        if dims is None:
            return None
        return [size if isinstance(size, int) else None for size in dims]

    def operands(self, node: NodeProto) -> Operands:
        """Return the node together with the shapes and values of its inputs, as known so far."""
        return Operands(node, [self.shape(name) for name in node.input], [self.values.get(name) for name in node.input])

    def assign(self, name: str, value: Array) -> None:
        """Set the value of a tensor, and update its type and shape to match."""
        self.values[name] = value
        self._types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def _propagate(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            if node.op_type == "Constant" or not node.output:
                continue
            yield node
            self.visited.append(node)
            if node.op_type == "If":
                yield from self._branch(node)
                continue
            if node.op_type == "Loop":
                yield from self._first_iteration(node)
            self._step(node)

    def _branch(self, node: NodeProto) -> Iterator[NodeProto]:
        """Propagate through the branch that an If node takes, or through both if its condition is unknown."""
        branches = list(walk.subgraphs(node))
        condition = self.values.get(node.input[0])
        if condition is not None:
            branches = [walk.attribute(node, "then_branch" if condition.all() else "else_branch")]
        results = []
        for branch in branches:
            yield from self._propagate(branch.node)
            results.append([self._types.get(value.name) for value in branch.output])
        for name, inner, one, other in zip(node.output, branches[0].output, results[0], results[-1], strict=False):
            if one is not None and one == other:
                self._types[name] = one
            if condition is not None and inner.name in self.values:
                self.values[name] = self.values[inner.name]

    def _first_iteration(self, node: NodeProto) -> Iterator[NodeProto]:
        """Propagate through the first iteration of a Loop's body."""
        body = walk.attribute(node, "body")
        for outer, inner in zip(node.input[2:], body.input[2:], strict=False):
            if outer in self._types:
                self._types[inner.name] = self._types[outer]
        yield from self._propagate(body.node)

    def _step(self, node: NodeProto) -> None:
        """Record one node's constraints, infer its output types, and compute its outputs if they are small."""
        operands = self.operands(node)
        types = {name: self._types[name] for name in walk.reads(node) if name in self._types}
        for number, constraint in enumerate(constraints.of(operands)):
            self.constraints[node.output[0], number] = constraint
            if constraint.place and constraint.left is not None and not constraint.is_met:
                # Continue as if the size matched, so that incompatible sizes at later nodes are found too.
                slot, axis = constraint.place
                types[node.input[slot]] = _resized(types[node.input[slot]], axis, constraint.left)
        for name in node.output:
            self._types.pop(name, None)  # a sibling branch may have used the name
            self.values.pop(name, None)
        inferred = self._forecaster.infer(node, types, self.values)
        if inferred is None or any(map(_has_negative_size, inferred.values())):
            self.refused.append(node)
            return
        for name, found in inferred.items():
            if name and found.WhichOneof("value"):
                self._types[name] = found
        for name, value in self._small_results(operands).items():
            if value.dtype.kind in "iubf":
                self.assign(name, value)

    def _small_results(self, operands: Operands) -> dict[str, Array]:
        """Compute a node's outputs if they are small, deterministic and computable. Otherwise return an empty dict."""
        node = operands.node
        if node.op_type in _SHAPE_ONLY_OPERATORS:
            return _shape_or_size_output(operands)
        count = constraints.elements(self.shape(node.output[0]) or ())
        if (count or 0) > _MAX_ELEMENTS or tags.is_random(node) or any(walk.subgraphs(node)):
            return {}
        names = list(filter(None, node.input))
        if node.output[0] not in self._types or not all(name in self.values for name in names):
            return {}
        return self._forecaster.evaluate(node, {name: self.values[name] for name in names})


def _shape_or_size_output(operands: Operands) -> dict[str, Array]:
    """Compute the output of a Shape or Size node. Return an empty dict if a needed size is unknown."""
    node = operands.node
    shape = operands.shapes[0]
    if shape is None:
        return {}
    shape = shape[walk.attribute(node, "start") : walk.attribute(node, "end")]
    count = constraints.elements(shape)
    if count is None or count > np.iinfo(np.int64).max:
        return {}
    return {node.output[0]: np.array(shape if node.op_type == "Shape" else count, np.int64)}


def _has_negative_size(inferred: TypeProto) -> bool:
    """Return True if the type has a negative dimension, as inference gives for a kernel wider than its input."""
    return any(dim.dim_value < 0 for dim in inferred.tensor_type.shape.dim)


def _resized(declared: TypeProto, axis: int, size: int) -> TypeProto:
    """Return a copy of the tensor type with one axis set to `size`."""
    dims = list(shapes.dims(declared) or ())
    dims[axis] = size
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, dims)
