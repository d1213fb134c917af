"""Proposes valid values for operator arguments, such as shapes, axes, slice steps and split sizes.

An argument is an operator input that configures the operator. Each argument has a proposer: a function that takes a
`Request` and returns one value for each entry of the argument. Proposers aim for the output shape that the request
wants, and choose at random where that is not known. Adding, removing or reordering a random draw changes the generated
samples, even where the drawn number is only an unused default.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.graph import walk
from ortcheck.inputs.constraints import Operands, Shape


@dataclass(frozen=True)
class Request:
    """A request for the values of one argument of a node, with what is known about that node."""

    operands: Operands
    entries: Sequence[int | None]
    """The entries of the argument: an integer where the graph fixes the value, None where a model input sets it."""
    wanted: Shape
    """The shape that the node's output should have, as far as it is known."""
    random: Generator

    @property
    def count(self) -> int:
        """The number of entries in the argument."""
        return len(self.entries)

    @property
    def data(self) -> list[int]:
        """The shape of the node's first input. An unknown size counts as 1, which is safe for most arguments."""
        return [1 if size is None else size for size in self.operands.shape(0)]

    def size(self, axis: int) -> int:
        """Return the size of an axis of the node's first input, or 1 if the size is not known."""
        size = self.operands.size(0, axis)
        return 1 if size is None else size

    def want(self, axis: int, otherwise: int) -> int:
        """Return the size that an axis of the node's output should have, or `otherwise` if that is not known."""
        size = self.wanted[axis] if -len(self.wanted) <= axis < len(self.wanted) else None
        return otherwise if size is None else size

    def between(self, low: int, high: int) -> int:
        """Draw a random integer from `low` to `high` inclusive. Return `low` if the range is empty."""
        return int(self.random.integers(low, max(low, high) + 1))

    def one_of(self, options: Sequence[int]) -> int:
        """Pick one of the options at random."""
        return options[self.between(0, len(options) - 1)]

    def attribute(self, name: str, default: Any) -> Any:
        """Return an attribute of the node, or `default` if the node does not set it."""
        return walk.attribute(self.operands.node, name, default)


Proposer = Callable[[Request], Sequence[float]]


def arguments(operator: str) -> dict[int, Proposer]:
    """Map the input index of each argument of an operator to the function that proposes its values.

    The map is ordered so that each argument depends only on earlier ones. It is empty if the operator has no arguments.
    """
    if operator.startswith("Reduce"):
        return {1: _changed_axes}
    return _ARGUMENTS.get(operator, {})


def usual_length(operands: Operands, slot: int, wanted: Shape, random: Generator) -> int:
    """Return the number of entries to give the argument at input index `slot`, when its length is dynamic."""
    operator = operands.node.op_type
    rank = len(operands.shape(0))
    if operator in ("Reshape", "ConstantOfShape", "Expand"):
        return len(wanted) or int(random.integers(1, 6))
    if operator in ("Tile", "Resize", "Upsample", "CenterCropPad", "MaxUnpool"):
        return len(walk.attribute(operands.node, "axes", ())) or rank
    if operator == "AffineGrid":
        return 2 + (operands.size(0, 1) or 2)
    if operator == "Split":
        return len(operands.node.output)
    if operator == "Pad" and slot == 1:
        return 2 * (len(operands.integers(3)) or rank)
    if operator in ("Squeeze", "Unsqueeze") and wanted:
        return abs(len(wanted) - rank)
    return 1


def violation(operands: Operands) -> str | None:
    """Describe what ONNX forbids in the node's arguments, or return None if nothing forbidden is found.

    A runtime may accept such arguments without an error, so running the sample would not reveal them.
    """
    operator = operands.node.op_type
    rank = len(operands.shape(0))
    if operator == "Slice" and 0 in operands.integers(4):
        return "a step of 0"
    if operator == "Range" and (step := operands.value(2)) is not None and not step.all():
        return "a step of 0"
    for slot, proposer in arguments(operator).items():
        if proposer in _AXES_PROPOSERS and operands.shapes[0] is not None:
            axes = operands.integers(slot)
            # The axes of Unsqueeze refer to its output.
            span = rank + len(axes) if operator == "Unsqueeze" else rank
            if not all(-span <= axis < span for axis in axes):
                return "an axis that does not exist"
            if len({axis % span for axis in axes}) < len(axes):
                return "the same axis twice"
    if operator == "ScatterND" and walk.attribute(operands.node, "reduction", b"none") == b"none":
        indices = operands.value(1)
        if indices is not None and indices.size and indices.ndim:
            rows = indices.reshape(-1, indices.shape[-1])
            if len(np.unique(rows, axis=0)) < len(rows):
                return "the same index twice"
    return None


def _reshape_target(request: Request) -> list[int]:
    """Propose a Reshape target by dividing the input's element count among the entries, often keeping input sizes."""
    copies_zeros = not request.attribute("allowzero", 0)
    sizes = list(request.entries)
    for axis, entry in enumerate(request.entries):
        if entry == 0 and copies_zeros:
            sizes[axis] = request.size(axis)
    fixed_elements = math.prod(size for size in sizes if size and size > 0)
    rest = math.prod(request.data) // fixed_elements
    has_inferred_entry = -1 in sizes

    # Entries with a wanted size are chosen first, so that the random entries divide what remains.
    free = [axis for axis, size in enumerate(sizes) if size is None]
    free.sort(key=lambda axis: request.want(axis, -1) < 0)
    target = [size or 0 for size in sizes]
    for axis in free:
        same_place = (request.size(axis), request.size(axis - request.count))  # from the front and from the back
        kept = [size for size in same_place if size and rest % size == 0]
        options = kept if kept and request.between(0, 1) else divisors(rest)
        target[axis] = request.want(axis, request.one_of(options))
        takes_the_rest = axis == free[-1] and not has_inferred_entry
        if takes_the_rest and (rest or 0 not in target):
            target[axis] = rest
        rest //= max(target[axis], 1)

    # Use -1 for the last free entry in a third of the cases, and always if the input's element count is unknown.
    may_infer = bool(free) and not has_inferred_entry and 0 not in target
    is_unknown = request.operands.shapes[0] is None or None in request.operands.shape(0)
    if may_infer and (is_unknown or request.between(0, 2) == 0):
        target[free[-1]] = -1
    return target


def divisors(number: int) -> list[int]:
    """Return the positive divisors of a number in ascending order, or [1] for 0."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({1, *small, *(number // factor for factor in small)})


def _expanded(request: Request) -> list[int]:
    """Propose an Expand shape that broadcasts with the input. Only new axes and axes of size 1 grow."""
    sizes = []
    for axis in range(-request.count, 0):
        size = request.operands.size(0, axis)
        if size is None and axis >= -len(request.data):
            size = 1
        elif size in (1, None):
            size = request.between(2, 4)
        sizes.append(request.want(axis, size or 0))
    return sizes


def _new_shape(request: Request) -> list[int]:
    """Propose a small shape for ConstantOfShape."""
    return [request.want(axis, request.between(1, 5)) for axis in range(request.count)]


def _repeats(request: Request) -> list[int]:
    """Propose the repeat counts of a Tile."""
    repeats = []
    for axis in range(request.count):
        size = max(request.size(axis), 1)
        tiled = request.want(axis, size * request.between(1, 3))
        repeats.append(max(tiled // size, 1))
    return repeats


def _resized_axes(request: Request) -> list[int]:
    return list(request.attribute("axes", range(request.count)))


def _resized(request: Request) -> list[int]:
    """Propose output sizes for Resize or CenterCropPad. Batch and channels keep their sizes, as kernels require."""
    rank = len(request.data)
    first_spatial = 2 if rank >= 3 else 0
    sizes = []
    for axis in _resized_axes(request):
        size = request.size(axis)
        if rank and axis % rank >= first_spatial:
            size = request.between(size // 2 + 1, 2 * size)
        sizes.append(request.want(axis, size))
    return sizes


def _scales(request: Request) -> list[float]:
    """Propose the scales of a Resize or Upsample."""
    scales = []
    for axis, new in zip(_resized_axes(request), _resized(request), strict=True):
        old = max(request.size(axis), 1)
        # Aim half an element higher, so that rounding down cannot make the output one element too small.
        scales.append(new / old if new % old == 0 else (new + 0.5) / old)
    return scales


def _pads(request: Request) -> list[int]:
    """Propose the pads of a Pad. Random pads are shorter than their axis, as the "reflect" mode requires."""
    before = []
    after = []
    for axis in request.operands.integers(3) or range(request.count // 2):
        size = request.size(axis)
        most = max(min(size - 1, 2), 0)
        total = request.want(axis, size + request.between(0, 2 * most)) - size
        before.append(total // 2)
        after.append(total - total // 2)
    return before + after


def _pick_axes(request: Request, likely: Sequence[int], rank: int) -> list[int]:
    """Pick distinct axes in ascending order, preferring those in `likely`. A third of the results are negative."""
    shuffled = [int(axis) for axis in request.random.permutation(rank)]
    shuffled.sort(key=lambda axis: axis not in likely)
    axes = sorted(shuffled[: request.count])
    return [axis - rank for axis in axes] if request.between(0, 2) == 0 else axes


def _changed_axes(request: Request) -> list[int]:
    """Propose the axes that a node operates on, preferring those whose wanted output size differs from the input."""
    data = request.data
    changed = []
    if len(request.wanted) == len(data):
        changed = [axis for axis, size in enumerate(data) if request.want(axis, size) != size]
    return _pick_axes(request, changed, len(data))


def _squeezed_axes(request: Request) -> list[int]:
    """Propose the axes of a Squeeze, preferring input axes of size 1."""
    ones = [axis for axis, size in enumerate(request.data) if size == 1]
    return _pick_axes(request, ones, len(request.data))


def _new_axes(request: Request) -> list[int]:
    """Propose the axes of an Unsqueeze, preferring those where the wanted output has size 1."""
    ones = [axis for axis, size in enumerate(request.wanted) if size == 1]
    return _pick_axes(request, ones, len(request.data) + request.count)


def _sliced_axes(request: Request) -> Sequence[int]:
    return request.operands.integers(3) or range(request.count)


def _steps(request: Request) -> list[int]:
    """Propose nonzero Slice steps that are small enough for the wanted output length."""
    steps = []
    for axis in _sliced_axes(request):
        length = request.want(axis, 1)
        fitting = [step for step in (1, 1, 2, -1) if (length - 1) * step < request.size(axis)]
        steps.append(request.one_of(fitting or [1]))
    return steps


def _starts(request: Request) -> list[int]:
    """Propose Slice starts that leave room for the wanted output length."""
    starts = []
    steps = request.operands.integers(4) or [1] * request.count
    for axis, step in zip(_sliced_axes(request), steps, strict=False):
        size = request.size(axis)
        span = max(request.want(axis, size // 2) - 1, 0) * abs(step)
        offset = request.between(0, size - 1 - span)
        starts.append(offset if step > 0 else size - 1 - offset)
    return starts


def _ends(request: Request) -> list[int]:
    """Propose Slice ends that give the wanted output length, from the starts and steps that are already chosen."""
    ends = []
    steps = request.operands.integers(4) or [1] * request.count
    for axis, start, step in zip(_sliced_axes(request), request.operands.integers(1), steps, strict=False):
        size = request.size(axis)
        if start < 0:
            start += size
        end = start + step * request.want(axis, request.between(1, size))
        # A negative end counts from the back, so slicing backwards through index 0 needs an end below -size.
        ends.append(min(end, size) if end >= 0 else -size - 1)
    return ends


def _split_sizes(request: Request) -> list[int]:
    """Propose Split sizes that add up to the length of the axis, avoiding empty parts where possible."""
    axis = request.attribute("axis", 0)
    rest = request.size(axis) - sum(size or 0 for size in request.entries)
    free = [place for place, size in enumerate(request.entries) if size is None]
    parts = [0] * request.count
    for done, place in enumerate(free):
        later = len(free) - done - 1
        size = request.one_of([rest // (later + 1), request.between(1, rest - later)])
        if place == 0:
            size = request.want(axis, size)
        parts[place] = max(min(size, rest), 0) if later else rest
        rest -= parts[place]
    return parts


def _top_k(request: Request) -> list[int]:
    """Propose a `k` for TopK that does not exceed the length of the axis."""
    axis = request.attribute("axis", -1)
    size = request.size(axis)
    k = request.want(axis, request.between(1, size))
    return [min(k, size)]


def _one_hot_depth(request: Request) -> list[int]:
    """Propose the depth of a OneHot."""
    axis = request.attribute("axis", -1)
    depth = request.want(axis, request.between(10, 12))  # above every integer that is drawn as plain data
    return [max(depth, 1)]


def _range_step(request: Request) -> list[float]:
    """Propose a nonzero Range step whose sign leads from the start towards the limit."""
    start, limit, step = (request.operands.value(slot) for slot in range(3))
    if start is None or limit is None or step is None or start.size != 1 or limit.size != 1:
        return [request.between(1, 3)]
    distance = limit.item() - start.item()
    length = max(request.want(0, request.between(2, 5)), 1)
    if step.dtype.kind == "f":
        return [distance / (length - 0.5) or 1]
    return [math.copysign(math.ceil(abs(distance) / length) or 1, distance)]


def _nd_indices(request: Request) -> list[int]:
    """Propose flattened indices for GatherND or ScatterND. Indices repeat only if there are too few distinct ones."""
    width = request.operands.size(1, -1) or 1
    first = request.attribute("batch_dims", 0)
    sizes = [max(request.size(first + axis), 1) for axis in range(width)]
    cells = math.prod(sizes)
    rows = request.count // width
    picked = request.random.choice(cells, rows, replace=rows > cells)
    return [int(number) for number in np.stack(np.unravel_index(picked, sizes), axis=-1).flat]


def _factors(request: Request, product: int) -> list[int]:
    """Split `product` into random integer factors, one for each entry of the argument."""
    factors = []
    for _ in range(request.count - 1):
        factors.append(request.one_of(divisors(product)))
        product //= factors[-1]
    return [*factors, product]


def _block(request: Request) -> list[int]:
    """Propose a Col2Im block shape. Axis 1 of the input is the channel count times the elements in a block."""
    return _factors(request, request.size(1) // max(request.want(1, 1), 1))


def _image(request: Request) -> list[int]:
    """Propose a Col2Im image shape that contains as many blocks as the input has columns."""
    rank = request.count
    sizes = []
    strides = request.attribute("strides", [1] * rank)
    dilations = request.attribute("dilations", [1] * rank)
    pads = request.attribute("pads", [0] * 2 * rank)
    counts = _factors(request, request.size(2))
    rows = zip(counts, request.operands.integers(2), strides, dilations, pads, pads[rank:], strict=False)
    for axis, (count, block, stride, dilation, before, after) in enumerate(rows):
        least = (count - 1) * stride + (block - 1) * dilation + 1 - before - after
        wanted = request.want(2 + axis, least)
        sizes.append(wanted if least <= wanted < least + stride else least)
    return sizes


def _grid_size(request: Request) -> list[int]:
    """Propose an AffineGrid size: the batch size of the input matrices, one channel, and a small image size."""
    image = [request.want(axis, request.between(2, 6)) for axis in range(1, request.count - 1)]
    return [request.size(0), 1, *image]


def _unpooled(request: Request) -> list[int]:
    """Propose a MaxUnpool output shape: the input's batch and channels, and the spatial sizes before pooling."""
    kernel = request.attribute("kernel_shape", [])
    strides = request.attribute("strides", [1] * len(kernel))
    pads = request.attribute("pads", [0] * 2 * len(kernel))
    rows = zip(request.data[2:], kernel, strides, pads, pads[len(kernel) :], strict=False)
    sizes = request.data[:2]
    for size, window, stride, before, after in rows:
        sizes.append((size - 1) * stride + window - before - after)
    return sizes


_AXES_PROPOSERS = (_changed_axes, _squeezed_axes, _new_axes)
_ARGUMENTS: dict[str, dict[int, Proposer]] = {
    "AffineGrid": {1: _grid_size},
    "CenterCropPad": {1: _resized},
    "Col2Im": {2: _block, 1: _image},
    "ConstantOfShape": {0: _new_shape},
    "CumProd": {1: _changed_axes},
    "CumSum": {1: _changed_axes},
    "Expand": {1: _expanded},
    "GatherND": {1: _nd_indices},
    "MaxUnpool": {2: _unpooled},
    "OneHot": {1: _one_hot_depth},
    "Pad": {3: _changed_axes, 1: _pads},
    "Range": {2: _range_step},
    "Reshape": {1: _reshape_target},
    "Resize": {2: _scales, 3: _resized},
    "ScatterND": {1: _nd_indices},
    "Slice": {3: _changed_axes, 4: _steps, 1: _starts, 2: _ends},
    "Split": {1: _split_sizes},
    "SplitToSequence": {1: _split_sizes},
    "Squeeze": {1: _squeezed_axes},
    "Tile": {1: _repeats},
    "TopK": {1: _top_k},
    "Unsqueeze": {1: _new_axes},
    "Upsample": {1: _scales},
}
