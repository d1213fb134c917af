"""Guesses what an output holds, such as class scores or a cache, and measures how well two sets of scores agree."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Values

_SCORE_NAMES = re.compile("logit|prob|score|class", re.IGNORECASE)
_FEATURE_NAMES = re.compile("emb|feat|hidden|latent|pool|vector", re.IGNORECASE)
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QGemm", "QLinearMatMul")
_AFTER_A_PRODUCT = ("Add", "Cast", "DequantizeLinear", "Identity", "Mul", "QuantizeLinear")
_SQUASHING = frozenset({"HardSigmoid", "QLinearSigmoid", "QLinearSoftmax", "Sigmoid", "Softmax"})
_WITH_WEIGHTS = frozenset({*_PRODUCTS, "Conv", "ConvInteger", "ConvTranspose", "MatMulNBits", "QLinearConv"})
_CACHE_OUTPUT = re.compile(r"^present|past_key|cache", re.IGNORECASE)


def without_kv_cache(names: Iterable[str]) -> list[str]:
    """Return the output names other than a decoder's key-value cache, which only the model itself reads.

    If every output looks like a cache, all names are returned.
    """
    names = list(names)
    return [name for name in names if not _CACHE_OUTPUT.search(name)] or names


def may_hold_probabilities(model: Model, name: str) -> bool:
    """Return True if a Sigmoid or Softmax follows the last layer with weights, so the output may hold probabilities."""
    index = model.index
    layer_outputs: set[str] = set()
    for node in index.nodes:
        if node.op_type in _WITH_WEIGHTS:
            layer_outputs.update(node.output)
    if name in layer_outputs:
        return False
    return any(index.nodes[i].op_type in _SQUASHING for i in index.ancestors([name], stop=layer_outputs))


def are_named_scores(model: Model, name: str) -> bool:
    """Return True if the output's name, or a final Softmax or LogSoftmax, suggests that it holds class scores."""
    return _last_operator(model, name) in ("Softmax", "LogSoftmax") or bool(_SCORE_NAMES.search(name))


def class_axis(model: Model, name: str, values: Sequence[Array]) -> int | None:
    """Return the axis of an output that indexes the classes, or None if the output does not hold class scores."""
    shape = values[0].shape
    if not are_named_scores(model, name):
        return None
    if len(shape) not in (2, 3, 4) or any(value.ndim != len(shape) for value in values):
        return None
    # Per-pixel scores are usually NCHW. They are taken to be NHWC only if the last axis is the shortest.
    axis = 1 if len(shape) == 4 and shape[3] >= min(shape[1:3]) else -1
    return axis if all(value.shape[axis] > 1 for value in values) else None


def agreement(model: Model, runs: Iterable[tuple[Values, Values]]) -> tuple[float | None, float | None]:
    """Return the fraction of rows with the same top class in both runs, and the mean KL divergence per row.

    Both are None if no output holds class scores. The divergence is also None if it is not finite.
    """
    rows = same = 0
    divergence = 0.0
    for want, got in _rows_of_scores(model, runs):
        rows += len(want)
        same += int(np.count_nonzero(want.argmax(axis=-1) == got.argmax(axis=-1)))
        # Rounded probabilities only sum to about 1.
        are_probabilities = want.min() >= 0 and np.allclose(want.sum(axis=-1), 1, atol=0.02)
        exact, other = (_log_probabilities(scores, are_probabilities) for scores in (want, got))
        with np.errstate(invalid="ignore"):
            divergence += float(np.where(np.isfinite(exact), np.exp(exact) * (exact - other), 0).sum())
    if not rows:
        return None, None
    mean = float(f"{max(divergence, 0) / rows:.3g}") if math.isfinite(divergence) else None
    return math.floor(1000 * same / rows) / 1000, mean  # rounded down, so that 1 means all


def _rows_of_scores(model: Model, runs: Iterable[tuple[Values, Values]]) -> Iterator[tuple[Array, Array]]:
    """Yield the baseline's and the candidate's rows of class scores, for each output of each run that holds scores."""
    for wanted, outputs in runs:
        for name, want in wanted.items():
            got = outputs.get(name)
            if _are_scores(model, name, want) and isinstance(got, np.ndarray) and got.shape == want.shape:
                is_counted = want.max(axis=-1) > want.min(axis=-1)  # leaves out padding rows and rows with NaN
                if is_counted.any():
                    yield want[is_counted].astype(np.float64), got[is_counted].astype(np.float64)


def _log_probabilities(scores: Array, are_probabilities: bool) -> Array:
    """Convert rows of probabilities or logits to normalized log probabilities."""
    with np.errstate(all="ignore"):
        # A quantized probability may be exactly 0, which would make every divergence infinite.
        logits = np.log(np.maximum(scores, 1e-9)) if are_probabilities else scores
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _are_scores(model: Model, name: str, value: object) -> bool:
    """Return True if an output appears to hold class scores.

    The evidence is its name, a final Softmax, or being the 2-D result of a final linear layer without a name that
    suggests features.
    """
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim in (2, 3) and value.size):
        return False
    is_last_layer = value.ndim == 2 and _last_operator(model, name) in _PRODUCTS
    return are_named_scores(model, name) or (is_last_layer and not _FEATURE_NAMES.search(name))


def _last_operator(model: Model, name: str) -> str:
    """Return the type of the operator that computes a tensor, skipping any bias, scale, cast or quantizer after it."""
    index = model.index
    operator, tensor = "", name
    while tensor in index.producer:
        node = index.nodes[index.producer[tensor]]
        operator = node.op_type
        if operator not in _AFTER_A_PRODUCT:
            break
        tensor = next((operand for operand in node.input if operand in index.value_dependent), "")
    return str(operator)
