"""Follows shapes and small values through a graph, without a trial."""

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
from ortcheck.inputs import demands
from ortcheck.inputs.demands import Demand, Operands, Shape

DemandKey = tuple[str, int]
"""A node's first output, and the number of one of its demands."""

_MAX_ELEMENTS = 1 << 18
_MAX_FOR_INFERENCE = 64  # no operator takes its output's shape from a longer value
_OF_SHAPE_ALONE = ("Shape", "Size")


class Forecaster:
    """Holds what all the forecasts for one model share."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._opsets = {entry.domain: entry.version for entry in model.proto.opset_import}
        self._opsets[""] = walk.opset(model.proto)
        self._evaluators: dict[bytes, Any] = {}

    @cached_property
    def constants(self) -> tuple[shapes.Types, dict[str, Array]]:
        """The types of all the model's constants, and the values of the small ones."""
        types = {}
        values = {}
        for name, tensor in walk.constants(self.model.proto).items():
            types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if math.prod(tensor.dims) <= _MAX_ELEMENTS and shapes.dtype(types[name]).kind in "iubf":
                values[name] = weights.array(tensor, self.model.folder)
        return types, values

    def run(self, sizes: Mapping[str, Shape], values: Mapping[str, Array]) -> "Forecast":
        """The whole forecast for inputs of these shapes, some of which have these values."""
        forecast = Forecast(self, sizes, values)
        for _ in forecast.steps():
            pass
        return forecast

    def infer(self, node: NodeProto, types: shapes.Types, values: Mapping[str, Array]) -> shapes.Types | None:
        """The types of the outputs, as far as ONNX can tell. None if it refuses the inputs."""
        if not defs.has(node.op_type, node.domain) or not all(name in types for name in walk.reads(node)):
            return {}
        data = {
            name: numpy_helper.from_array(values[name])
            for name in node.input
            if name in values and values[name].size <= _MAX_FOR_INFERENCE
        }
        imports = list(self.model.proto.opset_import)
        try:
            schema = defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
            return shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        except shape_inference.InferenceError:
            return None
        except Exception:  # ONNX Runtime takes nodes that ONNX has no schema for, or that break it
            return {}

    def evaluate(self, node: NodeProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by ONNX's reference implementation. Empty where that fails."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and few models need it

        key = node.SerializeToString()
        outputs = list(filter(None, node.output))
        try:
            if key not in self._evaluators:
                graph = GraphProto(node=[node], output=[ValueInfoProto(name=name) for name in outputs])
                self._evaluators[key] = ReferenceEvaluator(graph, opsets=self._opsets)
            with warnings.catch_warnings(action="ignore"):
                results = self._evaluators[key].run(None, dict(feeds))
        except Exception:  # it raises whatever numpy does
            return {}
        return {name: value for name, value in zip(outputs, results, strict=False) if isinstance(value, np.ndarray)}


class Forecast:
    """What one sample makes of each tensor. It goes on past sizes that clash, so that it finds all of them."""

    def __init__(self, forecaster: Forecaster, sizes: Mapping[str, Shape], values: Mapping[str, Array]) -> None:
        self._forecaster = forecaster
        types, constants = forecaster.constants
        self._types = dict(types)
        self.values = {**constants, **values}
        self.demands: dict[DemandKey, Demand] = {}
        self.refused: list[NodeProto] = []
        """The nodes whose inputs are wrong in some other way."""
        self.visited: list[NodeProto] = []
        for name, declared in forecaster.model.index.inputs.items():
            if declared.type.HasField("tensor_type"):
                self._types[name] = helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, sizes[name])

    def steps(self) -> Iterator[NodeProto]:
        """Work through the graph. Each node is yielded before it is worked out, so its inputs can still change."""
        return self._through(self._forecaster.model.index.nodes)

    def shape(self, name: str) -> Shape | None:
        """What is known so far of the shape of a tensor."""
        dims = shapes.dims(self._types.get(name))
        if dims is None:
            return None
        return [size if isinstance(size, int) else None for size in dims]

    def operands(self, node: NodeProto) -> Operands:
        """The node with what is known so far of its inputs."""
        return Operands(node, [self.shape(name) for name in node.input], [self.values.get(name) for name in node.input])

    def assign(self, name: str, value: Array) -> None:
        """Set the value of a tensor, and with it its type."""
        self.values[name] = value
        self._types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def _through(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            if node.op_type == "Constant" or not node.output:
                continue
            yield node
            self.visited.append(node)
            if node.op_type == "If":
                yield from self._branch(node)
                continue
            if node.op_type == "Loop":
                yield from self._first_trip(node)
            self._step(node)

    def _branch(self, node: NodeProto) -> Iterator[NodeProto]:
        """Both, if the condition is not known."""
        branches = list(walk.subgraphs(node))
        condition = self.values.get(node.input[0])
        if condition is not None:
            branches = [walk.attribute(node, "then_branch" if condition.all() else "else_branch")]
        results = []
        for branch in branches:
            yield from self._through(branch.node)
            results.append([self._types.get(value.name) for value in branch.output])
        for name, inner, one, other in zip(node.output, branches[0].output, results[0], results[-1], strict=False):
            if one is not None and one == other:
                self._types[name] = one
            if condition is not None and inner.name in self.values:
                self.values[name] = self.values[inner.name]

    def _first_trip(self, node: NodeProto) -> Iterator[NodeProto]:
        body = walk.attribute(node, "body")
        for outer, inner in zip(node.input[2:], body.input[2:], strict=False):
            if outer in self._types:
                self._types[inner.name] = self._types[outer]
        yield from self._through(body.node)

    def _step(self, node: NodeProto) -> None:
        operands = self.operands(node)
        types = {name: self._types[name] for name in walk.reads(node) if name in self._types}
        for number, demand in enumerate(demands.of(operands)):
            self.demands[node.output[0], number] = demand
            if demand.place and demand.left is not None and not demand.is_met:
                # Go on as if the size fitted, so that later clashes show too.
                slot, axis = demand.place
                types[node.input[slot]] = _resized(types[node.input[slot]], axis, demand.left)
        for name in node.output:
            self._types.pop(name, None)  # a sibling branch may have used the name
            self.values.pop(name, None)
        inferred = self._forecaster.infer(node, types, self.values)
        if inferred is None or any(map(_has_negative_size, inferred.values())):
            self.refused.append(node)
            return
        self._types |= {name: found for name, found in inferred.items() if name and found.WhichOneof("value")}
        for name, value in self._small_results(operands).items():
            if value.dtype.kind in "iubf":
                self.assign(name, value)

    def _small_results(self, operands: Operands) -> dict[str, Array]:
        node = operands.node
        if node.op_type in _OF_SHAPE_ALONE:
            return _measured(operands)
        count = demands.elements(self.shape(node.output[0]) or ())
        if (count or 0) > _MAX_ELEMENTS or tags.is_random(node) or any(walk.subgraphs(node)):
            return {}
        names = list(filter(None, node.input))
        if node.output[0] not in self._types or not all(name in self.values for name in names):
            return {}
        return self._forecaster.evaluate(node, {name: self.values[name] for name in names})


def _measured(operands: Operands) -> dict[str, Array]:
    """The result of Shape or Size."""
    node = operands.node
    shape = operands.shapes[0]
    if shape is None:
        return {}
    shape = shape[walk.attribute(node, "start") : walk.attribute(node, "end")]
    count = demands.elements(shape)
    if count is None or count > np.iinfo(np.int64).max:
        return {}
    return {node.output[0]: np.array(shape if node.op_type == "Shape" else count, np.int64)}


def _has_negative_size(inferred: TypeProto) -> bool:
    """That is what inference makes of a window that is wider than its input."""
    return any(dim.dim_value < 0 for dim in inferred.tensor_type.shape.dim)


def _resized(declared: TypeProto, axis: int, size: int) -> TypeProto:
    dims = list(shapes.dims(declared) or ())
    dims[axis] = size
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, dims)
