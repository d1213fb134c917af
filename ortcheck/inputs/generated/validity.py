"""Turns invented values into ones that ONNX allows, where the graph shows what those are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.generated.arguments import Arguments, ArgumentValues
from ortcheck.inputs.generated.divisors import Divisors
from ortcheck.inputs.generated.values import Integers, Mask, Style
from ortcheck.inputs.roles import Role
from ortcheck.inputs.sizes import Sizer
from ortcheck.inputs.usage import Usage
from ortcheck.runtime.trial import Failure


@dataclass(frozen=True)
class Corrected:
    """A sample's values after `Validity.correct`, and what could not be put right."""

    values: dict[str, Any]
    violation: str | None = None
    """What ONNX still forbids in them. Nothing that a runtime makes of such a sample is wrong."""
    is_doubtful: bool = False
    """Whether no arguments were found that fit the rest of the graph."""


class Validity:
    """Corrects the inputs that become arguments or divisors. It takes the graph to be well formed."""

    def __init__(self, usage: Usage, forecaster: Forecaster, roles: dict[str, Role], sizer: Sizer, seed: int) -> None:
        self._arguments = Arguments(usage, forecaster, roles, sizer.open_vectors())
        self._divisors = Divisors(usage, forecaster, roles)
        self._seed = seed
        self._found: dict[object, ArgumentValues] = {}

    @property
    def is_needed(self) -> bool:
        """Whether any input becomes an argument or a divisor."""
        return bool(self._arguments.inputs or self._divisors.nodes)

    def correct(self, values: Mapping[str, Any], style: Style, random: Generator, *, is_edge: bool) -> Corrected:
        """Values that ONNX allows. An edge sample keeps those it is named after, even if it is then of no use."""
        # Sequences are no part of a forecast.
        tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        violation = None
        is_doubtful = False
        if self._arguments.inputs:
            if style.integers in (Integers.ONES, Integers.ZEROS) and not is_edge:
                # The last resort, for a runtime that rejects all that the search finds.
                found = self._arguments.assess(dict(tensors), {})
            else:
                found = self._search(tensors, style.combination)
            tensors |= {name: found.values[name] for name in self._arguments.inputs}
            violation = next(iter(found.violations), None)
            is_doubtful = not found.may_run
        if is_edge and (style.integers is Integers.ZEROS or style.mask is Mask.EMPTY):
            divides = self._divisors.are_nonzero(tensors)
        else:
            divides = self._divisors.correct(tensors, random, floats_too=not is_edge)
        if not divides:
            violation = "an integer divisor of 0"
        return Corrected({**values, **tensors}, violation, is_doubtful)

    def may_cause(self, failure: Failure) -> bool:
        """Whether the node that fails is one whose argument or divisor was invented."""
        nodes = (*self._arguments.nodes, *self._divisors.nodes)
        return any(f"{node.op_type} node. Name:'{node.name}'" in failure.message for node in nodes)

    def _search(self, tensors: Mapping[str, Any], combination: int) -> ArgumentValues:
        """Samples that differ in their data alone share one search."""
        key = (combination, *(value.shape for value in tensors.values()))
        if key not in self._found:
            self._found[key] = self._arguments.search(tensors, np.random.default_rng([self._seed, combination]))
        return self._found[key]
