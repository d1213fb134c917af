"""Keeps invented values from making an integer divisor 0, which ONNX leaves undefined."""

import numpy as np
from numpy.random import Generator

from ortcheck.graph import shapes, walk
from ortcheck.graph.walk import Array
from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import Usage

_MAX_ROUNDS = 60
_ROUNDS_PER_RANGE = 6
_FIRST_RANGE = 10


class Divisors:
    """The divisors of integer Div and Mod nodes that the values of inputs decide."""

    def __init__(self, usage: Usage, forecaster: Forecaster, roles: dict[str, Role]) -> None:
        self._forecaster = forecaster
        self._roles = roles
        self._sources: dict[str, list[str]] = {}
        self.nodes = []
        for node in walk.all_nodes(usage.model.proto):
            if node.op_type not in ("Div", "Mod") or len(node.input) != 2:
                continue
            sources = usage.sources(node.input[1])
            if not sources:
                continue
            declared = usage.model.types.get(node.input[1]) or usage.model.types.get(node.input[0])
            if declared and declared.tensor_type.elem_type and shapes.dtype(declared).kind not in "iu":
                continue
            self._sources[node.input[1]] = sources
            self.nodes.append(node)

    def are_nonzero(self, values: dict[str, Array]) -> bool:
        """Whether these inputs leave no 0 in any divisor."""
        return not self._zeros(values)

    def correct(self, values: dict[str, Array], random: Generator, *, floats_too: bool) -> bool:
        """Draw the elements again that lead to a 0, from an ever wider range. Whether no 0 is left."""
        zeros = self._zeros(values)
        for number in range(_MAX_ROUNDS):
            if not zeros:
                break
            divisor, where = next(iter(zeros.items()))
            names = [name for name in self._sources[divisor] if floats_too or values[name].dtype.kind != "f"]
            if not names:
                break
            top = _FIRST_RANGE * 2 ** (number // _ROUNDS_PER_RANGE)
            redrawn = dict(values)
            # Every other round changes one input alone, as one may have to outgrow the others.
            if number % 2:
                names = [names[number // 2 % len(names)]]
            for name in names:
                fresh = _fresh(values[name], self._roles[name], top, random)
                redrawn[name] = np.where(_elements_behind(where, values[name].shape), fresh, values[name])
            left = self._zeros(redrawn)
            if self._count(left) <= self._count(zeros):
                values.update(redrawn)
                zeros = left
        return not zeros

    def _zeros(self, values: dict[str, Array]) -> dict[str, Array]:
        """Where each divisor is 0, in the order of the graph."""
        if not self._sources:
            return {}
        fed: dict[str, Array] = {}
        for sources in self._sources.values():
            fed |= {name: values[name] for name in sources}
        sizes = {name: np.shape(value) for name, value in values.items()}
        forecast = self._forecaster.run(sizes, fed)
        found = {}
        for node in forecast.visited:
            if node.op_type in ("Div", "Mod") and node.input[1] in self._sources:
                divisor = forecast.values.get(node.input[1])
                if divisor is not None and divisor.dtype.kind in "iu" and not divisor.all():
                    found[node.input[1]] = np.asarray(divisor == 0)
        return found

    def _count(self, zeros: dict[str, Array]) -> list[int]:
        """Earlier divisors weigh more, as a 0 there makes nonsense of the later ones."""
        return [int(np.sum(zeros.get(name, 0))) for name in self._sources]


def _fresh(old: Array, role: Role, top: int, random: Generator) -> Array:
    """New values for an input, below `top` unless its role sets the limit."""
    if role.purpose is Purpose.MASK:
        return np.ones_like(old)
    if old.dtype.kind == "b":
        return np.asarray(random.random(old.shape) < 0.5)
    if old.dtype.kind == "f":
        return np.asarray(random.uniform(1, top, old.shape)).astype(old.dtype)
    top = min(role.limit or top, np.iinfo(old.dtype).max)
    return np.asarray(random.integers(0, top, old.shape)).astype(old.dtype)


def _elements_behind(where: Array, shape: tuple[int, ...]) -> Array:
    """The elements of an input that probably lead to those of a divisor. Axes are matched by their size."""
    if where.squeeze().shape == tuple(size for size in shape if size != 1):
        return where.reshape(shape)
    blamed = np.ones(shape, bool)
    unmatched = list(range(where.ndim))
    for axis, size in enumerate(shape):
        twin = next((other for other in unmatched if where.shape[other] == size), None)
        if twin is not None:
            unmatched.remove(twin)
            rows = np.moveaxis(where, twin, 0).reshape(size, -1).any(axis=1)
            np.moveaxis(blamed, axis, 0)[~rows] = False
    return blamed
