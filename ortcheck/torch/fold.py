"""A translation of `fold` for the TorchScript exporter, whose own crashes on a dynamic size and misorders the pads."""

import math
from typing import Any

import torch
from torch.onnx import symbolic_helper

_OPSET_OF_COL2IM = 18
OLDEST_OPSET = 10  # before it, Slice takes only constant bounds

JitGraph = Any
"""The exporter's `GraphContext`, which it does not make public."""
Value = torch._C.Value


def translate(
    g: JitGraph, blocks: Value, image_size: Value, kernel: Value, dilation: Value, padding: Value, stride: Value
) -> Value:
    """`aten::col2im`: sums blocks of [batch, channels * kernel elements, count] into images."""
    dilations, pads, strides = (_pair(value) for value in (dilation, padding, stride))
    has_batch = symbolic_helper._get_tensor_rank(blocks) != 2
    batch = blocks if has_batch else symbolic_helper._unsqueeze_helper(g, blocks, [0])
    if g.opset >= _OPSET_OF_COL2IM:
        # ONNX lists the start of every axis, and then the end of every axis.
        images = g.op("Col2Im", batch, image_size, kernel, dilations_i=dilations, pads_i=pads * 2, strides_i=strides)
    else:
        images = _by_convolution(g, batch, image_size, _pair(kernel), dilations, pads, strides)
    # The exporter cannot infer the rank, and later translations ask for it.
    images.setType(blocks.type().with_sizes([None] * 4))
    return images if has_batch else symbolic_helper._squeeze_helper(g, images, [0])  # type: ignore[no-any-return]


def _by_convolution(
    g: JitGraph,
    blocks: Value,
    image_size: Value,
    kernel: list[int],
    dilations: list[int],
    pads: list[int],
    strides: list[int],
) -> Any:
    """Each element of a block becomes a channel, which a transposed convolution moves to its place in the block."""
    elements = math.prod(kernel)
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    slack = [2 * pad - span + stride for pad, span, stride in zip(pads, spans, strides, strict=True)]
    blocks_per_axis = g.op("Div", g.op("Add", image_size, _integers(g, slack)), _integers(g, strides))
    grid = g.op("Reshape", blocks, g.op("Concat", _integers(g, [-1, elements]), blocks_per_axis, axis_i=0))

    dtype = blocks.type().dtype() or torch.float32
    one_hot = torch.eye(elements, dtype=dtype).reshape(elements, 1, *kernel)
    padded = g.op(
        "ConvTranspose",
        grid,
        g.op("Constant", value_t=one_hot),
        kernel_shape_i=kernel,
        dilations_i=dilations,
        strides_i=strides,
        output_padding_i=[stride - 1 for stride in strides],  # the image may reach past the last block
    )

    starts = _integers(g, pads)
    cropped = g.op("Slice", padded, starts, g.op("Add", starts, image_size), _integers(g, [2, 3]))
    batch_size = g.op("Gather", g.op("Shape", blocks), _integers(g, [0]))
    return g.op("Reshape", cropped, g.op("Concat", batch_size, _integers(g, [-1]), image_size, axis_i=0))


def _pair(value: Value) -> list[int]:
    """A constant for the height and one for the width. One alone stands for both."""
    numbers = symbolic_helper._parse_arg(value, "is")
    return list(numbers) * (2 // len(numbers))


def _integers(g: JitGraph, numbers: list[int]) -> Any:
    return g.op("Constant", value_t=torch.tensor(numbers, dtype=torch.int64))
