"""Rewrites GroupQueryAttention as a rotary embedding, an update of the cache, two MatMuls and a Softmax.

    GroupQueryAttention(q, k, v, past)  ->  MatMul(Softmax(scale * MatMul(q, Transpose(keys)) + causal mask), values)

Each row of the batch has its own number of cached tokens, and its new keys and values are written right after those.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute
from ortcheck.rules.lowerings import _attention as shared

OPERATORS = ("GroupQueryAttention",)
DOMAINS = (shared.MICROSOFT,)
_SUPPORTED = {"num_heads", "kv_num_heads", "scale", "softcap", "do_rotary", "rotary_interleaved"}
# A window is not supported, because releases disagree on whether it counts the query's own token.
_DEFAULTS = {"local_window_size": -1, "smooth_softmax": 0, "qk_output": 0, "causal": 1, "sliding_window_cache": 0}
_LENGTHS, _TOTAL, _COS, _SIN = range(5, 9)  # input positions


def covers(node: NodeProto) -> bool:
    """Return True for a node without a window, a quantized cache, or any input after the rotary tables."""
    needed = _SIN if attribute(node, "do_rotary") else _TOTAL
    has_inputs = len(node.input) > needed and all(node.input[_LENGTHS : needed + 1])
    has_extras = any(node.input[_SIN + 1 :]) or any(node.output[3:])
    return has_inputs and shared.has_only(node, _SUPPORTED, _DEFAULTS) and not has_extras


def lower(use: NodeWithInputs, query: Tensor, *operands: Tensor | None) -> list[Tensor]:
    """Build a GroupQueryAttention's result, and its new key and value caches."""
    key, value, past_key, past_value, lengths, total, cos, sin = [*operands, None, None][:8]
    assert lengths and total
    q, k, _ = _new_arrays(use)
    _cached_lengths(use)  # refuses lengths that do not fit the cache
    heads, shared_heads, head_size = q.shape[1], k.shape[1], q.shape[3]
    if key and value:
        query = shared.split_heads(query, heads, head_size)
        key, value = (shared.split_heads(x, shared_heads, head_size) for x in (key, value))
    else:
        packed = shared.split_heads(query, heads + 2 * shared_heads, head_size)
        query = packed.op("Slice", [0], [heads], [1])
        key, value = (packed.op("Slice", [at], [at + shared_heads], [1]) for at in (heads, heads + shared_heads))

    new = query.size(2)
    lengths = lengths.to(np.float32).op("Reshape", [-1, 1]) + 1
    total = total.op("Reshape", [-1]).item(0)
    cached = (lengths - new) * new.is_below(total)  # a prompt starts at 0, however it is padded
    if cos and sin and use.attribute("do_rotary"):
        cos, sin = (table.op("Gather", (cached + new.range()).ints()) for table in (cos, sin))
        sizes = np.shape(np.asarray(use.operands[_COS]))[1], head_size
        interleaved = bool(use.attribute("rotary_interleaved"))
        query, key = (shared.rotated(x, cos, sin, sizes, interleaved=interleaved) for x in (query, key))
    key, value = _written(past_key, key, cached, total), _written(past_value, value, cached, total)

    keys, values = (shared.for_each_head(x, heads, shared_heads) for x in (key, value))
    scores = shared.scores_of(query, keys, _scale(use, q), use.attribute("softcap", 0))
    scores = shared.hiding_later_keys(scores, cached.op("Reshape", [-1, 1, 1, 1]))
    scores = key.size(2).range().op("Less", lengths.op("Reshape", [-1, 1, 1, 1])).op("Where", scores, -np.inf)
    return [shared.join_heads(scores.op("Softmax", axis=3).op("MatMul", values), heads * head_size), key, value]


def _written(past: Tensor | None, new: Tensor, cached: Tensor, total: Tensor) -> Tensor:
    """Return a cache that holds each row's `cached` tokens, then its new ones, and zeros after that.

    It has room for `total` tokens, or keeps the size of `past` if that is larger.
    """
    if past is None:
        return new
    places = total.op("Max", past.size(2)).range()
    is_cached = places.is_below(cached)
    # The sources are the past, the new tokens and one token of zeros, in this order.
    of_new = past.size(2) + (places - cached).op("Min", new.size(2))
    sources = is_cached * places + (1 - is_cached) * of_new
    joined = shared.after(past, new).op("Pad", [0, 0, 0, 0, 0, 0, 1, 0])
    shape = new.vector([1, new.size(1), 1, new.size(3)])
    return joined.op("GatherElements", sources.ints().op("Reshape", [0, 1, -1, 1]).op("Expand", shape), axis=2)


def independent_result(use: NodeWithInputs) -> Array:
    """Compute the GroupQueryAttention in numpy, one row of the batch at a time."""
    _, _, _, past_key, past_value, _, _, cos, sin = shared.given(use, 9)
    arrays = _new_arrays(use)
    rows = []
    for row, cached in enumerate(_cached_lengths(use)):
        query, key, value = (x[row : row + 1] for x in arrays)
        total = cached + query.shape[2]
        if cos is not None and sin is not None and use.attribute("do_rotary"):
            tables, interleaved = (
                (cos[None, cached:total], sin[None, cached:total]),
                use.attribute("rotary_interleaved"),
            )
            query, key = (shared.rotated_array(x, *tables, interleaved=bool(interleaved)) for x in (query, key))
        if past_key is not None and past_value is not None:
            key = shared.extended_array(past_key[row : row + 1, :, :cached], key)
            value = shared.extended_array(past_value[row : row + 1, :, :cached], value)
        bias = shared.causal_bias(query.shape[2], total, cached)
        rows.append(shared.attend_arrays(query, key, value, bias, _scale(use, query), use.attribute("softcap", 0)))
    return shared.join_array(np.concatenate(rows))


def _scale(use: NodeWithInputs, query: Array) -> float:
    return float(use.attribute("scale") or query.shape[3] ** -0.5)


def _new_arrays(use: NodeWithInputs) -> list[Array]:
    """Return the queries, and the new keys and values, with separate heads."""
    query, key, value = shared.given(use, 3)
    heads, shared_heads = use.attribute("num_heads", 0), use.attribute("kv_num_heads", 0)
    if query is None or not shared_heads or heads % shared_heads:
        raise NotCoveredError
    if key is None or value is None:
        return np.split(shared.split_array(query, heads + 2 * shared_heads), [heads, heads + shared_heads], axis=1)
    shared.require(query.shape[:2] == key.shape[:2], key.shape == value.shape)
    return [shared.split_array(query, heads), *(shared.split_array(x, shared_heads) for x in (key, value))]


def _cached_lengths(use: NodeWithInputs) -> list[int]:
    """Return the number of cached tokens in each row.

    Raises `NotCoveredError` for lengths that do not fit the cache, and for a padded prompt, whose padding has no
    defined result.
    """
    past, lengths, total = use.operand(3), use.operand(_LENGTHS), use.operand(_TOTAL)
    if lengths is None or total is None or lengths.size != len(use.x):
        raise NotCoveredError
    cached = lengths.ravel() + 1 - use.x.shape[1]
    room = 0 if past is None else past.shape[-2]
    shared.require(cached.min() >= 0, cached.max() <= room, lengths.max() < total.max())
    shared.require(past is None or past.dtype == use.x.dtype)
    return [int(length) for length in cached]
