"""Chooses sizes for the dynamic axes of a model's inputs.

The preferred sizes come first. They are likely to run, and likely to reveal a fault: the axes differ from each other,
many sizes are odd, and the batch is often above 1. Fallback sizes are for a model that rejects the preferred sizes. An
axis is pinned if the user set its size with `--dim` or `--shape`.
"""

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
from ortcheck.inputs.decoder import CACHE, Decoder, cache_sizes
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import Usage

InputShapes = dict[str, tuple[int, ...]]

_SMALL_SIZES = (5, 8, 17, 1, 3, 4, 12, 2, 9, 33, 6, 7)  # successive samples cycle through these
_HEAVY_SIZES = (5, 8, 3, 4, 12, 2, 9, 33, 6, 7)  # a costly model gets few samples, so none is spent on 17 or 1
_EQUAL_SIZES = (1, 4)  # at these sizes all axes are equal; at the others they are offset from each other
_BATCHES = (2, 3, 1, 1, 2, 4)
_MORE_TOKENS = 128  # added to the token axes of one sample, to reach a realistic text length
_MORE_TOKENS_IF_HEAVY = 64
# Small sizes, followed by common image, sequence and audio lengths.
_FALLBACK_SIZES = (4, 1, 2, 3, 6, 8, 16, 32, 48, 64, 80, 96, 128, 160, 224, 256, 384, 512, 640, 1024, 2048, 4000, 16000)
_MAX_ELEMENTS = 1 << 22  # of all inputs of a fallback sample together; bounds the cost of trying it
_MAX_FALLBACK_BATCH = 8  # larger fallback sizes are not applied to the batch axis
_MAX_LONG_AXES = 3  # axes that are each tried as the only axis longer than 1
_MAX_RESHAPE_SIZES = 16  # fallback sizes that are taken from Reshape targets
_SHAPE_WITHOUT_RANK = (2, 3, 4, 5)  # an input of unknown rank gets a prefix of this shape
_MIN_AUDIO_UNIT = 256  # a waveform must fill at least one analysis window, which strides do not show
_MAX_UNIT_BY_RANK = {4: 64, 5: 16}  # images and volumes, whose element count grows with the square or cube
_MAX_UNIT = 4096  # for inputs of other ranks
_MAX_WORK = 1 << 28  # input elements times nodes; this much takes a few seconds for each check
_ALWAYS_AFFORDABLE_STRIDE = 32  # a stride up to this is never reduced to meet `_MAX_WORK`
_STATE = re.compile(r"state|hidden|^[hc]\d?$")
_AUDIO = re.compile(r"audio|wav|sample|speech|signal")
_PLACEHOLDER_NAME = re.compile(r"\?|\*|-1|None|unk__\d+")  # these do not identify an axis


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of one or more inputs."""

    name: str
    """The declared name of the axis.

    An unnamed axis is named after its position, because unnamed axes at the same position usually must be equal.
    """
    is_batch: bool
    unit: int
    """The smallest size that the model's strides and kernels are likely to need on this axis."""


@dataclass(frozen=True)
class SizeChoice:
    """A size for each dynamic axis."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    rank: int = 2
    """The rank to use for inputs that declare no shape."""
    mask_spans_cache: bool = True
    """Whether a decoder's mask covers the cached tokens as well as the new ones."""

    def with_sizes(self, sizes: Mapping[str, int]) -> "SizeChoice":
        """Return a copy in which the named axes have the given sizes."""
        return replace(self, sizes={**self.sizes, **sizes})


class Sizer:
    """The dynamic axes of a model's inputs, and the sizes to try for them."""

    def __init__(self, usage: Usage, roles: Mapping[str, Role], settings: Settings) -> None:
        self._usage = usage
        self._roles = roles
        self._settings = settings
        self.decoder = Decoder.of(usage)
        inputs = usage.model.index.inputs
        self.declared = {name: shapes.dims(shapes.element(value.type)) for name, value in inputs.items()}
        _check_size_options(self.declared, settings)
        self.pinned = self._pinned_sizes()
        self._assume_stride(strides.least_input_size(usage))
        # Shrink the samples until they are affordable. A model that really needs larger inputs rejects them, and the
        # fallback sizes then find a size that runs.
        while self.stride > _ALWAYS_AFFORDABLE_STRIDE and self._work() > _MAX_WORK:
            self._assume_stride(self.stride // 2)

    def _assume_stride(self, stride: int) -> None:
        """Set the model's total stride, and rebuild the axes, whose minimum sizes depend on the stride."""
        self.stride = stride
        self._dims = {name: self._axes_of(name) for name in self.declared}
        self.axes = self._distinct_axes()

    def _work(self) -> int:
        """Estimate the first sample's cost as input elements times nodes, excluding what fixed sizes alone cost."""
        size_choice = self.preferred(0, heavy=False)
        smallest = size_choice.with_sizes({axis.name: 1 for axis in self.axes if axis.name not in self.pinned})
        return (self.elements(size_choice) - self.elements(smallest)) * len(self._usage.model.index.working)

    def _distinct_axes(self) -> list[Axis]:
        """List the dynamic axes, one for each name.

        If a name occurs several times, its last occurrence decides the order, and its first the axis's properties.
        """
        by_name: dict[str, Axis] = {}
        for dims in self._dims.values():
            for dim in dims or ():
                if isinstance(dim, Axis):
                    by_name[dim.name] = by_name.pop(dim.name, dim)
        return list(by_name.values())

    def _pinned_sizes(self) -> dict[str, tuple[int, ...]]:
        """Return the sizes that the user set with `--dim` and `--shape`, by axis name.

        A `--shape` also sets the axes of other inputs that have the same names.
        """
        pinned: dict[str, tuple[int, ...]] = {}
        for name, shape in self._settings.shape.items():
            for dim, size in zip(self.declared[name] or (), shape, strict=False):
                if isinstance(dim, str):
                    pinned[dim] = (size,)
        pinned.update(self._settings.dim)
        return pinned

    def preferred(self, number: int, *, heavy: bool) -> SizeChoice:
        """Return the preferred sizes for the sample with this number. `heavy` selects smaller sizes for a costly model.

        Unequal, odd sizes and batches above 1 come first. In a model with strides, every other sample has multiples of
        the stride.
        """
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
        return SizeChoice(sizes, rank=2 + number % 3).with_sizes(self._decoder_sizes(number))

    def _decoder_sizes(self, number: int) -> dict[str, int]:
        """Return the sizes that make the sample with this number one of the ways in which a decoder is used.

        The samples cycle through a prompt, a step, several tokens after a cache, and another step.
        """
        if number % 2:
            return self._unpinned(dict.fromkeys(self._new_tokens_axes(), 1))
        # A merged decoder's branch with a cache is exported for one token only.
        if number % 4 == 0 or (self.decoder and self.decoder.switch):
            return self._unpinned(dict.fromkeys(self._cache_axes(), 0))
        # GroupQueryAttention takes several tokens after a cache only in a batch of 1.
        return self._unpinned({axis.name: 1 for axis in self.axes if axis.is_batch}) if self.decoder else {}

    def prompt_sizes(self, length: int) -> dict[str, int]:
        """Return the sizes that make a decoder's sample a single prompt of `length` tokens."""
        sizes: dict[str | None, int] = {axis.name: 1 for axis in self.axes if axis.is_batch}
        return self._unpinned(
            sizes | dict.fromkeys(self._new_tokens_axes(), length) | dict.fromkeys(self._cache_axes(), 0)
        )

    def _unpinned(self, sizes: Mapping[str | None, int]) -> dict[str, int]:
        return {name: size for name, size in sizes.items() if name and name not in self.pinned}

    def _axis_name(self, name: str, place: int) -> str | None:
        """Return the name of an input's axis, or None if its size is fixed."""
        dim = (self._dims[name] or [])[place]
        return dim.name if isinstance(dim, Axis) else None

    def _cache_axes(self) -> list[str | None]:
        """List the name of the growing axis of each cache of a decoder."""
        return [self._axis_name(*cache) for cache in self.decoder.cache_axes.items()] if self.decoder else []

    def _new_tokens_axes(self) -> list[str | None]:
        """List the name of the token axis of each of a decoder's inputs that have one entry per new token."""
        return [self._axis_name(*entry) for entry in self.decoder.token_axes.items()] if self.decoder else []

    def token_axes(self) -> list[str]:
        """List the names of the axes that grow with the length of a text, except those that the user sized.

        The list is empty for a model that upsamples its tokens to audio or an image, because a text of realistic length
        would need gigabytes of memory.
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
        """List the names of these inputs' dynamic axes, except batch axes and those that the user sized."""
        lengths = []
        for name in inputs:
            for dim in self._dims[name] or ():
                if isinstance(dim, Axis) and not dim.is_batch and dim.name not in self.pinned:
                    lengths.append(dim.name)
        return lengths

    def with_long_text(self, size_choice: SizeChoice, *, heavy: bool) -> SizeChoice:
        """Return the chosen sizes changed to a batch of 1 and a realistic number of tokens.

        Every token axis grows by the same amount, so that axes which were equal stay equal.
        """
        more = _MORE_TOKENS_IF_HEAVY if heavy else _MORE_TOKENS
        lengths = {name: size_choice.sizes[name] + more for name in self.token_axes()}
        batches = {axis.name: 1 for axis in self.axes if axis.is_batch and axis.name not in self.pinned}
        return size_choice.with_sizes(lengths | batches)

    def fallbacks(self) -> Iterator[SizeChoice]:
        """Yield sizes to try when the model rejects the preferred sizes: all axes equal, or only one axis long."""
        ranks = (1, 2, 3, 4) if None in self._dims.values() else (2,)
        for size in dict.fromkeys([*_FALLBACK_SIZES, *self._sizes_in_reshape_targets()]):
            for sizes, rank, spans_cache in product(self._arrangements(size), ranks, (True, False)):
                size_choice = SizeChoice(sizes, rank, spans_cache)
                if size == 1 or self.elements(size_choice) <= _MAX_ELEMENTS:
                    yield size_choice

    def _arrangements(self, size: int) -> Iterator[dict[str, int]]:
        """Yield choices of input sizes that use `size`, for the axes that the user did not size.

        It goes on all axes but the batch, on the batch too, on one axis at a time, and then with small batches.
        """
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

    def elements(self, size_choice: SizeChoice) -> int:
        """Return the total number of elements in all inputs at the chosen sizes."""
        return sum(math.prod(shape) for shape in self.shapes(size_choice).values())

    def _sizes_in_reshape_targets(self) -> list[int]:
        """List the constant sizes in Reshape targets, where tracing may have frozen the example input's sizes."""
        sizes: set[int] = set()
        for node in walk.all_nodes(self._usage.model.proto):
            if node.op_type != "Reshape":
                continue
            for name in self._parts_of_target(node):
                part = self._usage.value(name)
                if part is not None:
                    sizes.update(int(size) for size in part.flat if size > 0)
        return sorted(sizes)[:_MAX_RESHAPE_SIZES]

    def _parts_of_target(self, reshape: NodeProto) -> Sequence[str]:
        """Return the names of the tensors that make up a Reshape's target shape.

        A target with a dynamic size is a Concat of single sizes, some of which may be constants.
        """
        names = reshape.input[1:]
        producer = self._usage.producer(names[0]) if names else None
        return producer.input if producer and producer.op_type == "Concat" else names

    def shapes(self, size_choice: SizeChoice) -> InputShapes:
        """Return the shape of each model input at the chosen sizes."""
        found: InputShapes = {}
        for name, dims in self._dims.items():
            if dims is None:
                found[name] = _SHAPE_WITHOUT_RANK[: size_choice.rank]
            else:
                found[name] = tuple(
                    _size(dim.name, size_choice.sizes) if isinstance(dim, Axis) else dim for dim in dims
                )
        if self.decoder and size_choice.mask_spans_cache:
            tokens = self.decoder.tokens
            total = self.cached_length(found) + found[tokens][self.decoder.token_axes[tokens]]
            for name in self.decoder.masks:
                if self._dims[name] and self._axis_name(name, -1):
                    found[name] = (*found[name][:-1], total)
        return found

    def open_vectors(self) -> list[str]:
        """List the inputs of rank 1 or of unknown rank whose length neither the model nor the user fixes."""
        found = []
        for name, dims in self._dims.items():
            if dims is None or (len(dims) == 1 and isinstance(dims[0], Axis) and dims[0].name not in self.pinned):
                found.append(name)
        return found

    def cached_length(self, input_shapes: InputShapes) -> int:
        """Return the number of tokens in a decoder's key-value cache, or 0 if the model is not a decoder."""
        caches = self.decoder.cache_axes if self.decoder else {}
        return max((input_shapes[name][axis] for name, axis in caches.items()), default=0)

    def cache_axis(self) -> str | None:
        """Return the name of the axis along which a decoder's key-value cache grows, or None if there is none."""
        return next(filter(None, self._cache_axes()), None)

    def _axes_of(self, name: str) -> list[int | Axis] | None:
        """Return an input's dimensions, each a fixed size or a dynamic `Axis`. Return None if its rank is unknown."""
        if name in self._settings.shape:
            return list(self._settings.shape[name])
        dims = self.declared[name]
        if dims is None:
            return None
        fixed_by_weights = self._sizes_fixed_by_weights(name, len(dims))
        axes: list[int | Axis] = []
        for place, dim in enumerate(dims):
            is_sized_by_user = dim in self._settings.dim
            if isinstance(dim, int):
                axes.append(dim)
            elif place in fixed_by_weights and not is_sized_by_user:
                axes.append(fixed_by_weights[place])
            else:
                is_batch = self._is_batch(name, dims, place)
                if not is_sized_by_user and (dim is None or _PLACEHOLDER_NAME.fullmatch(dim)):
                    dim = "batch" if is_batch else f"axis {place}"
                if self._shares_the_tokens_name(name, place) and not is_sized_by_user:
                    dim = f"cached {dim}"
                axes.append(Axis(str(dim), is_batch, self._unit_of(name, str(dim), len(dims))))
        return axes

    def _shares_the_tokens_name(self, name: str, place: int) -> bool:
        """Return True for a cache's growing axis that is named like the axis of the new tokens, though sizes differ."""
        decoder = self.decoder
        if decoder is None or decoder.cache_axes.get(name) != place:
            return False
        tokens = self.declared[decoder.tokens] or []
        return (self.declared[name] or [])[place] == tokens[decoder.token_axes[decoder.tokens]]

    def _is_batch(self, name: str, dims: Dims, place: int) -> bool:
        """Return True if the axis at index `place` of the input is probably the batch axis."""
        if "batch" in str(dims[place]).lower():
            return True
        if self.decoder and place in (self.decoder.cache_axes.get(name), self.decoder.token_axes.get(name)):
            return False
        if place == 0:
            return len(dims) > 1 or self._roles[name].purpose is Purpose.LENGTH
        # The state of a recurrent layer is [layers, batch, features].
        is_state = len(dims) == 3 and isinstance(dims[0], int) and bool(_STATE.search(name.lower()))
        return is_state and place == 1

    def _unit_of(self, name: str, axis: str, rank: int) -> int:
        """Estimate the smallest size that a dynamic axis of the input needs, which is 1 unless it is plain data."""
        declared = self._usage.model.index.inputs[name].type
        if self._roles[name].purpose is not Purpose.DATA or CACHE.search(name):
            return 1
        if shapes.dtype(shapes.element(declared)).kind != "f" and rank < 4:
            return 1
        is_audio = _AUDIO.search(f"{name} {axis}".lower())
        if rank <= 3 and (is_audio or self._usage.model.operators & {"STFT", "DFT"}):
            return max(self.stride, _MIN_AUDIO_UNIT)
        return min(self.stride, _MAX_UNIT_BY_RANK.get(rank, _MAX_UNIT))

    def _sizes_fixed_by_weights(self, name: str, rank: int) -> dict[int, int]:
        """Return the sizes, by axis index, that a Conv, MatMul, Gemm or attention operator forces on an input.

        Such an axis may be declared dynamic, but only one size can run.
        """
        found = cache_sizes(self._usage, name)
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
    """Return the size of a non-batch axis in the sample with this number.

    `place` is the axis's index among the non-batch axes. It offsets the size, so that the axes differ from each other.
    """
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
    """Return the size of a dimension, evaluating names that are expressions, such as `past + 1` or `32*height`."""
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
    """Raise `UsageError` if `--shape` or `--dim` has an unknown name, or a shape contradicts the model."""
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
