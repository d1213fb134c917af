"""Replace a reproducer's weights and inputs with random values, so that it can be shared without the user's data."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ortcheck.graph import payloads, sparse, walk, weights
from ortcheck.graph.walk import Array
from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.reduce import CasePredicate

_MAX_SEEDS = 3  # random seeds to try before keeping some real values; each costs a comparison
_MAX_RANDOM_INTEGER = 2.0**62  # numpy draws int64, so the upper bound must fit in that type
_WORDS = ("a", "b", "c")  # the values that random string tensors are drawn from
_DISTINCT_INTEGERS = ("keys_", "cats_", "classlabels_", "int64_vocabulary", "pool_")  # attributes that list keys


def randomize(case: Case, holds: CasePredicate) -> tuple[Case, list[str]]:
    """Replace as many weights and inputs with random values as possible while `holds` stays true.

    Returns the new case, and the names of the tensors and attributes that still contain the user's real values.
    `graph/payloads.py` decides which values are user data and which are graph structure.
    """
    stored = list(payloads.find(case.model.proto))
    always_real = list(dict.fromkeys(payload.name for payload in stored if not payload.is_replaceable))
    replaceable = [payload.name for payload in stored if payload.is_replaceable]
    names = list(dict.fromkeys([*replaceable, *case.values]))
    for seed in range(_MAX_SEEDS):
        randomized = _replaced(case, names, seed)
        if holds(randomized):
            return randomized, always_real

    # The fault needs some real values, so search for a minimal set of them.
    reproducing = {tuple(names): case}  # keyed by the names that keep their real values

    def is_enough(real: list[str]) -> bool:
        partly_randomized = _replaced(case, set(names) - set(real), 0)
        if holds(partly_randomized):
            reproducing[tuple(real)] = partly_randomized
        return tuple(real) in reproducing

    real = minimal(names, is_enough)
    return reproducing[tuple(real)], list(dict.fromkeys([*real, *always_real]))


def _replaced(case: Case, names: Collection[str], seed: int) -> Case:
    """Return a copy of the case in which the named weights and inputs have random values."""
    proto = walk.copy(case.model.proto)
    for payload in payloads.find(proto):
        if payload.is_replaceable and payload.name in names:
            _replace(payload, case.model.folder, seed)
    values = {}
    for name, value in case.values.items():
        values[name] = _random_like(value, name, seed) if name in names else value
    return case.changed(case.model.derive(proto), values)


def _replace(payload: payloads.Payload, folder: Path, seed: int) -> None:
    """Overwrite one tensor or list attribute with random or placeholder values, in place."""
    holder, name = payload.holder, payload.name
    if isinstance(holder, TensorProto):
        array = _random_like(weights.array(holder, folder), name, seed)
        holder.CopyFrom(numpy_helper.from_array(array, holder.name))
    elif isinstance(holder, SparseTensorProto):
        # The sparsity pattern is user data too, so keep only the number of entries.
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
    """Return `count` distinct placeholder words for a vocabulary.

    The list starts with the words that random string inputs use, so that lookups of those inputs still succeed.
    """
    return [*_WORDS, *(f"word{number}" for number in range(count))][:count]


def _random_like(array: Array, name: str, seed: int) -> Array:
    """Return random values with the array's shape and dtype, and roughly its distribution.

    Only the mean and spread, or for integers the range, carry over, and only to one significant digit.
    """
    if isinstance(array, list):
        return [_random_like(item, name, seed) for item in array]
    random = np.random.default_rng([seed, *name.encode()])
    if array.dtype.kind in "OUST":
        return random.choice(np.array(_WORDS, object), array.shape)
    if array.size:
        numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    else:
        numbers = np.zeros(1)
    if array.dtype.kind == "b":
        return np.asarray(random.integers(0, 2, array.shape)).astype(array.dtype)
    if "int" in array.dtype.name:
        # Round the bounds: an exact bound would leak an id, and would be the real value if there is only one.
        high = _first_digit(min(numbers.max(), _MAX_RANDOM_INTEGER))
        # If the real values vary, keep the range open even when both bounds round to the same number.
        is_varied = numbers.min() < numbers.max()
        highest_low = high - abs(high) // 2 if is_varied else high
        low = min(_first_digit(numbers.min()), highest_low)
        return np.asarray(random.integers(low, high + 1, array.shape)).astype(array.dtype)
    centre = _to_one_digit(numbers.mean())
    spread = _to_one_digit(numbers.std() or abs(numbers.mean()) / 4 or 1)
    drawn = centre + spread * random.standard_normal(array.shape)
    if numbers.min() > 0:
        drawn = np.abs(drawn)
    with np.errstate(over="ignore"):
        return np.asarray(drawn).astype(array.dtype)


def _to_one_digit(value: float) -> float:
    """Round to the nearest number with one significant digit."""
    return float(f"{value:.0e}")


def _first_digit(value: float) -> int:
    """Round towards zero to one significant digit, so that an index stays within its table."""
    unit = 10 ** (len(str(abs(int(value)))) - 1)
    return int(int(value) / unit) * int(unit)
