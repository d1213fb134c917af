"""Rewrites ONNX Runtime's own Attention and MultiHeadAttention as two MatMuls and a Softmax.

    MultiHeadAttention(q, k, v, bias, mask)  ->  MatMul(Softmax(scale * MatMul(q, Transpose(k)) + mask), v)

Attention does the same after it has projected one input to the queries, keys and values.
"""

from itertools import accumulate, pairwise

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError
from ortcheck.rules.lowerings import _attention as shared

OPERATORS = ("Attention", "MultiHeadAttention")
DOMAINS = (shared.MICROSOFT,)
_SUPPORTED = {"num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"}
_DEFAULTS = {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0}
_MASK_FILTER_VALUE = -10000.0


def covers(node: NodeProto) -> bool:
    """Return True for a node with unpacked inputs, and without rotary embedding or a cache of fixed size."""
    required, inputs, outputs = (2, 6, 2) if node.op_type == "Attention" else (3, 8, 3)
    has_extras = any(node.input[inputs:]) or any(node.output[outputs:])
    has_inputs = len(node.input) >= required and all(node.input[:required])
    return has_inputs and shared.has_only(node, _SUPPORTED, _DEFAULTS) and not has_extras


def lower(use: NodeWithInputs, *operands: Tensor | None) -> list[Tensor]:
    """Build the node's result, and its new cache."""
    q, k, v, _ = _arrays(use)
    heads = q.shape[1]
    ends = list(pairwise(accumulate([0, *(heads * x.shape[3] for x in (q, k, v))])))
    if use.node.op_type == "Attention":
        x, weights, bias, mask, past, score_bias = [*operands, *[None] * 4][:6]
        assert x
        projected = x.op("MatMul", weights) + (bias or 0)
        parts = [projected.op("Slice", [start], [end], [2]) for start, end in ends]
        past_key, past_value = (past and past.op("Gather", past.scalar(half)) for half in (0, 1))
    else:
        *inputs, bias, mask, score_bias, past_key, past_value = [*operands, *[None] * 5][:8]
        parts = [part for part in inputs if part]
        for number, (start, end) in enumerate(ends):
            if bias and np.ndim(np.asarray(use.operands[number])) == 3:
                parts[number] += bias.op("Slice", [start], [end])
    for number, seen in enumerate((q, k, v)):
        if use.node.op_type == "Attention" or np.ndim(np.asarray(use.operands[number])) == 3:
            parts[number] = shared.split_heads(parts[number], heads, seen.shape[3])

    key, value = shared.after(past_key, parts[1]), shared.after(past_value, parts[2])
    scores = shared.scores_of(parts[0], key, _scale(use, q)) + (score_bias or 0)
    if mask:
        scores += _hidden(use, mask, key) * use.attribute("mask_filter_value", _MASK_FILTER_VALUE)
    if use.attribute("unidirectional"):
        scores = shared.hiding_later_keys(scores, past_key.size(2) if past_key else 0)
    result = shared.join_heads(scores.op("Softmax", axis=3).op("MatMul", value), heads * v.shape[3])
    if use.node.op_type == "Attention" and any(use.node.output[1:]):
        return [result, key.with_first_axis().op("Concat", value.with_first_axis(), axis=0)]
    return [result, key, value]


def _hidden(use: NodeWithInputs, mask: Tensor, key: Tensor) -> Tensor:
    """Return a tensor that broadcasts with the scores, and is 1 for each key that the mask hides."""
    rank = np.ndim(np.asarray(use.operands[_mask_position(use)]))
    mask = mask.to(np.float32)
    if rank == 1:  # the number of keys in each row
        return 1 - key.size(2).range().is_below(mask.op("Reshape", [-1, 1, 1, 1]))
    return mask.is_below(1).op("Reshape", mask.vector([mask.size(0), 1, -1, key.size(2)]))


def independent_result(use: NodeWithInputs) -> Array:
    """Compute the node's result in numpy."""
    query, key, value, bias = _arrays(use)
    return shared.join_array(shared.attend_arrays(query, key, value, bias, _scale(use, query)))


def _scale(use: NodeWithInputs, query: Array) -> float:
    return float(use.attribute("scale") or query.shape[3] ** -0.5)


def _mask_position(use: NodeWithInputs) -> int:
    return 3 if use.node.op_type == "Attention" else 4


def _arrays(use: NodeWithInputs) -> tuple[Array, Array, Array, Array]:
    """Return the queries, all keys and all values with separate heads, and the bias of the scores.

    Raises `NotCoveredError` if the inputs do not fit together, or have a form that the lowering does not support.
    """
    inputs = shared.given(use, 8)
    if use.node.op_type == "Attention":
        past = inputs[4]
        shared.require(past is None or past.shape[:1] == (2,))
        (query, key, value), pasts = _projected(use), [None, None] if past is None else list(past)
    else:
        (query, key, value), pasts = _biased(use), inputs[6:]
    cached = 0 if pasts[0] is None else pasts[0].shape[2]
    shared.require(key.shape[2] == query.shape[2] or not use.attribute("unidirectional"))
    key, value = shared.extended_array(pasts[0], key), shared.extended_array(pasts[1], value)
    shared.require(query.shape[:2] == key.shape[:2], key.shape[:3] == value.shape[:3], query.shape[3] == key.shape[3])

    biases = [] if inputs[5] is None else [inputs[5]]
    if (mask := inputs[_mask_position(use)]) is not None:
        shared.require(mask.ndim in (1, 2, 3) and len(mask) == len(query), mask.size)
        visible = np.arange(key.shape[2]) < mask[:, None] if mask.ndim == 1 else mask > 0
        hidden = ~visible.reshape(len(mask), 1, -1, visible.shape[-1])
        biases.append(np.where(hidden, use.attribute("mask_filter_value", _MASK_FILTER_VALUE), 0))
    if use.attribute("unidirectional"):
        biases.append(shared.causal_bias(query.shape[2], key.shape[2], cached))
    return query, key, value, shared.total_bias(query, key, biases)


def _projected(use: NodeWithInputs) -> list[Array]:
    """Return the queries and the new keys and values of an Attention node, with separate heads."""
    x, weights, bias = shared.given(use, 3)
    if x is None or weights is None or weights.ndim != 2 or x.shape[2:] != weights.shape[:1]:
        raise NotCoveredError
    widths = use.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    shared.require(len(widths) == 3, sum(widths) == weights.shape[1], bias is None or bias.shape == weights.shape[1:])
    parts = np.split(x @ weights + (0 if bias is None else bias), np.cumsum(widths[:2]), axis=2)
    return [shared.split_array(part, use.attribute("num_heads", 0)) for part in parts]


def _biased(use: NodeWithInputs) -> list[Array]:
    """Return the queries and the new keys and values of a MultiHeadAttention node, with separate heads."""
    *inputs, bias = shared.given(use, 4)
    shared.require(use.x.ndim == 3)
    parts, start = [], 0
    for x in map(np.asarray, inputs):
        if x.ndim == 4:  # keys and values that come from a cache have their bias already
            parts.append(x)
            continue
        shared.require(x.ndim == 3 and (bias is None or len(bias) >= start + x.shape[2]))
        own_bias = 0 if bias is None else bias[start : start + x.shape[2]]
        parts.append(shared.split_array(x + own_bias, use.attribute("num_heads", 0)))
        start += x.shape[2]
    return parts
