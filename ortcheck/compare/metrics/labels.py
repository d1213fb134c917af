"""Recognizes outputs that hold labels, including class ids that were cast to uint8 or to float."""

from collections.abc import Sequence

import numpy as np

from ortcheck.compare.metrics.difference import is_discrete
from ortcheck.graph.index import Index
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array

# Operators whose result is a discrete decision.
_DECIDING = frozenset(
    """And ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual NonZero Not Or Sign
    Xor""".split()
)
# Operators whose result is still a label if their inputs are only labels and constants.
_RECODING = frozenset(
    """Add Cast CastLike Concat Div Expand Flatten Gather Identity Mul OneHot Reshape Slice Squeeze Sub Tile Transpose
    Unsqueeze Where""".split()
)


def label_outputs(model: Model) -> frozenset[str]:
    """Return the names of the outputs that depend on the inputs only through decisions, such as ArgMax or Greater."""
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
    """Return True if an output holds classes or ids, for which only equality matters and not distance."""
    return is_discrete(value.dtype) or name in label_outputs(model)


def background(arrays: Sequence[Array]) -> object:
    """Return the label that fills more than half of all elements, as a segmentation mask's background does.

    The result is None if there is no such label, or if the arrays have just one label per row.
    """
    if all(array.size <= max(array.shape[:1], default=1) for array in arrays):
        return None
    values, counts = np.unique(np.concatenate([array.ravel() for array in arrays]), return_counts=True)
    return values[counts.argmax()] if 2 * counts.max() > counts.sum() else None


def _reads_only(index: Index, position: int, labels: set[str]) -> bool:
    """Return True if the node at `position` has input-dependent operands, and all of them are in `labels`."""
    operands = [name for name in index.reads[position] if name in index.value_dependent]
    return bool(operands) and labels.issuperset(operands)
