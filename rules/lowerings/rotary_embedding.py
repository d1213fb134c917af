"""Rewrites RotaryEmbedding, both ONNX's and ONNX Runtime's own, as two products and a sum.

RotaryEmbedding(x, positions)  ->  x * Gather(cos, positions) + partners of x * signs * Gather(sin, positions)
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError
from ortcheck.rules.lowerings import _attention as shared

OPERATORS = ("RotaryEmbedding",)
DOMAINS = ("", shared.MICROSOFT)
_SUPPORTED = {"interleaved", "num_heads", "rotary_embedding_dim"}


def covers(node: NodeProto) -> bool:
    """Return True for a node with its tables, and without a scale or packed batches."""
    return len(node.input) >= 3 and shared.has_only(node, _SUPPORTED, {"is_packed_batching": 0, "scale": 1})


def lower(use: NodeWithInputs, *operands: Tensor | None) -> Tensor:
    """Build a RotaryEmbedding's result."""
    x, cos, sin, positions = ([*operands, None][place] for place in _order(use))
    assert x and cos and sin
    seen, angles, _ = _arrays(use)
    _, heads, _, head_size = seen.shape
    if use.x.ndim == 3:
        x = shared.split_heads(x, heads, head_size)
    if positions:
        if np.ndim(np.asarray(use.operands[_order(use)[3]])) < 2:  # the position of the first token
            positions = (positions.to(np.float32) + x.size(2).range()).op("Reshape", [1, -1]).ints()
        cos, sin = (table.op("Gather", positions) for table in (cos, sin))
    result = shared.rotated(x, cos, sin, (angles.shape[2], head_size), interleaved=bool(use.attribute("interleaved")))
    return shared.join_heads(result, heads * head_size) if use.x.ndim == 3 else result


def independent_result(use: NodeWithInputs) -> Array:
    """Compute the RotaryEmbedding in numpy."""
    result = shared.rotated_array(*_arrays(use), interleaved=bool(use.attribute("interleaved")))
    return shared.join_array(result) if use.x.ndim == 3 else result


def _order(use: NodeWithInputs) -> tuple[int, int, int, int]:
    """Return the input positions of the data, the cosines, the sines and the token positions."""
    return (0, 2, 3, 1) if use.node.domain == shared.MICROSOFT else (0, 1, 2, 3)


def _arrays(use: NodeWithInputs) -> tuple[Array, Array, Array]:
    """Return the data with separate heads, and each token's cosines and sines as [batch, tokens, pairs].

    Raises `NotCoveredError` if the inputs do not fit together.
    """
    x, cos, sin, positions = (shared.given(use, 4)[place] for place in _order(use))
    if x is None or cos is None or sin is None or cos.shape != sin.shape or not cos.size or cos.ndim < 2:
        raise NotCoveredError
    if x.ndim != 4:
        x = shared.split_array(x, use.attribute("num_heads") or x.shape[-1] // (2 * cos.shape[-1]))
    if positions is not None:
        if positions.ndim < 2 and positions.size == 1 and use.node.domain == shared.MICROSOFT:
            positions = np.broadcast_to(positions + np.arange(x.shape[2]), (len(x), x.shape[2]))
        shared.require(positions.size and 0 <= positions.min() <= positions.max() < len(cos))
        cos, sin = cos[positions], sin[positions]
    pairs = (use.attribute("rotary_embedding_dim") or x.shape[3]) // 2
    shared.require(cos.shape[:-1] == (len(x), x.shape[2]), pairs <= cos.shape[-1], 2 * pairs <= x.shape[3])
    return x, cos[..., :pairs], sin[..., :pairs]
