"""Translates PyTorch's `fold` (`aten::col2im`) to ONNX for the TorchScript exporter.

The exporter's own translation crashes on a dynamic output size, and writes the pads in the wrong order.
"""

import math
from typing import Any

import torch
from torch.onnx import symbolic_helper

_OPSET_OF_COL2IM = 18
OLDEST_OPSET = 10  # in older opsets, Slice takes only constant bounds

JitGraph = Any
"""The TorchScript exporter's `GraphContext` class, which is not public."""
Value = torch._C.Value


def translate(
    g: JitGraph, blocks: Value, image_size: Value, kernel: Value, dilation: Value, padding: Value, stride: Value
) -> Value:
    """Add the ONNX nodes for `aten::col2im` to the graph `g`, and return their output.

    The operator sums sliding blocks of shape [batch, channels * kernel elements, block count] into images. It becomes
    Col2Im from opset 18, and a ConvTranspose in older opsets.
    """
    dilations, pads, strides = (_pair(value) for value in (dilation, padding, stride))
    has_batch = symbolic_helper._get_tensor_rank(blocks) != 2
    batch = blocks if has_batch else symbolic_helper._unsqueeze_helper(g, blocks, [0])
    if g.opset >= _OPSET_OF_COL2IM:
        # ONNX lists the start of every axis, and then the end of every axis.
        images = g.op("Col2Im", batch, image_size, kernel, dilations_i=dilations, pads_i=pads * 2, strides_i=strides)
    else:
        images = _by_convolution(g, batch, image_size, _pair(kernel), dilations, pads, strides)
    # The exporter cannot infer the rank, and the translations of later nodes need it.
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
    """Add nodes that compute `col2im` with a ConvTranspose, for opsets without Col2Im, and return their output.

    Each element of a block becomes a channel, which a one-hot kernel moves to that element's position in the block. The
    work grows with the square of the number of elements in a block.
    """
    elements = math.prod(kernel)
    # Along each axis there are (image size + 2 * pad - span) // stride + 1 blocks; a span is the dilated kernel size.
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
    """Return a constant argument of `col2im` as [height, width]. A single number is used for both."""
    numbers = symbolic_helper._parse_arg(value, "is")
    return list(numbers) * (2 // len(numbers))


def _integers(g: JitGraph, numbers: list[int]) -> Any:
    """Add an int64 Constant node with `numbers` to the graph `g`, and return its output."""
    return g.op("Constant", value_t=torch.tensor(numbers, dtype=torch.int64))
