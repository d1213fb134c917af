"""Finds the outputs that hold labels in another type than their own, such as class ids cast to uint8 or to float."""

from ortcheck.graph.index import Index
from ortcheck.graph.model import Model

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


def _reads_only(index: Index, position: int, labels: set[str]) -> bool:
    operands = [name for name in index.reads[position] if name in index.value_dependent]
    return bool(operands) and labels.issuperset(operands)
