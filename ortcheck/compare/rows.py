"""Finds the node at which a row starts to depend on its batch, or a text on its padding.

The model runs on the `whole` input and on its leading `part`: the first row, or the tokens before the padding.
"""

from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import difference_of
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

DYNAMIC_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"})
_TENSORS_PER_PROBE = 32  # more tensors in one run need fewer runs, but more memory
# A tensor that changes by less than this fraction of the output's change is not the cause. It is small because a
# quantizer's first step is amplified by all later layers.
SHARE_OF_EFFECT = 0.01


def first_dependent_node(runtime: Runtime, model: Model, whole: Sample, part: Sample, effect: float) -> int | None:
    """Return the position of the first node whose result for `part` changes within `whole`, or None if none is found.

    `effect` is the relative change that was seen at the outputs.
    """
    index = model.index
    names: list[str] = []
    for i in index.working:
        names.extend(name for name in index.nodes[i].output if name in index.value_dependent)
    min_change = SHARE_OF_EFFECT * min(effect, 1)
    for start in range(0, len(names), _TENSORS_PER_PROBE):
        chunk = names[start : start + _TENSORS_PER_PROBE]
        values = runtime.probe(model, [whole, part], chunk)
        for name in chunk:
            if _change(values.get(part, {}).get(name), values.get(whole, {}).get(name)) > min_change:
                return index.producer[name]
    return None


def leading_block(whole: Any, part: Any) -> Any:
    """Return the leading elements of the array `whole` in the shape of `part`, or None if `part` does not fit in it."""
    if not (isinstance(part, np.ndarray) and isinstance(whole, np.ndarray) and part.ndim == whole.ndim and part.size):
        return None
    if any(small > large for small, large in zip(part.shape, whole.shape, strict=True)):
        return None
    return np.asarray(whole[tuple(map(slice, part.shape))])


def _change(part: Any, whole: Any) -> float:
    """Return how far a tensor of the part is from its place in the whole, or 0 if that place is not known."""
    block = leading_block(whole, part)
    if block is None:
        return 0
    places = [block]
    grown = [axis for axis, size in enumerate(part.shape) if whole.shape[axis] != size]
    if len(grown) == 1 and whole.shape[grown[0]] % part.shape[grown[0]] == 0:
        # The batch axis may have been merged into another axis as its inner part. The first row is then strided.
        (axis,) = grown
        places.append(np.take(whole, range(0, whole.shape[axis], whole.shape[axis] // part.shape[axis]), axis))
    return min(difference_of(part, place).size for place in places)
