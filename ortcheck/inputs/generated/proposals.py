"""Draws values that ONNX allows for the arguments of operators: shapes, axes, steps, splits and the like."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.graph import walk
from ortcheck.inputs.demands import Operands, Shape


@dataclass(frozen=True)
class Request:
    """Asks for the entries of one argument of a node."""

    operands: Operands
    entries: Sequence[int | None]
    """Those that the graph fixes. None stands for one that an input carries."""
    wanted: Shape
    """What is known of the shape that the output should have."""
    random: Generator

    @property
    def count(self) -> int:
        """How many entries the argument has."""
        return len(self.entries)

    @property
    def data(self) -> list[int]:
        """The shape of the first input. An unknown size counts as 1, which is safe for most arguments."""
        return [1 if size is None else size for size in self.operands.shape(0)]

    def size(self, axis: int) -> int:
        """The size of an axis of the first input, or 1 if it is not known."""
        size = self.operands.size(0, axis)
        return 1 if size is None else size

    def want(self, axis: int, otherwise: int) -> int:
        """The size that this axis of the output should have."""
        size = self.wanted[axis] if -len(self.wanted) <= axis < len(self.wanted) else None
        return otherwise if size is None else size

    def between(self, low: int, high: int) -> int:
        """A random integer, both ends included."""
        return int(self.random.integers(low, max(low, high) + 1))

    def one_of(self, options: Sequence[int]) -> int:
        """A random one of the options."""
        return options[self.between(0, len(options) - 1)]

    def attribute(self, name: str, default: Any) -> Any:
        """An attribute of the node."""
        return walk.attribute(self.operands.node, name, default)


Proposer = Callable[[Request], Sequence[float]]


def arguments(operator: str) -> dict[int, Proposer]:
    """The inputs of an operator that are arguments, in an order in which each needs only those before it."""
    if operator.startswith("Reduce"):
        return {1: _changed_axes}
    return _ARGUMENTS.get(operator, {})


def usual_length(operands: Operands, slot: int, wanted: Shape, random: Generator) -> int:
    """How many entries to give an argument whose length the model leaves open."""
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
    """What ONNX forbids in these arguments, though a runtime may let it pass."""
    operator = operands.node.op_type
    rank = len(operands.shape(0))
    if operator == "Slice" and 0 in operands.integers(4):
        return "a step of 0"
    if operator == "Range" and (step := operands.value(2)) is not None and not step.all():
        return "a step of 0"
    for slot, proposer in arguments(operator).items():
        if proposer in _AXES and operands.shapes[0] is not None:
            axes = operands.integers(slot)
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
    """Of a Reshape: the elements are dealt out to the entries, which often keep a size of the input."""
    copies_zeros = not request.attribute("allowzero", 0)
    sizes = [request.size(axis) if size == 0 and copies_zeros else size for axis, size in enumerate(request.entries)]
    fixed_elements = math.prod(size for size in sizes if size and size > 0)
    rest = math.prod(request.data) // fixed_elements
    has_inferred_entry = -1 in sizes

    # Entries with a wanted size are served first.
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

    may_infer = bool(free) and not has_inferred_entry and 0 not in target
    is_unknown = request.operands.shapes[0] is None or None in request.operands.shape(0)
    if may_infer and (is_unknown or request.between(0, 2) == 0):
        target[free[-1]] = -1
    return target


def divisors(number: int) -> list[int]:
    """The factors of a number, in order."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({1, *small, *(number // factor for factor in small)})


def _expanded(request: Request) -> list[int]:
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
    return [request.want(axis, request.between(1, 5)) for axis in range(request.count)]


def _repeats(request: Request) -> list[int]:
    repeats = []
    for axis in range(request.count):
        size = max(request.size(axis), 1)
        tiled = request.want(axis, size * request.between(1, 3))
        repeats.append(max(tiled // size, 1))
    return repeats


def _resized_axes(request: Request) -> list[int]:
    return list(request.attribute("axes", range(request.count)))


def _resized(request: Request) -> list[int]:
    """The batch and the channels keep their sizes, as kernels demand."""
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
    scales = []
    for axis, new in zip(_resized_axes(request), _resized(request), strict=True):
        old = max(request.size(axis), 1)
        # Half an element more, so that rounding cannot take one away.
        scales.append(new / old if new % old == 0 else (new + 0.5) / old)
    return scales


def _pads(request: Request) -> list[int]:
    """Shorter than their axis, as reflecting demands."""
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
    """Different ones, from `likely` first, in order, and now and then counted from the end."""
    shuffled = [int(axis) for axis in request.random.permutation(rank)]
    shuffled.sort(key=lambda axis: axis not in likely)
    axes = sorted(shuffled[: request.count])
    return [axis - rank for axis in axes] if request.between(0, 2) == 0 else axes


def _changed_axes(request: Request) -> list[int]:
    data = request.data
    changed = []
    if len(request.wanted) == len(data):
        changed = [axis for axis, size in enumerate(data) if request.want(axis, size) != size]
    return _pick_axes(request, changed, len(data))


def _squeezed_axes(request: Request) -> list[int]:
    ones = [axis for axis, size in enumerate(request.data) if size == 1]
    return _pick_axes(request, ones, len(request.data))


def _new_axes(request: Request) -> list[int]:
    ones = [axis for axis, size in enumerate(request.wanted) if size == 1]
    return _pick_axes(request, ones, len(request.data) + request.count)


def _sliced_axes(request: Request) -> Sequence[int]:
    return request.operands.integers(3) or range(request.count)


def _steps(request: Request) -> list[int]:
    steps = []
    for axis in _sliced_axes(request):
        length = request.want(axis, 1)
        fitting = [step for step in (1, 1, 2, -1) if (length - 1) * step < request.size(axis)]
        steps.append(request.one_of(fitting or [1]))
    return steps


def _starts(request: Request) -> list[int]:
    starts = []
    steps = request.operands.integers(4) or [1] * request.count
    for axis, step in zip(_sliced_axes(request), steps, strict=False):
        size = request.size(axis)
        span = max(request.want(axis, size // 2) - 1, 0) * abs(step)
        offset = request.between(0, size - 1 - span)
        starts.append(offset if step > 0 else size - 1 - offset)
    return starts


def _ends(request: Request) -> list[int]:
    ends = []
    steps = request.operands.integers(4) or [1] * request.count
    for axis, start, step in zip(_sliced_axes(request), request.operands.integers(1), steps, strict=False):
        size = request.size(axis)
        if start < 0:
            start += size
        end = start + step * request.want(axis, request.between(1, size))
        ends.append(min(end, size) if end >= 0 else -size - 1)
    return ends


def _split_sizes(request: Request) -> list[int]:
    """Of a Split: they add up to the axis, and none is empty if that can be helped."""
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
    axis = request.attribute("axis", -1)
    size = request.size(axis)
    k = request.want(axis, request.between(1, size))
    return [min(k, size)]


def _one_hot_depth(request: Request) -> list[int]:
    axis = request.attribute("axis", -1)
    depth = request.want(axis, request.between(10, 12))  # above every integer that is drawn as plain data
    return [max(depth, 1)]


def _range_step(request: Request) -> list[float]:
    """It leads from the start towards the limit."""
    start, limit, step = (request.operands.value(slot) for slot in range(3))
    if start is None or limit is None or step is None or start.size != 1 or limit.size != 1:
        return [request.between(1, 3)]
    distance = limit.item() - start.item()
    length = max(request.want(0, request.between(2, 5)), 1)
    if step.dtype.kind == "f":
        return [distance / (length - 0.5) or 1]
    return [math.copysign(math.ceil(abs(distance) / length) or 1, distance)]


def _cells(request: Request) -> list[int]:
    """Of GatherND and ScatterND: rows of coordinates, each of another cell while there are any."""
    width = request.operands.size(1, -1) or 1
    first = request.attribute("batch_dims", 0)
    sizes = [max(request.size(first + axis), 1) for axis in range(width)]
    cells = math.prod(sizes)
    rows = request.count // width
    picked = request.random.choice(cells, rows, replace=rows > cells)
    return [int(number) for number in np.stack(np.unravel_index(picked, sizes), axis=-1).flat]


def _factors(request: Request, product: int) -> list[int]:
    """One for each entry."""
    factors = []
    for _ in range(request.count - 1):
        factors.append(request.one_of(divisors(product)))
        product //= factors[-1]
    return [*factors, product]


def _block(request: Request) -> list[int]:
    """Of a Col2Im, whose input holds the channels times a block's elements."""
    return _factors(request, request.size(1) // max(request.want(1, 1), 1))


def _image(request: Request) -> list[int]:
    """Of a Col2Im: the image has as many blocks as the input has columns."""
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
    """Of an AffineGrid: the batch of the matrices, and then any channels and image size."""
    image = [request.want(axis, request.between(2, 6)) for axis in range(1, request.count - 1)]
    return [request.size(0), 1, *image]


def _unpooled(request: Request) -> list[int]:
    """Of a MaxUnpool: the batch and the channels of the data, and the size before pooling."""
    kernel = request.attribute("kernel_shape", [])
    strides, pads = request.attribute("strides", [1] * len(kernel)), request.attribute("pads", [0] * 2 * len(kernel))
    rows = zip(request.data[2:], kernel, strides, pads, pads[len(kernel) :], strict=False)
    return [*request.data[:2], *((size - 1) * step + span - before - after for size, span, step, before, after in rows)]


_AXES = (_changed_axes, _squeezed_axes, _new_axes)
_ARGUMENTS: dict[str, dict[int, Proposer]] = {
    "AffineGrid": {1: _grid_size},
    "CenterCropPad": {1: _resized},
    "Col2Im": {2: _block, 1: _image},
    "ConstantOfShape": {0: _new_shape},
    "CumProd": {1: _changed_axes},
    "CumSum": {1: _changed_axes},
    "Expand": {1: _expanded},
    "GatherND": {1: _cells},
    "MaxUnpool": {2: _unpooled},
    "OneHot": {1: _one_hot_depth},
    "Pad": {3: _changed_axes, 1: _pads},
    "Range": {2: _range_step},
    "Reshape": {1: _reshape_target},
    "Resize": {2: _scales, 3: _resized},
    "ScatterND": {1: _cells},
    "Slice": {3: _changed_axes, 4: _steps, 1: _starts, 2: _ends},
    "Split": {1: _split_sizes},
    "SplitToSequence": {1: _split_sizes},
    "Squeeze": {1: _squeezed_axes},
    "Tile": {1: _repeats},
    "TopK": {1: _top_k},
    "Unsqueeze": {1: _new_axes},
    "Upsample": {1: _scales},
}
