"""Fills the inputs with values that suit their roles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.inputs.roles import Kind, Role
from ortcheck.inputs.sizes import Shapes

_MOST_ELEMENTS = 1 << 28
_WORDS = ("the", "Quick", "fox", "", "été", "42", "a b")
_FLOATS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda z: z,
    "wide": lambda z: 4 * z,
    "positive": lambda z: np.abs(z) / 4 + 0.05,
    "negative": lambda z: z - 1,
    "zeros": np.zeros_like,
    "tiny": lambda z: z / 1000,
    "offset": lambda z: z + 1000,
    "large": lambda z: 100 * z,
    "halves": lambda z: np.round(2 * z) / 2,
    "ties": lambda z: (z > 0).astype(z.dtype),
}


@dataclass(frozen=True)
class Style:
    floats: str = "normal"
    integers: str = "varied"
    """Or `zeros`, `ones` or `negative`."""
    mask: str = "full"
    """Or `right-padded`, `left-padded`, `empty` or `two`."""
    turn: int = 0
    """Picks among the values of switches."""


def fill(
    types: shapes.Types, roles: Mapping[str, Role], sizes: Shapes, past: int, style: Style, random: Generator
) -> dict[str, Any]:
    for name, shape in sizes.items():
        if math.prod(shape) > _MOST_ELEMENTS:
            raise UncheckedError(f"input {name!r} of shape {shapes.text(shape)} is too large to invent; give --inputs.")
    switches = [name for name, role in roles.items() if role.kind is Kind.CHOICE]
    values: dict[str, Any] = {}
    for name, role in roles.items():
        tensor, shape = shapes.element(types[name]), sizes[name]
        if not tensor.tensor_type.elem_type:
            raise UncheckedError(f"input {name!r} is not a tensor, and ortcheck cannot invent it.")
        dtype = shapes.dtype(tensor)
        if role.kind is Kind.CHOICE:
            # Switches go out of step, so that their combinations come up.
            turn = style.turn + (style.turn // len(role.choices) & switches.index(name)).bit_count()
            value = np.full(shape, role.choices[turn % len(role.choices)])
        elif role.kind is Kind.LENGTH:
            value = _lengths(shape, sizes, style)
        elif role.kind is Kind.POSITIONS:
            positions = past + np.arange(shape[-1]) if shape else np.array(past)
            value = np.broadcast_to(positions % (role.limit or 1 << 30), shape)
        else:
            value = _draw(role, shape, dtype, style, random)
        with np.errstate(all="ignore"):
            value = np.array(value).astype(dtype)
        values[name] = [value, np.flip(value).copy()] if "sequence_type" in str(types[name]) else value
    return values


def _draw(role: Role, shape: tuple[int, ...], dtype: np.dtype[Any], style: Style, random: Generator) -> Any:
    if role.kind is Kind.MASK:
        return _mask(shape, style.mask)
    if role.kind is Kind.SETTING:
        return np.full(shape, 1.0) if style.turn == 0 else random.uniform(0.7, 1, shape)
    if role.kind is Kind.SHAPE:
        return np.where(np.arange(math.prod(shape)) == style.turn % max(math.prod(shape), 1), -1, 1).reshape(shape)
    if dtype.kind == "O":
        return random.choice(np.array([*role.choices, *_WORDS[: 2 if role.choices else None]], object), shape)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind not in "iu":
        return _FLOATS[style.floats](random.standard_normal(shape, np.float32))
    if style.integers in ("zeros", "ones"):
        return np.full(shape, int(style.integers == "ones"))
    if role.kind is Kind.IDS:
        ids = random.integers(0, min(role.limit or 1, np.iinfo(dtype).max), shape)
        return np.where(np.arange(ids.size).reshape(shape) % 2, ids, -1) if style.integers == "negative" else ids
    if role.choices:
        return random.choice(np.array([*role.choices, 1]), shape)
    if dtype.itemsize == 1:  # pixels, or quantized data
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    signed = dtype.kind == "i" and (style.integers == "negative" or style.floats in ("wide", "negative"))
    return random.integers(1, 10, shape) * (random.choice([-1, 1], shape) if signed else 1)


def _mask(shape: tuple[int, ...], style: str) -> Array:
    mask = np.full(shape, int(style != "empty"))
    rows = mask.reshape(-1, shape[-1]) if mask.size else ()
    for number, row in enumerate(rows):
        padding = min(len(row) - 1, (2 + number) % 4)
        if style == "right-padded":
            row[len(row) - padding :] = 0
        elif style == "left-padded":
            row[:padding] = 0
        elif style == "two":
            row[0] = 2
    return mask


def _lengths(shape: tuple[int, ...], sizes: Shapes, style: Style) -> Array:
    """The first row is whole; on padded samples the others are shorter."""
    main = next((size for size in sizes.values() if len(size) >= 2), (1, 3))
    batch_first = not shape or main[0] == shape[0] or main[1] != shape[0]
    shorter = np.arange(math.prod(shape)).reshape(shape) * (style.mask != "full")
    return np.asarray(np.maximum(main[1 if batch_first else 0] - shorter, 1))
