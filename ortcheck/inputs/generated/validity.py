"""Corrects generated inputs so that operator arguments and integer divisors have values that ONNX allows.

An argument is an operator input that configures the operator, such as a target shape, axes or the steps of a Slice.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from ortcheck.graph import walk
from ortcheck.inputs.forecast import ShapePropagator
from ortcheck.inputs.generated.arguments import Arguments, ArgumentValues
from ortcheck.inputs.generated.divisors import Divisors
from ortcheck.inputs.generated.values import Integers, Mask, Style
from ortcheck.inputs.roles import READ_AS_LENGTHS, Purpose, Role
from ortcheck.inputs.sizes import Sizer
from ortcheck.inputs.usage import Usage
from ortcheck.runtime.trial import Failure


@dataclass(frozen=True)
class Corrected:
    """The result of `Validity.correct`: a sample's corrected values, and any problem that remains."""

    values: dict[str, Any]
    violation: str | None = None
    """A description of what ONNX still forbids in the values, or None.

    No result that a runtime gives for a forbidden sample can be called wrong.
    """
    is_doubtful: bool = False
    """Whether the search failed to find operator arguments that are compatible with the rest of the graph."""


class Validity:
    """A corrector for model inputs that become operator arguments or divisors. It assumes a well-formed graph."""

    def __init__(
        self, usage: Usage, forecaster: ShapePropagator, roles: dict[str, Role], sizer: Sizer, seed: int
    ) -> None:
        self._arguments = Arguments(usage, forecaster, roles, sizer.open_vectors())
        self._divisors = Divisors(usage, forecaster, roles)
        self._forecaster = forecaster
        self._length_readers = {
            name: [node for node, slot in usage.uses(name) if (node.op_type, slot) in READ_AS_LENGTHS]
            for name, role in roles.items()
            if role.purpose is Purpose.LENGTH
        }
        self._seed = seed
        self._found: dict[object, ArgumentValues] = {}

    @property
    def is_needed(self) -> bool:
        """Whether any model input becomes an operator argument, an integer divisor or a sequence length."""
        return bool(self._arguments.inputs or self._divisors.nodes or any(self._length_readers.values()))

    def correct(self, values: Mapping[str, Any], style: Style, random: Generator, *, is_edge: bool) -> Corrected:
        """Return the sample's values with valid operator arguments and nonzero divisors, as far as possible.

        An edge-case sample keeps the values that define it, such as all zeros, even if they make a divisor 0. The
        result then reports a violation.
        """
        # Shape propagation handles only tensors, so sequences are left out.
        tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        tensors |= self._lengths_within_sequences(tensors)
        violation = None
        is_doubtful = False
        if self._arguments.inputs:
            if style.integers in (Integers.ONES, Integers.ZEROS) and not is_edge:
                # All ones or all zeros are the last resort when the runtime rejects every search result. Keep them.
                found = self._arguments.assess(dict(tensors), {})
            else:
                found = self._search(tensors, style.combination)
            tensors |= {name: found.values[name] for name in self._arguments.inputs}
            violation = next(iter(found.violations), None)
            is_doubtful = not found.may_run
        if is_edge and (style.integers is Integers.ZEROS or style.mask is Mask.EMPTY):
            has_nonzero_divisors = self._divisors.are_nonzero(tensors)
        else:
            has_nonzero_divisors = self._divisors.correct(tensors, random, floats_too=not is_edge)
        if not has_nonzero_divisors:
            violation = "an integer divisor of 0"
        return Corrected({**values, **tensors}, violation, is_doubtful)

    def _lengths_within_sequences(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return shorter values for each input of lengths that exceeds the time axis of a node that reads it."""
        if not any(self._length_readers.values()):
            return {}
        propagated = self._forecaster.run({name: value.shape for name, value in tensors.items()}, {})
        shortened = {}
        for name, readers in self._length_readers.items():
            lengths = tensors[name]
            for node in readers:
                axis = walk.attribute(node, "time_axis", walk.attribute(node, "layout", 0))
                shape = propagated.shape(node.input[0]) or ()
                steps = shape[axis] if axis < len(shape) else None
                if steps and lengths.max(initial=0) > steps:
                    # Shift all lengths, so that the rows keep their different amounts of padding.
                    shifted = np.maximum(lengths.astype(np.int64) - (lengths.max() - steps), np.minimum(lengths, 1))
                    lengths = shortened[name] = np.asarray(shifted, lengths.dtype)
        return shortened

    def may_cause(self, failure: Failure) -> bool:
        """Return True if the error message names a node whose argument or divisor comes from the model inputs."""
        nodes = (*self._arguments.nodes, *self._divisors.nodes)
        return any(f"{node.op_type} node. Name:'{node.name}'" in failure.message for node in nodes)

    def _search(self, tensors: Mapping[str, Any], combination: int) -> ArgumentValues:
        """Search for valid operator arguments. Samples with the same shapes and `combination` share the result."""
        key = (combination, *(value.shape for value in tensors.values()))
        if key not in self._found:
            self._found[key] = self._arguments.search(tensors, np.random.default_rng([self._seed, combination]))
        return self._found[key]
