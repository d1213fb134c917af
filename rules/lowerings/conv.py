"""Rewrites a padded or dilated Conv with simpler operators.

Conv<auto_pad=SAME>(x, w)  ->  Conv<pads=...>(x, w), or Conv(Pad(x), w) if the pads depend on the input size
Conv<pads>(x, w)           ->  Conv(Pad(x), w)
Conv<dilations>(x, w)      ->  the sum, over the kernel positions k, of Conv(Slice(x), w[k])
"""

import math
from itertools import product

from ortcheck.graph.tensor import Tensor
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, _windows, by_onnx_reference

OPERATORS = ("Conv",)
_MAX_KERNEL_ELEMENTS = 128  # a dilated Conv becomes one Conv per kernel element, so this bounds the node count

grouping_key = _windows.grouping_key
generated_inputs = _windows.generated_inputs
independent_result = by_onnx_reference
covers = _windows.is_valid
is_risky = _windows.is_same_or_dilated


def lower(use: NodeWithInputs, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Build a Conv's result with explicit padding, or as a sum of undilated Convs if the Conv is dilated.

    A Conv with SAME padding keeps its dilations, and only has its padding made explicit.
    """
    axes = _windows.window(use)
    before, after = zip(*(axis.pads(x) for axis in axes), strict=True)
    settings = {"group": use.attribute("group", 1), "strides": [axis.stride for axis in axes]}
    dilations = [axis.dilation for axis in axes]
    if axes[0].is_same or max(dilations) == 1:
        are_fixed = all(isinstance(amount, int) for amount in before)
        # An execution provider may take its fast path for unpadded Convs after checking only the start of each axis.
        # So padding at the end alone needs a separate Pad node.
        if axes[0].is_same and are_fixed and (any(before) or not any(after)):
            return x.op("Conv", weight, bias, dilations=dilations, pads=[*before, *after], **settings)
        padded = x.padded(before, after)
        fenced = padded.op("Reshape", padded.op("Shape"))  # a no-op that stops the Pad from being fused back in
        return fenced.op("Conv", weight, bias, dilations=dilations, **settings)

    if math.prod(axis.kernel for axis in axes) > _MAX_KERNEL_ELEMENTS:
        raise NotCoveredError
    x = x.padded(before, after)
    numbers, ones = [axis.number for axis in axes], [1] * len(axes)
    terms: list[Tensor] = []
    for place in product(*(range(axis.kernel) for axis in axes)):
        element = weight.op("Slice", list(place), [at + 1 for at in place], numbers)
        skipped = [at * axis.dilation for at, axis in zip(place, axes, strict=True)]
        left_over = [axis.span - 1 - start for start, axis in zip(skipped, axes, strict=True)]
        shifted = x.cropped(numbers, skipped, left_over, ones)
        terms.append(shifted.op("Conv", element, None if terms else bias, **settings))
    return terms[0].op("Sum", *terms[1:])
