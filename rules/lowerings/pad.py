"""Rewrites a Pad in reflect, wrap or edge mode as Gather nodes.

    Pad<mode>(x, pads)  ->  Gather(x, the input index of each output element), for each padded axis

A reflection that is wider than its axis reflects again, as in numpy.
"""

from collections.abc import Hashable

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

OPERATORS = ("Pad",)
_PADS, _AXES = 1, 3  # input positions


def covers(node: NodeProto) -> bool:
    """Return True if the Pad's mode is edge, reflect or wrap."""
    return attribute(node, "mode") in ("edge", "reflect", "wrap")


def grouping_key(use: NodeWithInputs) -> Hashable:
    """Return how many times each axis fits into its larger pad, as the key for grouping similar uses."""
    return tuple(max(pads) // max(use.x.shape[axis], 1) for axis, pads in _widths(use).items())


def is_unusual(use: NodeWithInputs) -> bool:
    """Return True if the node reflects by at least the length of an axis, which frameworks refuse to do."""
    return use.attribute("mode") == "reflect" and any(max(pads) >= use.x.shape[at] for at, pads in _widths(use).items())


def lower(use: NodeWithInputs, x: Tensor, pads: Tensor | None = None, *_: Tensor | None) -> Tensor:
    """Build a Pad's result with one Gather for each padded axis. Raise `NotCoveredError` for negative pads."""
    widths = _widths(use)
    # A negative pad crops, and runtimes and frameworks disagree on whether that happens before or after padding.
    if not widths or min(map(min, widths.values())) < 0:
        raise NotCoveredError
    for place, (axis, (fixed_before, fixed_after)) in enumerate(widths.items()):
        before: Tensor | int = fixed_before
        after: Tensor | int = fixed_after
        if pads and _PADS not in use.constants:
            before, after = pads.item(place), pads.item(len(widths) + place)
        elif not (before or after):
            continue
        size = x.size(axis)
        places = (size + before + after).range() - before
        x = x.op("Gather", _source(places, size, use.attribute("mode")).ints(), axis=axis)
    return x


def independent_result(use: NodeWithInputs) -> Array | None:
    """Compute the Pad with `numpy.pad`."""
    widths = _widths(use)
    return np.asarray(np.pad(use.x, [widths.get(axis, (0, 0)) for axis in range(use.x.ndim)], use.attribute("mode")))


def _widths(use: NodeWithInputs) -> dict[int, tuple[int, int]]:
    """Map each axis to its padding at the start and at the end. The result is empty if the pads do not fit the axes."""
    pads, axes = use.operand(_PADS), use.operand(_AXES)
    amounts = use.attribute("pads", []) if pads is None else pads.ravel().tolist()
    numbers = list(range(use.x.ndim)) if axes is None else [axis % use.x.ndim for axis in axes.ravel().tolist()]
    if len(amounts) != 2 * len(set(numbers)):
        return {}
    return {axis: (amounts[place], amounts[len(numbers) + place]) for place, axis in enumerate(numbers)}


def _source(places: Tensor, size: Tensor, mode: str) -> Tensor:
    """Map each index in `places`, which may lie outside an axis of length `size`, to the input index to copy from."""
    if mode == "wrap":
        return places % size
    last = size - 1
    if mode == "edge":
        return places.clip(0, last)
    return last - abs(places % (2 * last).op("Max", 1) - last)
