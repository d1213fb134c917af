"""Fills each model input with values that suit its role, such as token ids, a mask or plain data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.sizes import InputShapes

_MAX_ELEMENTS = 1 << 28  # per input; this many float32 values take 1 GiB
# For string inputs; includes capitals, empty text, accents, digits and a space.
_WORDS = ("the", "Quick", "fox", "", "été", "42", "a b")
_NO_POSITION_LIMIT = 1 << 30  # a modulus that leaves positions unchanged


class Floats(StrEnum):
    """The distributions that float inputs are drawn from. `_FROM_STANDARD_NORMAL` defines each."""

    NORMAL = "normal"
    WIDE = "wide"
    POSITIVE = "positive"
    NEGATIVE = "negative"
    ZEROS = "zeros"
    TINY = "tiny"
    OFFSET = "offset"
    LARGE = "large"
    HALVES = "halves"
    TIES = "ties"


class Integers(StrEnum):
    """The ways to fill an input of integers."""

    VARIED = "varied"
    ZEROS = "zeros"
    ONES = "ones"
    NEGATIVE = "negative"


class Mask(StrEnum):
    """The ways to fill an attention mask."""

    FULL = "full"
    RIGHT_PADDED = "right-padded"
    LEFT_PADDED = "left-padded"
    EMPTY = "empty"
    WITH_A_TWO = "two"


_FROM_STANDARD_NORMAL: dict[Floats, Callable[[Array], Array]] = {
    Floats.NORMAL: lambda z: z,
    Floats.WIDE: lambda z: 4 * z,
    Floats.POSITIVE: lambda z: np.abs(z) / 4 + 0.05,
    Floats.NEGATIVE: lambda z: z - 1,
    Floats.ZEROS: np.zeros_like,
    Floats.TINY: lambda z: z / 1000,
    Floats.OFFSET: lambda z: z + 1000,
    Floats.LARGE: lambda z: 100 * z,
    Floats.HALVES: lambda z: np.round(2 * z) / 2,
    Floats.TIES: lambda z: (z > 0).astype(z.dtype),
}


@dataclass(frozen=True)
class Style:
    """The kinds of float, integer and mask values that one sample is filled with."""

    floats: Floats = Floats.NORMAL
    integers: Integers = Integers.VARIED
    mask: Mask = Mask.FULL
    combination: int = 0
    """A number that selects the values of inputs that are switches, scale factors or operator arguments."""


def fill(
    types: shapes.Types, roles: Mapping[str, Role], sizes: InputShapes, past: int, style: Style, random: Generator
) -> dict[str, Any]:
    """Generate a value for each model input, and return the values by input name.

    `past` is the number of tokens in a decoder's key-value cache; position ids start there. Raises `UncheckedError` if
    an input is too large, or is not made of tensors.
    """
    for name, shape in sizes.items():
        if math.prod(shape) > _MAX_ELEMENTS:
            raise UncheckedError(
                f"input {name!r} of shape {shapes.text(shape)} is too large to generate; give --inputs."
            )
    switches = [name for name, role in roles.items() if role.purpose is Purpose.CHOICE]
    values: dict[str, Any] = {}
    for name, role in roles.items():
        tensor = shapes.element(types[name])
        shape = sizes[name]
        if not tensor.tensor_type.elem_type:
            raise UncheckedError(f"input {name!r} is not a tensor, so ortcheck cannot generate it.")
        dtype = shapes.dtype(tensor)
        if role.purpose is Purpose.CHOICE:
            value = np.full(shape, _choice(role, switches.index(name), style.combination))
        elif role.purpose is Purpose.LENGTH:
            value = _lengths(shape, sizes, style)
        elif role.purpose is Purpose.POSITIONS:
            positions = past + np.arange(shape[-1]) if shape else np.array(past)
            value = np.broadcast_to(positions % (role.limit or _NO_POSITION_LIMIT), shape)
        else:
            value = _draw(role, shape, dtype, style, random)
        with np.errstate(all="ignore"):
            value = np.array(value).astype(dtype)
        if "sequence_type" in str(types[name]):
            values[name] = [value, np.flip(value).copy()]
        else:
            values[name] = value
    return values


def _choice(role: Role, switch_number: int, combination: int) -> object:
    """Return the value of a switch input for the given combination number.

    Each switch cycles through its choices. After every full cycle the switches are shifted against each other, so that
    different combinations of their values occur.
    """
    passes = combination // len(role.choices)
    shift = (passes & switch_number).bit_count()
    return role.choices[(combination + shift) % len(role.choices)]


def _draw(role: Role, shape: tuple[int, ...], dtype: np.dtype[Any], style: Style, random: Generator) -> Any:
    """Generate the values of one input from its role and element type. The caller casts them to `dtype`."""
    if role.purpose is Purpose.MASK:
        return _mask(shape, style.mask)
    if role.purpose is Purpose.SETTING:
        if style.combination == 0:
            return np.full(shape, 1.0)
        return random.uniform(0.7, 1, shape)
    if role.purpose is Purpose.SHAPE:
        # Ones and a single -1 make a Reshape target that is valid for any tensor.
        count = math.prod(shape)
        inferred_entry = style.combination % max(count, 1)
        return np.where(np.arange(count) == inferred_entry, -1, 1).reshape(shape)
    if dtype.kind == "O":
        other_words = _WORDS[:2] if role.choices else _WORDS
        return random.choice(np.array([*role.choices, *other_words], object), shape)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind in "iu":
        return _integers(role, shape, dtype, style, random)
    return _FROM_STANDARD_NORMAL[style.floats](random.standard_normal(shape, np.float32))


def _integers(role: Role, shape: tuple[int, ...], dtype: np.dtype[Any], style: Style, random: Generator) -> Any:
    """Generate the values of an integer input: valid ids, keys of a label encoder, bytes or small numbers."""
    if style.integers is Integers.ZEROS:
        return np.full(shape, 0)
    if style.integers is Integers.ONES:
        return np.full(shape, 1)
    wants_negative = style.integers is Integers.NEGATIVE
    if role.purpose is Purpose.IDS:
        ids = random.integers(0, min(role.limit or 1, np.iinfo(dtype).max), shape)
        if wants_negative:
            is_odd_place = np.arange(ids.size).reshape(shape) % 2
            return np.where(is_odd_place, ids, -1)
        return ids
    if role.choices:
        return random.choice(np.array([*role.choices, 1]), shape)
    if dtype.itemsize == 1:  # pixels, or quantized data
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    magnitudes = random.integers(1, 10, shape)
    if dtype.kind == "i" and (wants_negative or style.floats in (Floats.WIDE, Floats.NEGATIVE)):
        return magnitudes * random.choice([-1, 1], shape)
    return magnitudes


def _mask(shape: tuple[int, ...], style: Mask) -> Array:
    """Build an attention mask in the given style. Padded rows have 0 to 3 padded positions, and keep at least one."""
    mask = np.full(shape, int(style is not Mask.EMPTY))
    rows = mask.reshape(-1, shape[-1]) if mask.size else ()
    for number, row in enumerate(rows):
        padding = min(len(row) - 1, (2 + number) % 4)
        if style is Mask.RIGHT_PADDED:
            row[len(row) - padding :] = 0
        elif style is Mask.LEFT_PADDED:
            row[:padding] = 0
        elif style is Mask.WITH_A_TWO:
            row[0] = 2
    return mask


def _lengths(shape: tuple[int, ...], sizes: InputShapes, style: Style) -> Array:
    """Build the values of an input that holds the unpadded length of each row of another input.

    The first row has the full length. Unless the mask style is `FULL`, each later row is one shorter, down to 1. With
    the style `EMPTY`, the last row has length 0.
    """
    # The lengths are assumed to describe the first input that has two or more axes.
    padded_shape = next((size for size in sizes.values() if len(size) >= 2), (1, 3))
    first, second = padded_shape[:2]
    is_time_first = bool(shape) and first != shape[0] and second == shape[0]
    full_length = first if is_time_first else second
    if style.mask is Mask.FULL:
        return np.full(shape, max(full_length, 1))
    padding = np.arange(math.prod(shape)).reshape(shape)
    lengths = np.asarray(np.maximum(full_length - padding, 1))
    if style.mask is Mask.EMPTY and lengths.size:
        lengths.flat[-1] = 0
    return lengths
