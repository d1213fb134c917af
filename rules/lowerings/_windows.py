"""What Conv, ConvTranspose and the pools have in common: a window that slides over the axes after the channels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NotCoveredError, Use, attribute

Amount = Tensor | int
_MAX_GENERATED = 1 << 20  # elements


@dataclass(frozen=True)
class WindowAxis:
    """The window along one axis."""

    number: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    auto_pad: str

    @property
    def span(self) -> int:
        """From the window's first element to its last."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_same(self) -> bool:
        """Whether the pads follow from the size."""
        return self.auto_pad.startswith("SAME")

    def pads(self, x: Tensor) -> tuple[Amount, Amount]:
        """Explicit ones, before and after."""
        if not self.is_same:
            return self.before, self.after
        if self.stride == 1:
            return self.split(self.span - 1)
        overhang = (x.size(self.number) - 1) % self.stride  # past the start of the last window
        return self.split((self.span - 1 - overhang).op("Max", 0))

    def split(self, total: Amount) -> tuple[Amount, Amount]:
        """Of an odd total, only SAME_UPPER puts the larger part after."""
        smaller = total // 2
        return (smaller, total - smaller) if self.auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def axes_of(node: NodeProto, kernel: Sequence[int]) -> list[WindowAxis]:
    """Pads count only without `auto_pad`."""
    rank = len(kernel)
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * rank
    if {len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise NotCoveredError
    return [
        WindowAxis(2 + i, kernel[i], strides[i], dilations[i], pads[i], pads[rank + i], auto_pad) for i in range(rank)
    ]


def window(use: Use) -> list[WindowAxis]:
    """Of a pool, or of a node whose second operand is the weight."""
    of_weight = list(_kernel_of(use.operand(1)))
    kernel = use.attribute("kernel_shape") or of_weight
    if len(kernel) != use.x.ndim - 2 or (use.node.op_type.startswith("Conv") and kernel != of_weight):
        raise NotCoveredError
    return axes_of(use.node, kernel)


def _kernel_of(weight: Array | None) -> tuple[int, ...]:
    return () if weight is None else weight.shape[2:]


def is_valid(node: NodeProto) -> bool:
    """A node that is not is the model's fault, and no kernel's."""
    kernel, strides, dilations, pads = (
        attribute(node, name, []) for name in ("kernel_shape", "strides", "dilations", "pads")
    )
    ranks = {len(kernel), len(strides), len(dilations), len(pads) / 2} - {0}
    is_known = attribute(node, "auto_pad", "") in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if pads and attribute(node, "auto_pad", "") not in ("", "NOTSET"):
        # ONNX forbids both at once, and to choose one would be a guess. Only a pool's kernel lets zeros pass.
        is_known &= node.op_type.endswith("Pool") and not any(pads)
    return is_known and len(ranks) <= 1 and min([1, *kernel, *strides, *dilations]) > 0 and min([0, *pads]) == 0


def is_same_or_dilated(node: NodeProto) -> bool:
    """Most faults of these kernels are there."""
    return str(attribute(node, "auto_pad", "")).startswith("SAME") or max(attribute(node, "dilations") or [1]) > 1


def variety(use: Use) -> Hashable:
    """What matters of a size is where the last window ends, and whether there is room for one."""
    sizes = use.x.shape[2:]
    fits = tuple(
        (size % axis.stride, size < axis.span, axis.kernel) for size, axis in zip(sizes, window(use), strict=True)
    )
    return fits, use.x.shape[1] == use.attribute("group", 1)


def trial_inputs(node: NodeProto, weight: Array | None) -> list[Array]:
    """At sizes where the last window fits, and where it just does not."""
    kernel = attribute(node, "kernel_shape") or _kernel_of(weight)
    channels = 1
    if weight is not None:
        channels = weight.shape[0] if node.op_type == "ConvTranspose" else weight.shape[1] * attribute(node, "group", 1)
    axes = axes_of(node, kernel)
    sizes = {tuple(axis.span + axis.stride + extra % axis.stride for axis in axes) for extra in (0, 1, 2, -1)}
    random = np.random.default_rng(0)
    fitting = [(1, channels, *size) for size in sorted(sizes) if channels * np.prod(size) <= _MAX_GENERATED]
    return [random.standard_normal(shape, np.float32) for shape in fitting] if axes else []
