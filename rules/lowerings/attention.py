"""Rewrites ONNX's Attention as two MatMuls and a Softmax.

    Attention(q, k, v, mask)  ->  MatMul(Softmax(scale * MatMul(q, Transpose(k)) + mask), v)

Some releases let a single causal query see every key, where ONNX allows it only the first.
"""

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute
from ortcheck.rules.lowerings import _attention as shared

OPERATORS = ("Attention",)
_SUPPORTED = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softcap", "qk_matmul_output_mode"}
_DEFAULTS = {"left_window_size": -1, "right_window_size": -1, "softmax_precision": 1}


def covers(node: NodeProto) -> bool:
    """Return True for a node without a window, `nonpad_kv_seqlen` or the output of its scores.

    A mask together with `softcap` is left out too, because ONNX has changed which of the two comes first.
    """
    is_ambiguous = attribute(node, "softcap") and any(node.input[3:4])
    has_extras = any(node.input[6:]) or any(node.output[3:])
    return len(node.input) >= 3 and shared.has_only(node, _SUPPORTED, _DEFAULTS) and not (is_ambiguous or has_extras)


def lower(use: NodeWithInputs, query: Tensor, key: Tensor, value: Tensor, *optional: Tensor | None) -> list[Tensor]:
    """Build an Attention's result, and its new key and value caches."""
    mask, past_key, past_value = [*optional, None, None, None][:3]
    q, k, v, _ = _arrays(use)
    if use.x.ndim == 3:
        query, key, value = (
            shared.split_heads(x, seen.shape[1], seen.shape[3]) for x, seen in ((query, q), (key, k), (value, v))
        )
    key, value = shared.after(past_key, key), shared.after(past_value, value)
    keys, values = (shared.for_each_head(x, q.shape[1], k.shape[1]) for x in (key, value))
    scores = shared.scores_of(query, keys, _scale(use, q), use.attribute("softcap", 0))
    if mask:
        is_boolean = np.asarray(use.operands[3]).dtype == bool
        bias = mask.op("Where", 0, -np.inf) if is_boolean else mask
        # A mask that is shorter than the keys hides the rest.
        missing = [0] * (2 * np.ndim(np.asarray(use.operands[3])) - 1)
        scores += bias.op("Pad", bias.vector([*missing, scores.size(3) - bias.size(-1)]), -np.inf)
    if use.attribute("is_causal"):
        scores = shared.hiding_later_keys(scores, past_key.size(2) if past_key else 0)
    weights = scores.op("Softmax", axis=3)
    if mask:  # a query that may see no key gives zeros
        weights = scores.largest([3]).op("Equal", -np.inf).op("Where", 0, weights)
    result = weights.op("MatMul", values)
    return [shared.join_heads(result, q.shape[1] * v.shape[3]) if use.x.ndim == 3 else result, key, value]


def independent_result(use: NodeWithInputs) -> Array:
    """Compute the Attention in numpy."""
    query, key, value, bias = _arrays(use)
    result = shared.attend_arrays(query, key, value, bias, _scale(use, query), use.attribute("softcap", 0))
    return shared.join_array(result) if use.x.ndim == 3 else result


def generated_inputs(use: NodeWithInputs) -> list[Array]:
    """Return a single query for a node whose number of queries is independent of its keys and has no mask."""
    key = use.operand(1)
    is_free = key is not None and key.ndim == use.x.ndim > 2 and key.shape[-2] != use.x.shape[-2]
    return [use.x[..., :1, :]] if is_free and not any(use.node.input[3:]) else []


def _scale(use: NodeWithInputs, query: Array) -> float:
    return float(use.attribute("scale") or query.shape[3] ** -0.5)


def _arrays(use: NodeWithInputs) -> tuple[Array, Array, Array, Array]:
    """Return the queries, all keys and all values with separate heads, and the bias of the scores.

    Raises `NotCoveredError` if the inputs do not fit together.
    """
    query, key, value, mask, past_key, past_value = shared.given(use, 6)
    assert query is not None
    if key is None or value is None or not query.ndim == key.ndim == value.ndim:
        raise NotCoveredError
    if query.ndim != 4:
        query = shared.split_array(query, use.attribute("q_num_heads", 0))
        key, value = (shared.split_array(x, use.attribute("kv_num_heads", 0)) for x in (key, value))
    key, value = shared.extended_array(past_key, key), shared.extended_array(past_value, value)
    shared.require(key.size and query.shape[1] % key.shape[1] == 0, key.shape[:3] == value.shape[:3])
    shared.require(len(query) == len(key), mask is None or mask.dtype.kind in "bf")
    biases = []
    if mask is not None:
        biases.append(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    if use.attribute("is_causal"):
        biases.append(shared.causal_bias(query.shape[2], key.shape[2], 0 if past_key is None else past_key.shape[2]))
    return query, key, value, shared.total_bias(query, key, biases)
