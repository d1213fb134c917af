"""Replaces a reproducer's weights and inputs by random values, so that it can be shared."""

import math
from collections.abc import Collection

import numpy as np
from onnx import numpy_helper

from ortcheck.graph import walk, weights
from ortcheck.graph.walk import Array
from ortcheck.search.hunt import Case
from ortcheck.search.minimal import minimal
from ortcheck.search.reduce import Holds

_DRAWS = 3


def disguise(case: Case, holds: Holds) -> tuple[Case, list[str]]:
    """The case with as few real values as the fault allows, and the names of the tensors that are still real.

    Constants of one element, and short lists of int64 such as shapes and axes, count as part of the graph.
    """
    stored = walk.named_constants(case.model.proto)
    weighty = (name for name, tensor in stored if math.prod(tensor.dims) > (16 if tensor.data_type == 7 else 1))
    names = list(dict.fromkeys([*weighty, *case.values]))
    for seed in range(_DRAWS):
        if holds(disguised := _replaced(case, names, seed)):
            return disguised, []
    found = {tuple(names): case}

    def enough(real: list[str]) -> bool:
        if holds(candidate := _replaced(case, set(names) - set(real), 0)):
            found[tuple(real)] = candidate
        return tuple(real) in found

    real = minimal(names, enough)
    return found[tuple(real)], real


def _replaced(case: Case, names: Collection[str], seed: int) -> Case:
    proto = walk.copy(case.model.proto)
    for name, tensor in walk.named_constants(proto):
        if name in names:
            array = _random_like(weights.array(tensor, case.model.folder), name, seed)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in walk.all_nodes(proto):  # `named_constants` gave copies of these
        if node.op_type == "Constant" and node.output[0] in names and node.attribute[0].name != "value":
            array = _random_like(np.array(walk.attribute(node, node.attribute[0].name)), node.output[0], seed)
            field = node.attribute[0].floats if node.attribute[0].floats else node.attribute[0].ints
            field[:] = array.tolist()
    values = {name: _random_like(value, name, seed) if name in names else value for name, value in case.values.items()}
    return case.changed(case.model.derive(proto), values)


def _random_like(array: Array, name: str, seed: int) -> Array:
    """Of the old values only their rough size and spread remain, to one digit."""
    if isinstance(array, list):
        return [_random_like(item, name, seed) for item in array]
    random = np.random.default_rng([seed, *name.encode()])
    if array.dtype.kind == "O":
        return random.choice(np.array(["a", "b", "c"], object), array.shape)
    numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) if array.size else np.zeros(1)
    if array.dtype.kind == "b" or "int" in array.dtype.name:
        low, high = (0, 1) if array.dtype.kind == "b" else (int(numbers.min()), int(min(numbers.max(), 2.0**62)))
        return np.asarray(random.integers(min(low, high), high + 1, array.shape)).astype(array.dtype)
    centre, spread = (
        float(f"{value:.0e}") for value in (numbers.mean(), numbers.std() or abs(numbers.mean()) / 4 or 1)
    )
    drawn = centre + spread * random.standard_normal(array.shape)
    with np.errstate(over="ignore"):
        return np.asarray(np.abs(drawn) if numbers.min() > 0 else drawn).astype(array.dtype)
