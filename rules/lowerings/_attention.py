"""The steps that all attention operators share, as ONNX nodes and again in numpy.

Queries, keys and values have the shape [batch, heads, tokens, head size] here.
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

MICROSOFT = "com.microsoft"
_MASKED = -1000  # a bias at or below this hides a key


def has_only(node: NodeProto, supported: set[str], defaults: Mapping[str, object]) -> bool:
    """Return True if each of the node's attributes is `supported`, or has its value from `defaults`.

    These operators gain attributes with most releases, so an unknown one must stop the lowering.
    """
    return all(one.name in supported or attribute(node, one.name) == defaults.get(one.name) for one in node.attribute)


def require(*conditions: object) -> None:
    """Raise `NotCoveredError` unless all conditions hold."""
    if not all(conditions):
        raise NotCoveredError


def given(use: NodeWithInputs, count: int) -> list[Array | None]:
    """Return the node's first `count` inputs, with floats in float64. Raise `NotCoveredError` for other precisions."""
    require(use.x.dtype in (np.float32, np.float16))
    values = [*use.operands, *[None] * count][:count]
    return [value.astype(np.float64) if value is not None and value.dtype.kind == "f" else value for value in values]


def split_heads(x: Tensor, heads: int, head_size: int) -> Tensor:
    """Turn [batch, tokens, heads * head size] into [batch, heads, tokens, head size]."""
    return x.op("Reshape", [0, 0, heads, head_size]).op("Transpose", perm=[0, 2, 1, 3])


def join_heads(x: Tensor, width: int) -> Tensor:
    """Turn [batch, heads, tokens, head size] into [batch, tokens, width]."""
    return x.op("Transpose", perm=[0, 2, 1, 3]).op("Reshape", [0, 0, width])


def after(past: Tensor | None, new: Tensor) -> Tensor:
    """Return the cached keys or values followed by the new ones."""
    return past.op("Concat", new, axis=2) if past else new


def for_each_head(x: Tensor, heads: int, shared_heads: int) -> Tensor:
    """Repeat each key or value head for the query heads that share it."""
    sources = [head * shared_heads // heads for head in range(heads)]
    return x if heads == shared_heads else x.op("Gather", sources, axis=1)


def scores_of(query: Tensor, key: Tensor, scale: float, softcap: float = 0) -> Tensor:
    """Return the scaled product of each query with each key, limited smoothly to `softcap` if that is set."""
    scores = (query * scale).op("MatMul", key.op("Transpose", perm=[0, 1, 3, 2]))
    return (scores / softcap).op("Tanh") * softcap if softcap else scores


def hiding_later_keys(scores: Tensor, first_position: Tensor | int) -> Tensor:
    """Hide the keys that follow each query. `first_position` is the index of the first query's own key."""
    positions = scores.size(2).range().op("Reshape", [-1, 1]) + first_position
    return positions.op("Less", scores.size(3).range()).op("Where", -np.inf, scores)


def split_array(x: Array, heads: int) -> Array:
    """Turn [batch, tokens, heads * head size] into [batch, heads, tokens, head size]."""
    require(x.ndim == 3, heads > 0 and x.shape[-1] % heads == 0)
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_array(x: Array) -> Array:
    """Turn [batch, heads, tokens, head size] into [batch, tokens, heads * head size]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def extended_array(past: Array | None, new: Array) -> Array:
    """Return the cached keys or values followed by the new ones."""
    if past is None:
        return new
    require(past.ndim == 4 and np.delete(past.shape, 2).tolist() == np.delete(new.shape, 2).tolist())
    return np.concatenate([past, new], axis=2)


def causal_bias(queries: int, keys: int, first_position: int) -> Array:
    """Return a [queries, keys] matrix that is 0 where a query may see a key, and minus infinity elsewhere."""
    return np.where(np.tri(queries, keys, first_position, dtype=bool), 0, -np.inf)


def total_bias(query: Array, key: Array, biases: list[Array]) -> Array:
    """Add up the biases of the scores. Raise `NotCoveredError` if they do not fit, or leave a query without any key.

    For such a query, releases return zeros, NaN or the mean of the values, and no model relies on the result.
    """
    total = np.zeros((1, 1, query.shape[2], key.shape[2]))
    full = (*query.shape[:3], key.shape[2])
    for bias in biases:
        fits = all(size in (1, whole) for size, whole in zip(bias.shape[::-1], full[::-1], strict=False))
        require(0 < bias.ndim <= len(full) and fits and bias.shape[-1] == full[-1])
        total = total + bias
    require(key.size, (total > _MASKED).any(axis=-1).all())
    return total


def attend_arrays(query: Array, key: Array, value: Array, bias: Array, scale: float, softcap: float = 0) -> Array:
    """Compute attention in numpy, one query head at a time."""
    group = query.shape[1] // key.shape[1]
    bias = np.broadcast_to(bias, (*query.shape[:3], key.shape[2]))
    heads = []
    for head in range(query.shape[1]):
        scores = scale * np.einsum("bqd,bkd->bqk", query[:, head], key[:, head // group])
        scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias[:, head]
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        heads.append(weights / weights.sum(axis=-1, keepdims=True) @ value[:, head // group])
    return np.stack(heads, axis=1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, sizes: tuple[int, int], *, interleaved: bool) -> Tensor:
    """Apply a rotary position embedding. `cos` and `sin` have the shape [batch, tokens, pairs].

    `sizes` holds the number of pairs that are rotated, and the head size.
    """
    pairs, head_size = sizes
    places = range(2 * pairs)
    pair_of = [place // 2 if interleaved else place % pairs for place in places]
    partners = [place ^ 1 if interleaved else (place + pairs) % (2 * pairs) for place in places]
    signs = x.constant([-1 if place < partner else 1 for place, partner in zip(places, partners, strict=True)])
    cos, sin = (table.op("Gather", pair_of, axis=2).op("Reshape", [0, 1, -1, 2 * pairs]) for table in (cos, sin))
    result = x.op("Slice", [0], [2 * pairs], [3]) * cos + x.op("Gather", partners, axis=3) * signs * sin
    if 2 * pairs == head_size:
        return result
    return result.op("Concat", x.op("Slice", [2 * pairs], [head_size], [3]), axis=3)


def rotated_array(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Apply a rotary position embedding in numpy, as a product of complex numbers."""
    pairs = cos.shape[-1]
    real = np.s_[..., 0 : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    imaginary = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]
    turned = (x[real] + 1j * x[imaginary]) * (cos + 1j * sin)[:, None]
    result = x.copy()
    result[real], result[imaginary] = turned.real, turned.imag
    return result
