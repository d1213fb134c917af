"""Describes the sliding window of Conv, ConvTranspose and the pooling operators, for their lowerings."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attribute

Amount = Tensor | int
"""A number of elements: an int if it is fixed, or a `Tensor` if it is computed at run time."""
_MAX_GENERATED_ELEMENTS = 1 << 20  # in one generated input; bounds the time and memory of a comparison


@dataclass(frozen=True)
class WindowAxis:
    """The kernel size, stride, dilation and padding of a sliding window along one spatial axis."""

    number: int
    """The index of the axis in the input tensor. The first spatial axis is 2."""
    kernel: int
    stride: int
    dilation: int
    before: int
    """The explicit padding at the start of the axis."""
    after: int
    """The explicit padding at the end of the axis."""
    auto_pad: str

    @property
    def span(self) -> int:
        """The length of the window from its first element to its last, including the gaps from dilation."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_same(self) -> bool:
        """Whether `auto_pad` is SAME_UPPER or SAME_LOWER, so that the padding is derived from the input size."""
        return self.auto_pad.startswith("SAME")

    def pads(self, x: Tensor) -> tuple[Amount, Amount]:
        """Return the padding at the start and at the end of this axis of `x`, with SAME padding made explicit."""
        if not self.is_same:
            return self.before, self.after
        if self.stride == 1:
            return self.split(self.span - 1)
        overhang = (x.size(self.number) - 1) % self.stride  # input elements after the start of the last window
        return self.split((self.span - 1 - overhang).op("Max", 0))

    def split(self, total: Amount) -> tuple[Amount, Amount]:
        """Split a total padding into (start, end). An odd extra element goes at the end only for SAME_UPPER."""
        smaller = total // 2
        return (smaller, total - smaller) if self.auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def axes_of(node: NodeProto, kernel: Sequence[int]) -> list[WindowAxis]:
    """Return the node's window along each spatial axis, given the kernel shape.

    The `pads` attribute is ignored if `auto_pad` is set. Raises `NotCoveredError` if the attributes differ in rank.
    """
    rank = len(kernel)
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    explicit_pads = attribute(node, "pads") if auto_pad == "NOTSET" else None
    pads = explicit_pads or [0] * 2 * rank
    if {len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise NotCoveredError
    return [
        WindowAxis(2 + i, kernel[i], strides[i], dilations[i], pads[i], pads[rank + i], auto_pad) for i in range(rank)
    ]


def window(use: NodeWithInputs) -> list[WindowAxis]:
    """Return the window along each spatial axis, for a pooling node or a node whose second input is the weight.

    Raises `NotCoveredError` if the kernel shape does not match the input's rank or the weight's shape.
    """
    of_weight = list(_kernel_of(use.operand(1)))
    kernel = use.attribute("kernel_shape") or of_weight
    if len(kernel) != use.x.ndim - 2 or (use.node.op_type.startswith("Conv") and kernel != of_weight):
        raise NotCoveredError
    return axes_of(use.node, kernel)


def _kernel_of(weight: Array | None) -> tuple[int, ...]:
    return () if weight is None else weight.shape[2:]


def is_valid(node: NodeProto) -> bool:
    """Return True if the node's kernel shape, strides, dilations and padding attributes are valid in ONNX.

    An invalid node is a fault of the model rather than of a kernel, so it is not lowered.
    """
    kernel, strides, dilations, pads = (
        attribute(node, name, []) for name in ("kernel_shape", "strides", "dilations", "pads")
    )
    ranks = {len(kernel), len(strides), len(dilations), len(pads) / 2} - {0}
    is_known = attribute(node, "auto_pad", "") in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if pads and attribute(node, "auto_pad", "") not in ("", "NOTSET"):
        # ONNX forbids `pads` together with `auto_pad`, and choosing one would be a guess. The exception is that the
        # pooling kernels accept pads that are all zero.
        is_known &= node.op_type.endswith("Pool") and not any(pads)
    return is_known and len(ranks) <= 1 and min([1, *kernel, *strides, *dilations]) > 0 and min([0, *pads]) == 0


def is_same_or_dilated(node: NodeProto) -> bool:
    """Return True if the node has SAME padding or a dilation above 1, where most faults of these kernels occur."""
    return str(attribute(node, "auto_pad", "")).startswith("SAME") or max(attribute(node, "dilations") or [1]) > 1


def grouping_key(use: NodeWithInputs) -> Hashable:
    """Return a key that is equal for input shapes that a sliding-window kernel should treat in the same way.

    For each axis, the key holds where the last window ends, whether one window fits, and the kernel size. It also
    holds whether there is one group per channel.
    """
    fits = []
    for size, axis in zip(use.x.shape[2:], window(use), strict=True):
        fits.append((size % axis.stride, size < axis.span, axis.kernel))
    return tuple(fits), use.x.shape[1] == use.attribute("group", 1)


def generated_inputs(use: NodeWithInputs) -> list[Array]:
    """Generate random inputs, at sizes where the last window fits exactly and at sizes where elements are left over."""
    node, weight = use.node, use.operand(1)
    kernel = attribute(node, "kernel_shape") or _kernel_of(weight)
    channels = 1
    if weight is not None:
        channels = weight.shape[0] if node.op_type == "ConvTranspose" else weight.shape[1] * attribute(node, "group", 1)
    axes = axes_of(node, kernel)
    sizes = set()
    for extra in (0, 1, 2, -1):  # the elements after the last whole window; -1 is one short of another window
        sizes.add(tuple(axis.span + axis.stride + extra % axis.stride for axis in axes))
    random = np.random.default_rng(0)
    fitting = [(1, channels, *size) for size in sorted(sizes) if channels * np.prod(size) <= _MAX_GENERATED_ELEMENTS]
    return [random.standard_normal(shape, np.float32) for shape in fitting] if axes else []
