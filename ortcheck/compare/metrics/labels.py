"""Finds the outputs that hold labels in another type than their own, such as class ids cast to uint8 or to float."""

from collections.abc import Sequence

import numpy as np

from ortcheck.compare.metrics.difference import is_discrete
from ortcheck.graph.index import Index
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array

_DECIDING = frozenset(
    """And ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual NonZero Not Or Sign
    Xor""".split()
)
_RECODING = frozenset(
    """Add Cast CastLike Concat Div Expand Flatten Gather Identity Mul OneHot Reshape Slice Squeeze Sub Tile Transpose
    Unsqueeze Where""".split()
)
"""With labels and constants as their operands, these give labels."""


def label_outputs(model: Model) -> frozenset[str]:
    """Those that are computed from decisions alone, with nothing else of the inputs' values in them."""
    index = model.index
    labels: set[str] = set()
    for i in index.working:
        node = index.nodes[i]
        if node.op_type in _DECIDING:
            labels.update(node.output)
        elif node.op_type == "TopK":
            labels.update(node.output[1:])
        elif node.op_type in _RECODING and _reads_only(index, i, labels):
            labels.update(node.output)
    return frozenset(labels.intersection(index.outputs))


def are_labels(model: Model, name: str, value: Array) -> bool:
    """Return True if an output's values are classes or ids, between which there is no near or far."""
    return is_discrete(value.dtype) or name in label_outputs(model)


def background(arrays: Sequence[Array]) -> object:
    """Return the label that fills most of a mask, if there is one. A single label for each row has no background."""
    if all(array.size <= max(array.shape[:1], default=1) for array in arrays):
        return None
    values, counts = np.unique(np.concatenate([array.ravel() for array in arrays]), return_counts=True)
    return values[counts.argmax()] if 2 * counts.max() > counts.sum() else None


def _reads_only(index: Index, position: int, labels: set[str]) -> bool:
    operands = [name for name in index.reads[position] if name in index.value_dependent]
    return bool(operands) and labels.issuperset(operands)
