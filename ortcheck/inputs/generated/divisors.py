"""Keeps generated inputs from causing an integer division by zero, which ONNX leaves undefined."""

import numpy as np
from numpy.random import Generator

from ortcheck.graph import shapes, walk
from ortcheck.graph.walk import Array
from ortcheck.inputs.forecast import ShapePropagator
from ortcheck.inputs.roles import Purpose, Role
from ortcheck.inputs.usage import Usage

_MAX_ROUNDS = 60  # bounds the time per sample, as each round propagates values through the graph
_ROUNDS_PER_RANGE = 6  # the range of the new values doubles after this many rounds
_FIRST_RANGE = 10  # the exclusive upper bound at the start, the same as for plain integer data


class Divisors:
    """The divisors of integer Div and Mod nodes that are computed from the values of model inputs."""

    def __init__(self, usage: Usage, forecaster: ShapePropagator, roles: dict[str, Role]) -> None:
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
        """Return True if no divisor is known to contain a 0 for these input values."""
        return not self._zeros(values)

    def correct(self, values: dict[str, Array], random: Generator, *, floats_too: bool) -> bool:
        """Redraw, in place, the input elements that make a divisor 0. Return True if no divisor is 0 afterwards.

        The range of the new values widens as rounds go by. Float inputs are changed only if `floats_too` is set.
        """
        zeros = self._zeros(values)
        for number in range(_MAX_ROUNDS):
            if not zeros:
                break
            divisor, is_zero = next(iter(zeros.items()))
            names = [name for name in self._sources[divisor] if floats_too or values[name].dtype.kind != "f"]
            if not names:
                break
            top = _FIRST_RANGE * 2 ** (number // _ROUNDS_PER_RANGE)
            redrawn = dict(values)
            # Every other round changes a single input, because one input may have to be larger than the others.
            if number % 2:
                names = [names[number // 2 % len(names)]]
            for name in names:
                fresh = _draw_replacement(values[name], self._roles[name], top, random)
                redrawn[name] = np.where(_elements_causing_zeros(is_zero, values[name].shape), fresh, values[name])
            remaining = self._zeros(redrawn)
            if self._count(remaining) <= self._count(zeros):
                values.update(redrawn)
                zeros = remaining
        return not zeros

    def _zeros(self, values: dict[str, Array]) -> dict[str, Array]:
        """Map each divisor that contains a 0 to a boolean array that marks its zeros, in graph order."""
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
        """Count the zeros in each divisor, in graph order.

        Comparing two such lists gives priority to earlier divisors, because a 0 there makes later values meaningless.
        """
        return [int(np.sum(zeros.get(name, 0))) for name in self._sources]


def _draw_replacement(old: Array, role: Role, top: int, random: Generator) -> Array:
    """Draw new values with the shape and type of `old`, below `top` or the role's own limit. A mask becomes ones."""
    if role.purpose is Purpose.MASK:
        return np.ones_like(old)
    if old.dtype.kind == "b":
        return np.asarray(random.random(old.shape) < 0.5)
    if old.dtype.kind == "f":
        return np.asarray(random.uniform(1, top, old.shape)).astype(old.dtype)
    top = min(role.limit or top, np.iinfo(old.dtype).max)
    return np.asarray(random.integers(0, top, old.shape)).astype(old.dtype)


def _elements_causing_zeros(is_zero: Array, shape: tuple[int, ...]) -> Array:
    """Return a boolean array that marks the elements of an input that probably cause a divisor's zeros.

    `is_zero` marks the zeros of the divisor, and `shape` is the input's shape. Axes are matched by their size.
    """
    if is_zero.squeeze().shape == tuple(size for size in shape if size != 1):
        return is_zero.reshape(shape)
    blamed = np.ones(shape, bool)
    unmatched = list(range(is_zero.ndim))
    for axis, size in enumerate(shape):
        matching_axis = next((other for other in unmatched if is_zero.shape[other] == size), None)
        if matching_axis is not None:
            unmatched.remove(matching_axis)
            rows = np.moveaxis(is_zero, matching_axis, 0).reshape(size, -1).any(axis=1)
            np.moveaxis(blamed, axis, 0)[~rows] = False
    return blamed
