"""Works out from strides and windows how long a model's inputs must be."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.inputs.usage import Usage

UPSAMPLING = frozenset({"ConvTranspose", "Resize", "Upsample"})
_WINDOWS = frozenset({"Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool"})
_USUAL_WINDOW = 3  # one this small is mostly padded


@dataclass(frozen=True)
class _Path:
    """One way from an input to a tensor."""

    strides: tuple[int, ...] = ()
    """The product of the strides on each axis, the last axis first."""
    gaps: int = 0
    """How many of its nodes change a size by a factor that is not known."""

    @property
    def stride(self) -> int:
        return max(self.strides, default=1)


def least_input_size(usage: Usage) -> int:
    """The input size that leaves one position after the strides, or fills the widest window."""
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
    """The path to each node that computes with the values of one input.

    Paths that meet have the same size there. So the one with the larger stride was stretched back, and does not count:

        x --+------------------------------+-- Mul      stride 1, however often this repeats
            +-- AveragePool(100) -- Tile --+
    """
    paths = {source: _Path()}
    for node in nodes:
        arriving = [paths[name] for name in walk.reads(node) if name in paths]
        if not arriving or node.op_type in ("Shape", "Size"):
            continue
        surest = min(arriving, key=lambda path: (path.gaps, path.stride))
        leaving = _through(node, surest, usage)
        paths |= dict.fromkeys(node.output, leaving)
        if node.op_type in ("Loop", "Scan"):
            paths |= {value.name: leaving for body in walk.subgraphs(node) for value in body.input}
        yield leaving


def _through(node: NodeProto, path: _Path, usage: Usage) -> _Path:
    if node.op_type in _WINDOWS:
        own = reversed(walk.attribute(node, "strides", []))
        return replace(path, strides=tuple(a * b for a, b in zip_longest(path.strides, own, fillvalue=1)))
    if node.op_type in UPSAMPLING:
        return _Path(gaps=path.gaps + 1)
    if node.op_type.startswith(("Reduce", "Global")) or _skips_elements(node, usage):
        return replace(path, gaps=path.gaps + 1)
    return path


def _skips_elements(node: NodeProto, usage: Usage) -> bool:
    """Whether it is a slice such as `x[::2]`."""
    if node.op_type != "Slice" or len(node.input) < 5:
        return False
    steps = usage.value(node.input[4])
    return steps is not None and bool((steps != 1).any())
