"""Rewrites layer, RMS, instance, group and batch normalization with basic arithmetic.

    LayerNormalization(x, scale, bias)  ->  (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * scale + bias

A kernel that computes the variance as E[x * x] - E[x] ** 2 loses precision when the mean is much larger than the
standard deviation. The rewrite subtracts the mean first.
"""

import math
from collections.abc import Hashable

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = (
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)
_BY_LAYER = ("LayerNormalization", "RMSNormalization")
_FIRST_WITH_A_SCALE_PER_CHANNEL = 21  # before this opset, GroupNormalization has one scale per group
_MAX_ROWS = 256  # bounds the time that `grouping_key` spends on estimating the mean and the standard deviation


def covers(node: NodeProto) -> bool:
    """Return True if the node has an input and a scale, a single output, and neither training nor non-spatial mode."""
    is_training = any(node.output[1:]) or attribute(node, "training_mode", 0) or not attribute(node, "spatial", 1)
    return len(node.input) > 1 and all(node.input[:2]) and not is_training


def grouping_key(use: NodeWithInputs) -> Hashable:
    """Return the order of magnitude of the input's mean over its standard deviation, as the key for grouping uses.

    The key is 0 for a ratio below 10, 1 for a ratio below 100, and so on. It is None for an empty input, and for
    BatchNormalization, which computes no statistics. Raises `NotCoveredError` if the input's shape does not suit the
    node.
    """
    if not use.x.size or use.node.op_type == "BatchNormalization":
        return None
    if use.node.op_type not in _BY_LAYER and (use.x.ndim < 2 or use.x.shape[1] % (use.attribute("num_groups") or 1)):
        raise NotCoveredError
    if use.node.op_type in _BY_LAYER and not -use.x.ndim <= use.attribute("axis", -1) < use.x.ndim:
        raise NotCoveredError
    rows = _rows(use, use.x)
    rows = rows[:: math.ceil(len(rows) / _MAX_ROWS)].astype(np.float32)
    with np.errstate(all="ignore"):
        ratios = np.abs(rows.mean(axis=1)) / rows.std(axis=1)
    return int(math.log10(ratios[np.isfinite(ratios)].max(initial=1)))


def lower(use: NodeWithInputs, x: Tensor, scale: Tensor, bias: Tensor | None = None, *stored: Tensor) -> Tensor:
    """Build a normalization's result with basic arithmetic. `stored` is BatchNormalization's mean and variance."""
    operator, rank = use.node.op_type, use.x.ndim
    if operator == "GroupNormalization" and use.opset < _FIRST_WITH_A_SCALE_PER_CHANNEL:
        raise NotCoveredError  # ONNX has deprecated the older form of the operator
    per_channel = [-1] + [1] * (rank - 2)
    if operator == "BatchNormalization":
        mean, variance = (one.op("Reshape", per_channel) for one in stored)
        normal = (x - mean) / (variance + _epsilon(use)).op("Sqrt")
    elif operator == "GroupNormalization":
        groups = x.op("Reshape", [0, use.attribute("num_groups"), -1])
        normal = _normalized(use, groups, [2]).op("Reshape", x.op("Shape"))
    else:
        first = use.attribute("axis", -1) % rank if operator in _BY_LAYER else 2
        normal = _normalized(use, x, list(range(first - rank, 0)))

    if operator not in _BY_LAYER:
        scale, bias = scale.op("Reshape", per_channel), bias and bias.op("Reshape", per_channel)
    return normal * scale + bias if bias else normal * scale


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the normalization in numpy, in float64."""
    operator = use.node.op_type
    x, *others = (None if value is None else value.astype(np.float64) for value in use.operands)
    assert x is not None
    shape = None if operator in _BY_LAYER else (-1, *[1] * (x.ndim - 2))
    # The extra None makes the bias 0 for a node that has no bias input.
    scale, bias, *stored = (0 if value is None else value.reshape(shape or value.shape) for value in [*others, None])
    epsilon = _epsilon(use)
    if operator == "BatchNormalization":
        return np.asarray((x - stored[0]) / np.sqrt(stored[1] + epsilon) * scale + bias)
    rows = _rows(use, x)
    if operator != "RMSNormalization":
        rows = rows - rows.mean(axis=1, keepdims=True)
    normal = rows / np.sqrt(np.mean(rows * rows, axis=1, keepdims=True) + epsilon)
    return np.asarray(normal.reshape(x.shape) * scale + bias)


def _rows(use: NodeWithInputs, x: Array) -> Array:
    """Reshape `x` to a matrix in which each row is one set of elements that the node normalizes together."""
    if use.node.op_type in _BY_LAYER:
        return x.reshape(math.prod(x.shape[: use.attribute("axis", -1)]), -1)
    return x.reshape(len(x) * use.attribute("num_groups", x.shape[1]), -1)


def _normalized(use: NodeWithInputs, x: Tensor, axes: list[int]) -> Tensor:
    """Build `x` normalized over `axes`, without scale and bias. For RMSNormalization, the mean is not subtracted."""
    centred = x if use.node.op_type == "RMSNormalization" else x - x.mean(axes)
    return centred / ((centred * centred).mean(axes) + _epsilon(use)).op("Sqrt")


def _epsilon(use: NodeWithInputs) -> float:
    return float(use.attribute("epsilon", 1e-5))
