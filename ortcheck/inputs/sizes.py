"""Proposes shapes for the inputs, the likeliest to run and to show a fault first."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product

from onnx import NodeProto

from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError, suggest
from ortcheck.graph import shapes, walk
from ortcheck.graph.shapes import Dims
from ortcheck.inputs import strides
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import Usage

InputShapes = dict[str, tuple[int, ...]]

_SMALL_SIZES = (5, 8, 17, 1, 3, 4, 12, 2, 9, 33, 6, 7)
_HEAVY_SIZES = (5, 8, 3, 4, 12, 2, 9, 33, 6, 7)  # a heavy model gets few samples, and none is spent on 17 or 1
_EQUAL_SIZES = (1, 4)  # samples at these keep their axes equal
_BATCHES = (2, 3, 1, 1, 2, 4)
_MORE_TOKENS = 128
_MORE_TOKENS_IF_HEAVY = 64
_FALLBACK_SIZES = (4, 1, 2, 3, 6, 8, 16, 32, 48, 64, 80, 96, 128, 160, 224, 256, 384, 512, 640, 1024, 2048, 4000, 16000)
_MAX_ELEMENTS = 1 << 22
_MAX_FALLBACK_BATCH = 8
_MAX_LONG_AXES = 3
_MAX_WRITTEN_SIZES = 16
_SHAPE_WITHOUT_RANK = (2, 3, 4, 5)
_MIN_AUDIO_UNIT = 256
_MAX_UNIT_BY_RANK = {4: 64, 5: 16}  # images and volumes
_MAX_UNIT = 4096
_MAX_WORK = 1 << 28  # the elements of a sample times the nodes of the model; a few seconds for each check
_ALWAYS_AFFORDABLE_STRIDE = 32
CACHE = re.compile(r"past|cache")
_STATE = re.compile(r"state|hidden|^[hc]\d?$")
_AUDIO = re.compile(r"audio|wav|sample|speech|signal")
_MEANINGLESS = re.compile(r"\?|\*|-1|None|unk__\d+")


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of one or more inputs."""

    name: str
    """The declared name. Axes without one share a name by their place, as they are mostly tied."""
    is_batch: bool
    unit: int
    """The least size that the strides and windows after it are likely to need."""


@dataclass(frozen=True)
class SizeChoice:
    """A size for each dynamic axis."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    rank: int = 2
    """Of the inputs that declare none."""
    mask_spans_cache: bool = True
    """Whether a decoder's mask covers the cached tokens as well as the new ones."""

    def with_sizes(self, sizes: Mapping[str, int]) -> "SizeChoice":
        """A copy in which these axes have these sizes."""
        return replace(self, sizes={**self.sizes, **sizes})


class Sizer:
    """Finds the dynamic axes of a model's inputs, and proposes sizes for them."""

    def __init__(self, usage: Usage, roles: Mapping[str, Role], settings: Settings) -> None:
        self._usage = usage
        self._roles = roles
        self._settings = settings
        inputs = usage.model.index.inputs
        self.declared = {name: shapes.dims(shapes.element(value.type)) for name, value in inputs.items()}
        _check_size_options(self.declared, settings)
        self.pinned = self._pinned_sizes()
        self._assume_stride(strides.least_input_size(usage))
        # A model that needs more than is affordable rejects the samples, and gets the least that it takes.
        while self.stride > _ALWAYS_AFFORDABLE_STRIDE and self._work() > _MAX_WORK:
            self._assume_stride(self.stride // 2)

    def _assume_stride(self, stride: int) -> None:
        self.stride = stride
        self._dims = {name: self._axes_of(name) for name in self.declared}
        self.axes = self._distinct_axes()

    def _work(self) -> int:
        """A stand-in for what the first sample costs, beyond the sizes that the model or the user fixes."""
        layout = self.preferred(0, heavy=False)
        smallest = layout.with_sizes({axis.name: 1 for axis in self.axes if axis.name not in self.pinned})
        return (self.elements(layout) - self.elements(smallest)) * len(self._usage.model.index.working)

    def _distinct_axes(self) -> list[Axis]:
        """One for each name. Where inputs share a name, its last mention decides the order and its first the rest."""
        by_name: dict[str, Axis] = {}
        for dims in self._dims.values():
            for dim in dims or ():
                if isinstance(dim, Axis):
                    by_name[dim.name] = by_name.pop(dim.name, dim)
        return list(by_name.values())

    def _pinned_sizes(self) -> dict[str, tuple[int, ...]]:
        """The sizes that the user chose. A shape also sizes the axes of other inputs that share its names."""
        pinned: dict[str, tuple[int, ...]] = {}
        for name, shape in self._settings.shape.items():
            for dim, size in zip(self.declared[name] or (), shape, strict=False):
                if isinstance(dim, str):
                    pinned[dim] = (size,)
        pinned.update(self._settings.dim)
        return pinned

    def preferred(self, number: int, *, heavy: bool) -> SizeChoice:
        """Unequal, odd sizes and batches above 1 come first; multiples of the stride alternate with them."""
        sizes = {}
        place = 0  # among the axes that are not batches
        for axis in self.axes:
            if axis.is_batch:
                size = _batch_size(number, heavy=heavy)
            else:
                size = _axis_size(axis, number, place, heavy=heavy)
                place += 1
            pinned = self.pinned.get(axis.name, (size,))
            sizes[axis.name] = pinned[number % len(pinned)]
        return SizeChoice(sizes, rank=2 + number % 3)

    def token_axes(self) -> list[str]:
        """The axes that grow with the length of a text, as far as the user left them open.

        A model that upsamples its tokens to sound or an image has none: a sentence would take it gigabytes.
        """
        ids = [name for name, role in self._roles.items() if role.is_vocabulary]
        after_ids = self._usage.downstream(ids)
        for node in walk.all_nodes(self._usage.model.proto):
            if node.op_type in strides.UPSAMPLING and after_ids.intersection(node.output):
                return []
        if not self._open_lengths(ids):
            return []
        per_token = (Purpose.IDS, Purpose.MASK, Purpose.POSITIONS)
        return self._open_lengths([name for name, role in self._roles.items() if role.purpose in per_token])

    def _open_lengths(self, inputs: list[str]) -> list[str]:
        axes = [dim for name in inputs for dim in self._dims[name] or () if isinstance(dim, Axis)]
        return [axis.name for axis in axes if not axis.is_batch and axis.name not in self.pinned]

    def with_long_text(self, layout: SizeChoice, *, heavy: bool) -> SizeChoice:
        """One row of a realistic length. Every axis gains the same, so that those which agreed still do."""
        more = _MORE_TOKENS_IF_HEAVY if heavy else _MORE_TOKENS
        lengths = {name: layout.sizes[name] + more for name in self.token_axes()}
        batches = {axis.name: 1 for axis in self.axes if axis.is_batch and axis.name not in self.pinned}
        return layout.with_sizes(lengths | batches)

    def fallbacks(self) -> Iterator[SizeChoice]:
        """For a model that rejects the preferred sizes: equal axes, or one long axis, at many sizes."""
        ranks = (1, 2, 3, 4) if None in self._dims.values() else (2,)
        for size in dict.fromkeys([*_FALLBACK_SIZES, *self._written_sizes()]):
            for sizes, rank, spans_cache in product(self._arrangements(size), ranks, (True, False)):
                layout = SizeChoice(sizes, rank, spans_cache)
                if size == 1 or self.elements(layout) <= _MAX_ELEMENTS:
                    yield layout

    def _arrangements(self, size: int) -> Iterator[dict[str, int]]:
        """The ways to give one size to the axes that the user left open."""
        unpinned = [axis for axis in self.axes if axis.name not in self.pinned]
        batches = [axis.name for axis in unpinned if axis.is_batch]
        others = [axis.name for axis in unpinned if not axis.is_batch]
        ones = {axis.name: self.pinned.get(axis.name, (1,))[0] for axis in self.axes}
        equal = ones | dict.fromkeys(others, size)
        yield equal
        if size <= _MAX_FALLBACK_BATCH:
            yield equal | dict.fromkeys(batches, size)
        for name in others[:_MAX_LONG_AXES]:
            yield ones | {name: size}
        for batch in (2, 3, 4):
            yield equal | dict.fromkeys(batches, batch)

    def elements(self, layout: SizeChoice) -> int:
        """How many elements all the inputs have together."""
        return sum(math.prod(shape) for shape in self.shapes(layout).values())

    def _written_sizes(self) -> list[int]:
        """Those in the targets of Reshape nodes, where a trace may have frozen the example's."""
        sizes: set[int] = set()
        for node in walk.all_nodes(self._usage.model.proto):
            if node.op_type != "Reshape":
                continue
            for name in self._parts_of_target(node):
                part = self._usage.value(name)
                if part is not None:
                    sizes.update(int(size) for size in part.flat if size > 0)
        return sorted(sizes)[:_MAX_WRITTEN_SIZES]

    def _parts_of_target(self, reshape: NodeProto) -> Sequence[str]:
        """A target with one dynamic size is put together from single sizes."""
        names = reshape.input[1:]
        maker = self._usage.producer(names[0]) if names else None
        return maker.input if maker and maker.op_type == "Concat" else names

    def shapes(self, layout: SizeChoice) -> InputShapes:
        """The shape of each input at these sizes."""
        found: InputShapes = {}
        for name, dims in self._dims.items():
            if dims is None:
                found[name] = _SHAPE_WITHOUT_RANK[: layout.rank]
            else:
                found[name] = tuple(_size(dim.name, layout.sizes) if isinstance(dim, Axis) else dim for dim in dims)
        past = self.cached_length(layout)
        id_shapes = [found[name] for name, role in self._roles.items() if role.purpose is Purpose.IDS]
        ids = next(filter(None, id_shapes), None)
        if past is not None and ids and layout.mask_spans_cache:
            for name, dims in self._dims.items():
                if self._roles[name].purpose is Purpose.MASK and dims and isinstance(dims[-1], Axis):
                    found[name] = (*found[name][:-1], past + ids[-1])
        return found

    def open_vectors(self) -> list[str]:
        """The inputs of one axis, or of no declared rank, whose length neither the model nor the user fixes."""
        found = []
        for name, dims in self._dims.items():
            if dims is None or (len(dims) == 1 and isinstance(dims[0], Axis) and dims[0].name not in self.pinned):
                found.append(name)
        return found

    def cached_length(self, layout: SizeChoice) -> int | None:
        """How many tokens a decoder's key-value cache holds."""
        axis = self.cache_axis()
        return None if axis is None else layout.sizes[axis]

    def cache_axis(self) -> str | None:
        """The axis along which a decoder's key-value cache grows."""
        for name, dims in self._dims.items():
            if not dims or not CACHE.search(name):
                continue
            for dim in dims[1:]:
                if isinstance(dim, Axis) and not dim.is_batch:
                    return dim.name
        return None

    def _axes_of(self, name: str) -> list[int | Axis] | None:
        if name in self._settings.shape:
            return list(self._settings.shape[name])
        dims = self.declared[name]
        if dims is None:
            return None
        demanded = self._demanded_by_weights(name, len(dims))
        axes: list[int | Axis] = []
        for place, dim in enumerate(dims):
            is_sized_by_user = dim in self._settings.dim
            if isinstance(dim, int):
                axes.append(dim)
            elif place in demanded and not is_sized_by_user:
                axes.append(demanded[place])
            else:
                is_batch = self._is_batch(name, dims, place)
                if not is_sized_by_user and (dim is None or _MEANINGLESS.fullmatch(dim)):
                    dim = "batch" if is_batch else f"axis {place}"
                axes.append(Axis(str(dim), is_batch, self._unit_of(name, str(dim), len(dims))))
        return axes

    def _is_batch(self, name: str, dims: Dims, place: int) -> bool:
        if "batch" in str(dims[place]).lower():
            return True
        if place == 0:
            return len(dims) > 1 or self._roles[name].purpose is Purpose.LENGTH
        # The state of a recurrent layer is [layers, batch, features].
        is_state = len(dims) == 3 and isinstance(dims[0], int) and bool(_STATE.search(name.lower()))
        return is_state and place == 1

    def _unit_of(self, name: str, axis: str, rank: int) -> int:
        declared = self._usage.model.index.inputs[name].type
        if self._roles[name].purpose is not Purpose.DATA or CACHE.search(name):
            return 1
        if shapes.dtype(shapes.element(declared)).kind != "f" and rank < 4:
            return 1
        is_audio = _AUDIO.search(f"{name} {axis}".lower())
        if rank <= 3 and (is_audio or self._usage.model.operators & {"STFT", "DFT"}):
            return max(self.stride, _MIN_AUDIO_UNIT)
        return min(self.stride, _MAX_UNIT_BY_RANK.get(rank, _MAX_UNIT))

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
                if isinstance(inner, int):
                    inner_axis = 0 if walk.attribute(node, "transA") else rank - 1
                    found[inner_axis] = inner
        return found


def _batch_size(number: int, *, heavy: bool) -> int:
    if heavy:
        return 2 if number == 0 else 1
    return _BATCHES[number % len(_BATCHES)]


def _axis_size(axis: Axis, number: int, place: int, *, heavy: bool) -> int:
    """The size of an axis in the sample of this number. Its `place` keeps it unlike the other axes."""
    if axis.unit > 1:
        units = 2 + (number // 2 + place) % 2
        odd_remainder = 0 if number % 2 else 1 + 2 * place + number
        return units * axis.unit + odd_remainder
    table = _HEAVY_SIZES if heavy else _SMALL_SIZES
    size = table[number % len(table)]
    if size in _EQUAL_SIZES:
        return size
    return size + 2 * (place % 3)


def _size(name: str, sizes: Mapping[str, int]) -> int:
    """Exporters write names such as `past + 1` and `32*height`."""
    terms = [_factors(term) for term in name.split("+")]
    if all(factor.isdigit() or factor in sizes for factor in chain.from_iterable(terms)):
        return sum(_product(term, sizes) for term in terms)
    if re.fullmatch(r"\d+\*\w+", name):  # a multiple of an axis that no input has by itself
        return int(terms[0][0]) * sizes[name]
    return sizes[name]


def _factors(term: str) -> list[str]:
    return [factor.strip() for factor in term.split("*")]


def _product(factors: list[str], sizes: Mapping[str, int]) -> int:
    return math.prod(int(factor) if factor.isdigit() else sizes[factor] for factor in factors)


def _check_size_options(declared: Mapping[str, Dims | None], settings: Settings) -> None:
    for name, shape in settings.shape.items():
        if name not in declared:
            raise UsageError(f"--shape: the model has no input {name!r}; {suggest(name, declared)}")
        if not shapes.admits(declared[name], shape):
            wanted = shapes.text(declared[name] or [])
            raise UsageError(f"--shape: input {name!r} is declared {wanted}, not {shapes.text(shape)}; change --shape.")
    names: dict[str, None] = {}
    for dims in declared.values():
        names |= dict.fromkeys(dim for dim in dims or () if isinstance(dim, str))
    for name in settings.dim:
        if name not in names:
            raise UsageError(f"--dim: no input has a dimension named {name!r}; {suggest(name, names)}")
