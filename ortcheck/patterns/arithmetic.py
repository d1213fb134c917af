"""Evaluates single ONNX nodes in numpy, with every float in double precision.

Fusion patterns use this to test what a small group of nodes computes. `onnx.reference` would do the same, but importing
it takes longer than finding all the fusion sites of a model should.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ortcheck.graph import walk
from ortcheck.graph.walk import Array

MAX_ELEMENTS = 1 << 20
"""The size limit for constants and broadcast results, which bounds the time and memory of an evaluation."""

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
    """Cast to float64 if the node's target type is a float, and otherwise to int64."""
    return widened(x.astype(np.float64 if _is_float(walk.attribute(node, "to")) else np.int64))


def _is_float(element_type: int) -> bool:
    return helper.tensor_dtype_to_np_dtype(element_type).kind not in "iub"


def _reshape(_node: NodeProto, x: Array, shape: Array) -> Array:
    # In ONNX, a size of 0 copies the input's size on that axis.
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
    "GlobalAveragePool": lambda _node, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "Reshape": _reshape,
    "Shape": _shape,
    "Squeeze": lambda node, x, given=None: np.squeeze(x, axes_of(node, given)),
    "Unsqueeze": lambda node, x, given=None: np.expand_dims(x, axes_of(node, given) or ()),
}
OPERATORS = frozenset({*_ELEMENTWISE, *_REDUCTIONS, *_WITH_ATTRIBUTES})
"""The operators that `evaluate` supports, and so the only ones that a formula may contain."""


def is_known(node: NodeProto) -> bool:
    """Return True if `evaluate` supports the node's operator."""
    return node.op_type in OPERATORS and node.domain in walk.STANDARD_DOMAINS


def axes_of(node: NodeProto, given: Array | None) -> tuple[int, ...] | None:
    """Return the node's axes, or None if it specifies none.

    The axes are an attribute in older opsets. In newer opsets they are an input, whose value is passed as `given`.
    """
    axes = walk.attribute(node, "axes", given)
    return None if axes is None else tuple(int(axis) for axis in np.ravel(axes))


def widened(value: Array) -> Array:
    """Convert a float array of any width to float64, and return an integer or boolean array unchanged."""
    return value if value.dtype.kind in "iub" else value.astype(np.float64, copy=False)


def evaluate(node: NodeProto, values: Mapping[str, Array | None]) -> Array | None:
    """Compute the output of a supported node from `values`, which maps tensor names to arrays.

    Return None if an input is missing, if the inputs are not valid for the operator, or if a broadcast is too large.
    """
    if any(values.get(name) is None for name in node.input if name):
        return None
    inputs = [values.get(name) for name in node.input]
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_apply(node, inputs))
    except (ValueError, TypeError, IndexError, KeyError):
        return None


def _apply(node: NodeProto, inputs: list[Any]) -> Any:
    """Run the numpy function for the node's operator, and raise if the inputs are invalid or too large."""
    operator = node.op_type
    if operator in _REDUCTIONS:
        axes = axes_of(node, inputs[1] if len(inputs) > 1 else None)
        return _REDUCTIONS[operator](inputs[0], axis=axes, keepdims=bool(walk.attribute(node, "keepdims", 1)))
    if operator in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[operator](node, *inputs)
    if operator == "Max" and len(inputs) != 2:  # np.maximum would treat a third input as its output buffer
        raise ValueError(operator)
    shapes = [np.shape(value) for value in inputs]
    if operator == "Expand":
        shapes[1] = tuple(inputs[1])
    if math.prod(np.broadcast_shapes(*shapes)) > MAX_ELEMENTS:
        raise ValueError(operator)
    return _ELEMENTWISE[operator](*inputs)
