"""Proposes shapes for the inputs, the likeliest to run and to show a fault first."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError, suggest
from ortcheck.graph import shapes, walk
from ortcheck.inputs.roles import Kind, Role, Usage

Shapes = dict[str, tuple[int, ...]]

_SMALL_SIZES = (5, 8, 17, 1, 3, 4, 12, 2, 9, 33, 6, 7)
_BATCHES = (2, 3, 1, 1, 2, 4)
_LADDER = (4, 1, 2, 3, 6, 8, 16, 32, 48, 64, 80, 96, 128, 160, 224, 256, 384, 512, 640, 1024, 2048, 4000, 16000)
_MOST_ELEMENTS = 1 << 22
_MEANINGLESS = re.compile(r"\?|\*|-1|None|unk__\d+")
_WINDOWS = frozenset({"Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool"})


@dataclass(frozen=True)
class Axis:
    name: str
    """The declared name. Axes without one share a name by their place, as they are mostly tied."""
    is_batch: bool
    unit: int
    """The least size that the strides and windows after it are likely to need."""


@dataclass(frozen=True)
class Layout:
    """A size for each dynamic axis."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    rank: int = 2
    """Of the inputs that declare none."""
    mask_spans_cache: bool = True


class Sizer:
    def __init__(self, usage: Usage, roles: Mapping[str, Role], settings: Settings) -> None:
        self._usage, self._roles, self._settings = usage, roles, settings
        inputs = usage.model.index.inputs
        self.declared = {name: shapes.dims(shapes.element(value.type)) for name, value in inputs.items()}
        _check_steering(self.declared, settings)
        self.stride = _reach(usage)
        self._dims = {name: self._axes_of(name) for name in inputs}
        found = [dim for dims in self._dims.values() for dim in dims or () if isinstance(dim, Axis)]
        self.axes = list({axis.name: axis for axis in reversed(found)}.values())[::-1]
        # A shape that the user gave also sizes the axes of other inputs that share its names.
        self.pinned = {
            dim: (size,)
            for name, shape in settings.shape.items()
            for dim, size in zip(self.declared[name] or (), shape, strict=False)
            if isinstance(dim, str)
        } | dict(settings.dim)

    def preferred(self, number: int, *, heavy: bool) -> Layout:
        """Unequal, odd sizes and batches above 1 come first; multiples of the stride alternate with them."""
        sizes, place = {}, 0
        for axis in self.axes:
            if axis.is_batch:
                size = (2 if number == 0 else 1) if heavy else _BATCHES[number % len(_BATCHES)]
            elif axis.unit > 1:
                size = axis.unit * (2 + (number // 2 + place) % 2) + (0 if number % 2 else 1 + 2 * place + number)
            else:
                table = _SMALL_SIZES[:2] + _SMALL_SIZES[4:] if heavy else _SMALL_SIZES
                size = table[number % len(table)]
                size += 0 if size in (1, 4) else 2 * (place % 3)  # some samples keep their axes equal
            place += not axis.is_batch
            pinned = self.pinned.get(axis.name, (size,))
            sizes[axis.name] = pinned[number % len(pinned)]
        return Layout(sizes, rank=2 + number % 3)

    def ladder(self) -> Iterator[Layout]:
        """For a model that rejects the preferred sizes: equal axes, or one long axis, at many sizes."""
        free = [axis.name for axis in self.axes if not axis.is_batch and axis.name not in self.pinned]
        rest = {axis.name: self.pinned.get(axis.name, (1,))[0] for axis in self.axes}
        ranks = (1, 2, 3, 4) if None in self._dims.values() else (2,)
        for size in dict.fromkeys([*_LADDER, *self._written_sizes()]):
            equal = rest | dict.fromkeys(free, size)
            every = {axis.name: self.pinned.get(axis.name, (size,))[0] for axis in self.axes} if size <= 8 else equal
            batches = (
                equal | {a.name: n for a in self.axes if a.is_batch and a.name not in self.pinned} for n in (2, 3, 4)
            )
            for sizes in (equal, every, *(rest | {name: size} for name in free[:3]), *batches):
                for layout in (Layout(sizes, rank, spans) for rank in ranks for spans in (True, False)):
                    if size == 1 or sum(map(math.prod, self.shapes(layout).values())) <= _MOST_ELEMENTS:
                        yield layout

    def _written_sizes(self) -> list[int]:
        """Those in the targets of Reshape nodes, where a trace may have frozen the example's."""
        reshapes = (node for node in walk.all_nodes(self._usage.model.proto) if node.op_type == "Reshape")
        targets = (self._usage.value(name) for node in reshapes for name in node.input[1:])
        return sorted({int(size) for target in targets if target is not None for size in target.flat if size > 0})[:16]

    def shapes(self, layout: Layout) -> Shapes:
        found: Shapes = {}
        for name, dims in self._dims.items():
            if dims is None:
                found[name] = (2, 3, 4, 5)[: layout.rank]
            else:
                found[name] = tuple(_size(dim.name, layout.sizes) if isinstance(dim, Axis) else dim for dim in dims)
        past = self.cached_length(layout)
        ids = next((found[name] for name, role in self._roles.items() if role.kind is Kind.IDS and found[name]), None)
        if past is not None and ids and layout.mask_spans_cache:
            for name, dims in self._dims.items():
                if self._roles[name].kind is Kind.MASK and dims and isinstance(dims[-1], Axis):
                    found[name] = (*found[name][:-1], past + ids[-1])
        return found

    def open_vectors(self) -> list[str]:
        """The inputs of one axis, or of no declared rank, whose length neither the model nor the user fixes."""
        found = []
        for name, dims in self._dims.items():
            if dims is None or (len(dims) == 1 and isinstance(dims[0], Axis) and dims[0].name not in self.pinned):
                found.append(name)
        return found

    def cached_length(self, layout: Layout) -> int | None:
        """How many tokens a decoder's key-value cache holds."""
        caches = (dims for name, dims in self._dims.items() if re.search(r"past|cache", name) and dims)
        axes = (dim for dims in caches for dim in dims[1:] if isinstance(dim, Axis) and not dim.is_batch)
        return next((layout.sizes[axis.name] for axis in axes), None)

    def _axes_of(self, name: str) -> list[int | Axis] | None:
        if name in self._settings.shape:
            return list(self._settings.shape[name])
        dims = self.declared[name]
        if dims is None:
            return None
        demanded = self._demanded_by_weights(name, len(dims))
        axes: list[int | Axis] = []
        for place, dim in enumerate(dims):
            if isinstance(dim, int) or (place in demanded and dim not in self._settings.dim):
                axes.append(dim if isinstance(dim, int) else demanded[place])
                continue
            is_state = len(dims) == 3 and place == 1 and re.search(r"state|hidden|^[hc]\d?$", name.lower())
            is_first = place == 0 and (len(dims) > 1 or self._roles[name].kind is Kind.LENGTH)
            is_batch = bool(is_first or (is_state and isinstance(dims[0], int)) or "batch" in (dim or "").lower())
            if dim not in self._settings.dim and (dim is None or _MEANINGLESS.fullmatch(dim)):
                dim = "batch" if is_batch else f"axis {place}"
            axes.append(Axis(str(dim), is_batch, self._unit_of(name, str(dim), len(dims))))
        return axes

    def _unit_of(self, name: str, axis: str, rank: int) -> int:
        declared = self._usage.model.index.inputs[name].type
        if self._roles[name].kind is not Kind.DATA or re.search(r"past|cache", name):
            return 1
        if shapes.dtype(shapes.element(declared)).kind != "f" and rank < 4:
            return 1
        is_audio = re.search(r"audio|wav|sample|speech|signal", f"{name} {axis}".lower())
        if rank <= 3 and (is_audio or self._usage.model.operators & {"STFT", "DFT"}):
            return max(self.stride, 256)
        return min(self.stride, {4: 64, 5: 16}.get(rank, 4096))

    def _demanded_by_weights(self, name: str, rank: int) -> dict[int, int]:
        """Axes that only look free."""
        found = {}
        for node, slot in self._usage.uses(name, through={"Cast", "Identity", "Relu"}):
            weight = node.input[1] if slot == 0 and len(node.input) > 1 else ""
            dims = self._usage.dims(weight)
            if len(dims) >= 2 and isinstance(dims[1], int) and node.op_type == "Conv":
                found[1] = dims[1] * walk.attribute(node, "group", 1)
            elif len(dims) == 2 and node.op_type in ("MatMul", "Gemm"):
                inner = dims[walk.attribute(node, "transB", 0)]
                found |= {0 if walk.attribute(node, "transA") else rank - 1: inner} if isinstance(inner, int) else {}
        return found


def _size(name: str, sizes: Mapping[str, int]) -> int:
    """Exporters write names such as `past + 1` and `32*height`."""
    terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
    if all(factor.isdigit() or factor in sizes for term in terms for factor in term):
        return sum(math.prod(int(f) if f.isdigit() else sizes[f] for f in term) for term in terms)
    if re.fullmatch(r"\d+\*\w+", name):
        return int(terms[0][0]) * sizes[name]
    return sizes[name]


def _reach(usage: Usage) -> int:
    """The input size that leaves one position after the strides, or fills the widest window."""
    stride: dict[str, int] = {}
    widest = 1
    for node in walk.with_inner(usage.model.index.nodes):
        here = max((stride.get(name, 1) for name in node.input), default=1)
        if node.op_type in _WINDOWS:
            window = max(walk.attribute(node, "kernel_shape", [1]))
            widest = max(widest, window if window > 3 else 1)
            here *= max(walk.attribute(node, "strides", [1]))
        elif node.op_type in ("ConvTranspose", "Resize", "Upsample", "Shape"):
            here = 1
        stride |= dict.fromkeys(node.output, here)
    return max(widest, *stride.values(), 1)


def _check_steering(declared: Mapping[str, shapes.Dims | None], settings: Settings) -> None:
    for name, shape in settings.shape.items():
        if name not in declared:
            raise UsageError(f"--shape: the model has no input {name!r}; {suggest(name, declared)}")
        if not shapes.admits(declared[name], shape):
            wanted = shapes.text(declared[name] or [])
            raise UsageError(f"--shape: input {name!r} is declared {wanted}, not {shapes.text(shape)}; change --shape.")
    names = dict.fromkeys(dim for dims in declared.values() for dim in dims or () if isinstance(dim, str))
    for name in settings.dim:
        if name not in names:
            raise UsageError(f"--dim: no input has a dimension named {name!r}; {suggest(name, names)}")
