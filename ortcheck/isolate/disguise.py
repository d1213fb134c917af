"""Replaces a reproducer's weights and inputs by random values, so that it can be shared."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ortcheck.graph import payloads, sparse, walk, weights
from ortcheck.graph.walk import Array
from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.reduce import Holds

_DRAWS = 3
_LARGEST_DRAWN = 2.0**62  # numpy draws int64
_WORDS = ("a", "b", "c")
_DISTINCT_INTEGERS = ("keys_", "cats_", "classlabels_", "int64_vocabulary", "pool_")  # attributes that list keys


def disguise(case: Case, holds: Holds) -> tuple[Case, list[str]]:
    """The case with as few real values as the fault allows, and the names of what is still real.

    `graph/payloads.py` says which values are the user's data, and which count as part of the graph.
    """
    stored = list(payloads.find(case.model.proto))
    always_real = list(dict.fromkeys(payload.name for payload in stored if not payload.is_replaceable))
    replaceable = [payload.name for payload in stored if payload.is_replaceable]
    names = list(dict.fromkeys([*replaceable, *case.values]))
    for seed in range(_DRAWS):
        if holds(disguised := _replaced(case, names, seed)):
            return disguised, always_real
    holding = {tuple(names): case}  # by the names that are still real

    def is_enough(real: list[str]) -> bool:
        partly_disguised = _replaced(case, set(names) - set(real), 0)
        if holds(partly_disguised):
            holding[tuple(real)] = partly_disguised
        return tuple(real) in holding

    real = minimal(names, is_enough)
    return holding[tuple(real)], list(dict.fromkeys([*real, *always_real]))


def _replaced(case: Case, names: Collection[str], seed: int) -> Case:
    proto = walk.copy(case.model.proto)
    for payload in payloads.find(proto):
        if payload.is_replaceable and payload.name in names:
            _replace(payload, case.model.folder, seed)
    values = {name: _random_like(value, name, seed) if name in names else value for name, value in case.values.items()}
    return case.changed(case.model.derive(proto), values)


def _replace(payload: payloads.Payload, folder: Path, seed: int) -> None:
    holder, name = payload.holder, payload.name
    if isinstance(holder, TensorProto):
        array = _random_like(weights.array(holder, folder), name, seed)
        holder.CopyFrom(numpy_helper.from_array(array, holder.name))
    elif isinstance(holder, SparseTensorProto):
        # Which entries were pruned is the user's data too, so only their number remains.
        values = _random_like(weights.array(holder.values, folder), name, seed)
        random = np.random.default_rng([seed, *name.encode(), 0])
        positions = random.choice(math.prod(holder.dims), values.size, replace=False)
        sparse.store(holder, values, np.sort(positions))
    elif holder.floats:
        holder.floats[:] = _random_like(np.array(holder.floats, np.float32), name, seed).tolist()
    elif holder.strings:
        holder.strings[:] = [word.encode() for word in _distinct_words(len(holder.strings))]
    elif holder.name.startswith(_DISTINCT_INTEGERS):
        holder.ints[:] = range(len(holder.ints))
    else:
        holder.ints[:] = _random_like(np.array(holder.ints, np.int64), name, seed).tolist()


def _distinct_words(count: int) -> list[str]:
    """They start with the words of random inputs, so that a table still has an entry for those."""
    return [*_WORDS, *(f"word{number}" for number in range(count))][:count]


def _random_like(array: Array, name: str, seed: int) -> Array:
    """Of the old values only their rough size and spread remain, to one digit."""
    if isinstance(array, list):
        return [_random_like(item, name, seed) for item in array]
    random = np.random.default_rng([seed, *name.encode()])
    if array.dtype.kind in "OUST":
        return random.choice(np.array(_WORDS, object), array.shape)
    numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) if array.size else np.zeros(1)
    if array.dtype.kind == "b":
        return np.asarray(random.integers(0, 2, array.shape)).astype(array.dtype)
    if "int" in array.dtype.name:
        # An exact bound would give away an id, and be the very value where there is only one.
        high = _first_digit(min(numbers.max(), _LARGEST_DRAWN))
        low = min(_first_digit(numbers.min()), high - abs(high) // 2 if numbers.min() < numbers.max() else high)
        return np.asarray(random.integers(low, high + 1, array.shape)).astype(array.dtype)
    centre = _to_one_digit(numbers.mean())
    spread = _to_one_digit(numbers.std() or abs(numbers.mean()) / 4 or 1)
    drawn = centre + spread * random.standard_normal(array.shape)
    if numbers.min() > 0:
        drawn = np.abs(drawn)
    with np.errstate(over="ignore"):
        return np.asarray(drawn).astype(array.dtype)


def _to_one_digit(value: float) -> float:
    return float(f"{value:.0e}")


def _first_digit(value: float) -> int:
    """Round towards 0, so that an index stays within its table."""
    unit = 10 ** (len(str(abs(int(value)))) - 1)
    return int(int(value) / unit) * int(unit)
