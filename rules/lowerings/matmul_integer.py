"""Rewrites a MatMulInteger of uint8 by int8 as one of uint8 by uint8.

    MatMulInteger(x, w, x_zero, w_zero)  ->  MatMulInteger(x, w + 128, x_zero, w_zero + 128)

On an x86 CPU with AVX2 but no VNNI, the first form adds pairs of products in 16 bits, which saturate. The second is
exact. The weights stay as they are in the file, and ONNX Runtime shifts them during constant folding.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError

OPERATORS = ("MatMulInteger",)
_SHIFT = 128


def covers(node: NodeProto) -> bool:
    """Return True if the node has both of its operands."""
    return len(node.input) >= 2 and all(node.input[:2])


def is_risky(node: NodeProto) -> bool:
    """Return False. ONNX Runtime saturates on purpose, so this is cross-checked only for `--target x86-avx2`."""
    return False


def lower(use: NodeWithInputs, x: Tensor, weight: Tensor, *optional: Tensor | None) -> Tensor:
    """Build the same product with unsigned weights."""
    if use.x.dtype != np.uint8 or np.asarray(use.operands[1]).dtype != np.int8:
        raise NotCoveredError
    x_zero, weight_zero = [*optional, None, None][:2]

    def unsigned(signed: Tensor) -> Tensor:
        return (signed.to(np.float32) + _SHIFT).to(np.uint8)

    zero = x.constant(0)
    return x.op("MatMulInteger", unsigned(weight), x_zero or zero.to(np.uint8), unsigned(weight_zero or zero))


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the product in numpy. Return None if the first input has a zero point for each row."""
    x_zero, weight_zero = (0 if value is None else value for value in map(use.operand, (2, 3)))
    if np.size(x_zero) > 1:
        return None
    return np.asarray((use.x.astype(np.float64) - x_zero) @ (np.asarray(use.operands[1], np.float64) - weight_zero))
