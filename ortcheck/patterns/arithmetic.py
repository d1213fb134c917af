"""Works out small formulas in numpy, with every float in double precision.

onnx's reference evaluator does not serve: it takes longer to import than a whole inventory may.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ortcheck.graph import walk
from ortcheck.graph.walk import Array

MAX_ELEMENTS = 1 << 20
"""Of any value that is worked out."""

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": np.divide,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Identity": np.asarray,
    "Max": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.float_power,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *terms: sum(terms),
    "Tanh": np.tanh,
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype),
    "Size": np.size,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
}


def _cast(node: NodeProto, x: Array) -> Array:
    return widened(x.astype(np.float64 if _is_float(walk.attribute(node, "to")) else np.int64))


def _is_float(element_type: int) -> bool:
    return helper.tensor_dtype_to_np_dtype(element_type).kind not in "iub"


def _reshape(_node: NodeProto, x: Array, shape: Array) -> Array:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _shape(node: NodeProto, x: Array) -> Array:
    return np.array(x.shape[walk.attribute(node, "start") : walk.attribute(node, "end")], np.int64)


def _clip(node: NodeProto, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    return np.clip(x, walk.attribute(node, "min", low), walk.attribute(node, "max", high))


_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "CastLike": lambda _node, x, _like: x,
    "Clip": _clip,
    "Concat": lambda node, *parts: np.concatenate(parts, walk.attribute(node, "axis")),
    "Gather": lambda node, x, indices: np.take(x, indices, walk.attribute(node, "axis", 0)),
    "Reshape": _reshape,
    "Shape": _shape,
    "Squeeze": lambda node, x, given=None: np.squeeze(x, axes_of(node, given)),
    "Unsqueeze": lambda node, x, given=None: np.expand_dims(x, axes_of(node, given) or ()),
}
OPERATORS = frozenset({*_ELEMENTWISE, *_REDUCTIONS, *_WITH_ATTRIBUTES})
"""Those that a formula may be spelt with."""


def is_known(node: NodeProto) -> bool:
    """Whether `evaluate` can work the node out."""
    return node.op_type in OPERATORS and node.domain in walk.STANDARD_DOMAINS


def axes_of(node: NodeProto, given: Array | None) -> tuple[int, ...] | None:
    """A node's axes, which are an attribute in older opsets and the input `given` in newer ones."""
    axes = walk.attribute(node, "axes", given)
    return None if axes is None else tuple(int(axis) for axis in np.ravel(axes))


def widened(value: Array) -> Array:
    """Floats of any width as float64."""
    return value if value.dtype.kind in "iub" else value.astype(np.float64, copy=False)


def evaluate(node: NodeProto, values: Mapping[str, Array | None]) -> Array | None:
    """The output of a known node. None if an input is not among `values`, or does not fit."""
    if any(values.get(name) is None for name in node.input if name):
        return None
    inputs = [values.get(name) for name in node.input]
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_apply(node, inputs))
    except (ValueError, TypeError, IndexError, KeyError):
        return None


def _apply(node: NodeProto, inputs: list[Any]) -> Any:
    operator = node.op_type
    if operator in _REDUCTIONS:
        axes = axes_of(node, inputs[1] if len(inputs) > 1 else None)
        return _REDUCTIONS[operator](inputs[0], axis=axes, keepdims=bool(walk.attribute(node, "keepdims", 1)))
    if operator in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[operator](node, *inputs)
    if operator == "Max" and len(inputs) != 2:  # numpy would take a third for where to write
        raise ValueError(operator)
    shapes = [np.shape(value) for value in inputs]
    if operator == "Expand":
        shapes[1] = tuple(inputs[1])
    if math.prod(np.broadcast_shapes(*shapes)) > MAX_ELEMENTS:
        raise ValueError(operator)
    return _ELEMENTWISE[operator](*inputs)
