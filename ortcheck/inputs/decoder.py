"""Recognizes a decoder with a key-value cache, and builds the inputs for one part of a text.

A decoder first runs on a whole prompt with an empty cache. After that it runs on one token at a time, and each of those
steps gets the cache that the previous run returned. A merged decoder has a separate branch for each of the two uses.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.graph.shapes import Dims
from ortcheck.inputs.roles import Purpose, Role, role_of
from ortcheck.inputs.usage import Usage
from ortcheck.runtime.trial import Values

CACHE = re.compile(r"past|cache")
_OF_ENCODER = re.compile(r"encoder|cross")
_LENGTH = re.compile(r"past|seq|len")
_EMBEDDINGS = re.compile(r"inputs?_embed")
# The words in which the names of a cache's input and output differ, as in past_key_values.0.key and present.0.key.
_DIRECTION = frozenset({"cache", "past", "present", "new", "next", "updated", "in", "input", "out", "output"})
_MIN_CACHE_RANK = 3  # batch, tokens and features; an input of lower rank is a length, a position or a switch
# These keep the size of their input's last axis.
_KEEPING_WIDTH = frozenset({"Add", "Cast", "Clip", "Identity", "Mul", "RotaryEmbedding"})


@dataclass(frozen=True)
class Decoder:
    """The inputs and outputs through which a decoder reads tokens and keeps its cache. All are given by name."""

    tokens: str
    token_axes: Mapping[str, int]
    """For each input with one entry per new token, such as `input_ids` or `position_ids`, the axis of the tokens."""
    masks: tuple[str, ...]
    """The attention masks, whose last axis covers the cached tokens as well as the new ones."""
    cache_axes: Mapping[str, int]
    """For each cache input that grows with the text, the axis along which it grows."""
    presents: Mapping[str, str | None]
    """For each cache input, growing or not, the output that holds its next value. None if there is no such output."""
    switch: str | None
    """The boolean input that selects a merged decoder's branch, such as `use_cache_branch`."""

    @classmethod
    def of(cls, usage: Usage) -> "Decoder | None":
        """Describe the model as a decoder, or return None if it has no tokens or no cache that can grow."""
        index = usage.model.index
        dims = {name: shapes.dims(value.type) or [] for name, value in index.inputs.items()}
        caches = [name for name in dims if CACHE.search(name) and len(dims[name]) >= _MIN_CACHE_RANK]
        cache_axes = {}
        for name in caches:
            axis = _growing_axis(dims[name], cache_sizes(usage, name))
            if axis is not None and not _OF_ENCODER.search(name):
                cache_axes[name] = axis
        if not cache_axes:
            return None

        # If a model holds its encoder too, the decoder's inputs are the ones that are named after it.
        own = [name for name in dims if name.startswith("decoder_")] or dims
        roles = {
            name: role_of(usage, name) for name in dims if name not in caches and (name in own or CACHE.search(name))
        }
        token_axes = _token_axes(dims, roles)
        if not token_axes:
            return None
        masks, switch = [], None
        for name, role in roles.items():
            if role.purpose is Purpose.MASK and not _is_of_encoder(name, dims):
                masks.append(name)
            elif CACHE.search(name) and set(role.choices) == {True, False}:
                switch = name
        outputs = {_without_direction(name): name for name in index.outputs}
        presents = {name: outputs.get(_without_direction(name)) for name in caches}
        return cls(next(iter(token_axes)), token_axes, tuple(masks), cache_axes, presents, switch)

    def new_length(self, values: Values) -> int:
        """Return the number of new tokens in a set of inputs."""
        return int(values[self.tokens].shape[self.token_axes[self.tokens]])

    def cached_length(self, values: Values) -> int:
        """Return the number of cached tokens in a set of inputs."""
        return max(int(values[name].shape[axis]) for name, axis in self.cache_axes.items())

    def part(self, text: Values, start: int, end: int) -> dict[str, Any]:
        """Return the inputs for the tokens from `start` up to `end` of `text`, which holds the inputs of a prompt.

        If `start` is above 0, the result lacks the caches that an earlier run must supply.
        """
        values = dict(text)
        for name, axis in self.token_axes.items():
            values[name] = np.take(text[name], range(start, end), axis)
        for name in self.masks:
            values[name] = text[name][..., :end]
        if self.switch:
            values[self.switch] = np.full_like(text[self.switch], start > 0)
        if start:
            values = {name: value for name, value in values.items() if not self.presents.get(name)}
        return values

    def last_step(self, text: Values, outputs: Values) -> dict[str, Any] | None:
        """Return the inputs of the step that reads a prompt's last token, with the cache from the prompt's `outputs`.

        Return None if `text` is not an unpadded prompt of several tokens, or if its cache does not hold all of them.
        """
        length = self.new_length(text)
        is_padded = any(text[name].ndim != 2 or not text[name].all() for name in self.masks)
        if length < 2 or is_padded or self.cached_length(text):
            return None
        values = self.part(text, length - 1, length)
        for name, present in self.presents.items():
            if present and name in self.cache_axes:
                if outputs[present].shape[self.cache_axes[name] :][:1] != (length,):
                    return None
                values[name] = np.take(outputs[present], range(length - 1), self.cache_axes[name])
            elif present:
                values[name] = outputs[present]
        return values


def _is_of_encoder(mask: str, dims: Mapping[str, Dims]) -> bool:
    """Return True if a mask is named after the encoder, or shares its last axis with an input that is."""
    length = dims[mask][-1] if dims[mask] else None
    sharing = [name for name in dims if isinstance(length, str) and length in dims[name]]
    return any(_OF_ENCODER.search(name) for name in (mask, str(length), *sharing))


def _growing_axis(dims: Dims, fixed: Mapping[int, int]) -> int | None:
    """Return the axis of a cache that counts tokens, or None if there is no such dynamic axis."""
    dynamic = []
    for axis, dim in enumerate(dims):
        is_possible = axis or _LENGTH.search(str(dim).lower())  # a first axis is the batch, unless named otherwise
        if is_possible and axis not in fixed and not isinstance(dim, int) and "batch" not in str(dim).lower():
            dynamic.append(axis)
    named = [axis for axis in dynamic if _LENGTH.search(str(dims[axis]).lower())]
    usual = [axis for axis in dynamic if axis == len(dims) - 2]  # as in [batch, heads, tokens, head size]
    return next(iter(named + usual + dynamic), None)


def _token_axes(dims: Mapping[str, Dims], roles: Mapping[str, Role]) -> dict[str, int]:
    """Return the token axis of each input that has an entry per new token. The tokens themselves come first."""
    axes = {}
    for name in sorted(roles, key=lambda name: -(roles[name].limit or 0)):  # the vocabulary is the largest table
        if _EMBEDDINGS.search(name) and len(dims[name]) >= 2:
            axes[name] = len(dims[name]) - 2
        elif roles[name].purpose is Purpose.IDS and dims[name] and not _OF_ENCODER.search(name):
            is_time_first = "batch" in str(dims[name][-1]).lower()
            axes[name] = 0 if is_time_first else len(dims[name]) - 1
    if not axes:
        return {}
    tokens = next(iter(axes))
    length = dims[tokens][axes[tokens]]
    axes = {name: axis for name, axis in axes.items() if dims[name][axis] == length}
    for name, role in roles.items():
        if (
            role.purpose is Purpose.POSITIONS
            and dims[name]
            and isinstance(dims[name][-1], int) == isinstance(length, int)
        ):
            axes[name] = dims[name].index(length) if length in dims[name] else len(dims[name]) - 1
        elif role.purpose is not Purpose.MASK and isinstance(length, str) and length in dims[name]:
            axes.setdefault(name, dims[name].index(length))
    return axes


def _without_direction(name: str) -> tuple[str, ...]:
    """Return the words of a cache's name that its input and its output have in common."""
    words = re.findall(r"[a-z]+|\d+", re.sub("key_values?(?=[._]\\d)", "", name.lower()))
    return tuple(word for word in words if word not in _DIRECTION)


def cache_sizes(usage: Usage, name: str) -> dict[int, int]:
    """Return the number of heads and the head size, by axis, that an attention operator requires of a cache input.

    Exporters often declare those axes as dynamic, although only one size can run.
    """
    for node, slot in usage.uses(name, through={"Cast", "Identity"}):
        heads, width = _heads_and_width(usage, node, slot)
        if heads:
            heads_axis = 2 if node.op_type == "Attention" and node.domain == "com.microsoft" else 1
            return {heads_axis: heads, heads_axis + 2: width // heads} if width else {heads_axis: heads}
    return {}


def _heads_and_width(usage: Usage, node: NodeProto, slot: int) -> tuple[int, int]:
    """Return the number of heads of the cache at input `slot`, and their total width. Either is 0 if it is unknown."""
    heads: int = walk.attribute(node, "kv_num_heads") or walk.attribute(node, "num_heads", 0)
    match node.op_type, slot:
        case "GroupQueryAttention", 3 | 4 if not node.input[1]:  # the query input holds the keys and values too
            all_heads = walk.attribute(node, "num_heads", 0) + 2 * heads
            return heads, _width(usage, node.input[0]) * heads // max(all_heads, 1)
        case "GroupQueryAttention", 3 | 4:
            return heads, _width(usage, node.input[slot - 2])
        case "MultiHeadAttention", 6 | 7:
            return heads, _width(usage, node.input[slot - 5])
        case "Attention", 4 if node.domain == "com.microsoft":
            weights = usage.dims(node.input[1])
            return heads, weights[-1] // 3 if weights and isinstance(weights[-1], int) else 0
        case "Attention", 4 | 5 if node.domain in walk.STANDARD_DOMAINS:
            new = usage.dims(node.input[slot - 3])
            if len(new) == 4 and isinstance(new[1], int) and isinstance(new[3], int):
                return new[1], new[1] * new[3]
            return heads, _width(usage, node.input[slot - 3])
    return 0, 0


def _width(usage: Usage, name: str) -> int:
    """Return the size of a tensor's last axis, or 0 if it is unknown.

    Shape inference stops at ONNX Runtime's own operators, so the size may have to be read from a projection's weights.
    """
    dims, node = usage.dims(name), usage.producer(name)
    if dims and isinstance(dims[-1], int):
        return dims[-1]
    if node is None:
        return 0
    if node.op_type == "MatMulNBits":
        return int(walk.attribute(node, "N", 0))
    if node.op_type in ("MatMul", "MatMulInteger"):
        return _width(usage, node.input[1])
    return _width(usage, node.input[0]) if node.op_type in _KEEPING_WIDTH else 0
