"""Rewrites MatMulNBits as a MatMul with dequantized weights.

    MatMulNBits(x, packed, scales, zero_points)  ->  MatMul(x, Transpose((unpacked - zero_points) * scales))

Some kernels leave their output unwritten for blocks of more than 256 weights. After the rewrite, the weights stay
packed in the file, and ONNX Runtime unpacks them during constant folding.
"""

import math

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = ("MatMulNBits",)
DOMAINS = ("com.microsoft",)
_PACKED, _SCALES, _ZERO_POINTS, _GROUPS, _BIAS = range(1, 6)  # input positions
_MIN_BLOCK = 16  # the smallest block size that the operator allows
_MAX_USUAL_BLOCK = 256  # the largest block size that has fast kernels


def covers(node: NodeProto) -> bool:
    """Return True if the node has valid sizes, a power-of-two block size, 2, 4 or 8 bits, and no `g_idx` input."""
    block = attribute(node, "block_size", 0)
    has_sizes = min(attribute(node, "K", 0), attribute(node, "N", 0)) > 0 and attribute(node, "bits", 4) in (2, 4, 8)
    has_operands = len(node.input) > _SCALES and all(node.input[:_ZERO_POINTS]) and not any(node.input[_GROUPS:_BIAS])
    return has_sizes and has_operands and block >= _MIN_BLOCK and block.bit_count() == 1


def is_risky(node: NodeProto) -> bool:
    """Return True if the node's block size is above 256.

    Smaller blocks have fast kernels that may round the activations on purpose, so a difference there is not a fault.
    """
    return bool(attribute(node, "block_size") > _MAX_USUAL_BLOCK)


def lower(use: NodeWithInputs, x: Tensor, packed: Tensor, scales: Tensor, *optional: Tensor | None) -> Tensor:
    """Build a MatMulNBits's result by unpacking and dequantizing the weights, and then applying MatMul."""
    zero_points, _, bias = [*optional, None, None, None][:3]
    rows, blocks, block, bits = _layout(use)
    codes = _unpacked(packed, bits).op("Reshape", [rows, blocks, block])
    offsets: Tensor | int = 1 << (bits - 1)  # the default zero point is the middle of the range
    if zero_points:
        is_packed = np.asarray(use.operands[_ZERO_POINTS]).dtype == np.uint8
        by_row = (_unpacked(zero_points, bits) if is_packed else zero_points).op("Reshape", [rows, -1, 1])
        offsets = by_row.op("Slice", [0], [blocks], [1])
    weights = ((codes - offsets) * scales.op("Reshape", [rows, blocks, 1])).op("Reshape", [rows, -1])
    product = x.op("MatMul", weights.op("Slice", [0], [use.attribute("K")], [1]).op("Transpose"))
    return product + bias if bias else product


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the MatMulNBits in numpy, with the weights dequantized to float64."""
    rows, blocks, block, bits = _layout(use)

    def unpacked(position: int) -> Array:
        bytes_ = np.asarray(use.operand(position)).reshape(rows, -1, 1)
        return np.asarray((bytes_ >> np.arange(0, 8, bits)) & ((1 << bits) - 1)).reshape(rows, -1)

    offsets = np.full((rows, blocks), 1 << (bits - 1))
    if (zero_points := use.operand(_ZERO_POINTS)) is not None:
        offsets = unpacked(_ZERO_POINTS)[:, :blocks] if zero_points.dtype == np.uint8 else zero_points.reshape(rows, -1)
    scales = np.asarray(use.operand(_SCALES), np.float64).reshape(rows, blocks)
    weights = (unpacked(_PACKED) - offsets.repeat(block, axis=1)) * scales.repeat(block, axis=1)
    bias = use.operand(_BIAS)
    return np.asarray(use.x @ weights[:, : use.attribute("K")].T + (0 if bias is None else bias))


def _layout(use: NodeWithInputs) -> tuple[int, int, int, int]:
    """Return the weight's layout as (rows, blocks per row, weights per block, bits per weight).

    Raises `NotCoveredError` if the sizes of the packed weight or the scales do not match the node's attributes.
    """
    rows, block, bits = use.attribute("N"), use.attribute("block_size"), use.attribute("bits", 4)
    blocks = math.ceil(use.attribute("K") / block)
    sizes = [np.size(np.asarray(use.operands[position])) for position in (_PACKED, _SCALES)]
    if sizes != [rows * blocks * block * bits // 8, rows * blocks]:
        raise NotCoveredError
    return rows, blocks, block, bits


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Unpack each byte into one row of `bits`-bit values, with the lowest bits first."""
    divisors = packed.constant([1 << shift for shift in range(0, 8, bits)])
    return (packed.to(np.float32).op("Reshape", [-1, 1]) // divisors) % (1 << bits)
