"""Estimates how large a model's inputs must be, from the strides and kernel sizes of its convolutions and pools."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.inputs.usage import Usage

UPSAMPLING = frozenset({"ConvTranspose", "Resize", "Upsample"})
_WINDOWS = frozenset({"Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool"})
_USUAL_WINDOW = 3  # a kernel up to this size is usually padded, so it needs no minimum input size


@dataclass(frozen=True)
class _Path:
    """The downsampling along one path from a model input to a tensor."""

    strides: tuple[int, ...] = ()
    """The product of the strides on each axis, the last axis first."""
    unknown_resizes: int = 0
    """The number of nodes on the path that change a size by an unknown factor."""

    @property
    def stride(self) -> int:
        """The largest total stride on any axis."""
        return max(self.strides, default=1)


def least_input_size(usage: Usage) -> int:
    """Estimate the smallest spatial input size: the largest total stride, or the widest kernel if that is larger."""
    nodes = list(walk.with_inner(usage.model.index.nodes))
    windows = [node for node in nodes if node.op_type in _WINDOWS]
    if not windows:
        return 1
    widths = [max(walk.attribute(node, "kernel_shape", [1])) for node in windows]
    sizes = [width for width in widths if width > _USUAL_WINDOW]
    for name in usage.model.index.inputs:
        sizes += [path.stride for path in _paths_from(name, nodes, usage)]
    return max(sizes, default=1)


def _paths_from(source: str, nodes: list[NodeProto], usage: Usage) -> Iterator[_Path]:
    """Yield the accumulated downsampling at each node that computes with the values of the input `source`.

    Where two branches join, their tensors have matching sizes. A branch with a larger stride must therefore have been
    upsampled again before the join, and its stride does not carry on to later nodes:

        x --+------------------------------+-- Mul      total stride 1, however often this block repeats
            +-- AveragePool(100) -- Tile --+
    """
    paths = {source: _Path()}
    for node in nodes:
        arriving = [paths[name] for name in walk.reads(node) if name in paths]
        if not arriving or node.op_type in ("Shape", "Size"):
            continue
        # Continue with the branch that has the fewest unknown size changes, and then the smallest stride.
        most_reliable = min(arriving, key=lambda path: (path.unknown_resizes, path.stride))
        leaving = _extend_path(node, most_reliable, usage)
        paths |= dict.fromkeys(node.output, leaving)
        if node.op_type in ("Loop", "Scan"):
            paths |= {value.name: leaving for body in walk.subgraphs(node) for value in body.input}
        yield leaving


def _extend_path(node: NodeProto, path: _Path, usage: Usage) -> _Path:
    """Return the path extended by one node. Upsampling resets the strides."""
    if node.op_type in _WINDOWS:
        own = reversed(walk.attribute(node, "strides", []))
        return replace(path, strides=tuple(a * b for a, b in zip_longest(path.strides, own, fillvalue=1)))
    if node.op_type in UPSAMPLING:
        return _Path(unknown_resizes=path.unknown_resizes + 1)
    if node.op_type.startswith(("Reduce", "Global")) or _skips_elements(node, usage):
        return replace(path, unknown_resizes=path.unknown_resizes + 1)
    return path


def _skips_elements(node: NodeProto, usage: Usage) -> bool:
    """Return True if the node is a Slice with a constant step other than 1, such as `x[::2]`."""
    if node.op_type != "Slice" or len(node.input) < 5:
        return False
    steps = usage.value(node.input[4])
    return steps is not None and bool((steps != 1).any())
