"""Finds the tensors that mean the same in both files.

Up to a fault, their values show it. After one, they can only be guessed, and a guess is tested when regions are judged.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np
from onnx import helper

from ortcheck.checks.reference import names
from ortcheck.checks.reference.fingerprints import Fingerprints, distances, may_be_float
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array

_EQUAL = 2e-4  # a distance that rounding explains
_ALIKE = 0.3
_TIE = 1.001
_MARGIN_FOR_NAMESAKES = 2


@dataclass(frozen=True)
class FingerprintedModel:
    """One of the two models, with the fingerprints of the tensors that may be paired."""

    model: Model
    prints: Fingerprints
    runs: bool = True
    """If not, the fingerprints are those of the part before the failure."""


@dataclass(frozen=True)
class Pairing:
    """For tensors of the converted model, those of the reference. Inputs and outputs have their names in common."""

    reference: FingerprintedModel
    converted: FingerprintedModel
    pairs: Mapping[str, str]
    same_type_only: bool
    """Regions can be judged only between tensors of one type."""

    @classmethod
    def of_equals(
        cls, reference: FingerprintedModel, converted: FingerprintedModel, *, same_type_only: bool = True
    ) -> "Pairing":
        """The tensors whose values agree."""
        index = converted.model.index
        start = cls(reference, converted, {name: name for name in (*index.inputs, *index.outputs)}, same_type_only)
        return start._with(start._by_values(list(converted.prints), list(reference.prints), _EQUAL))

    def with_guesses(self, ends: Collection[str], never: Collection[str] = (), *, by_values: bool = True) -> "Pairing":
        """With likely pairs inside the regions of these tensors: by near values, then by name, then by position."""
        ours = _inside(self.converted.model, ends, self.pairs.keys())
        theirs = _inside(self.reference.model, [self.pairs[name] for name in ends], set(self.pairs.values()))
        ours = [name for name in ours if name not in never]
        theirs = [name for name in theirs if name in self.reference.prints]
        namesakes = {names.unmarked(twin): twin for twin in theirs}
        by_name = [(name, namesakes[name]) for name in ours if name in namesakes]
        alike = self._by_values(ours, theirs, _ALIKE) if by_values else []
        return self._with([*alike, *by_name, *self._by_position(ours, theirs)])

    @cached_property
    def aligned(self) -> Model:
        """The reference, with each paired tensor under the name of its twin. Its nodes keep their positions."""
        proto = walk.copy(self.reference.model.proto)
        twins = {twin: name for name, twin in self.pairs.items()}
        names.rename_all(proto, lambda name: twins.get(name, name))
        return self.reference.model.derive(proto)

    def nodes(self, model: Model, ends: Iterable[str]) -> list[int]:
        """The working nodes in the regions of these paired tensors. `model` is `aligned` or the converted one."""
        return sorted(model.index.ancestors(ends, stop=self.pairs.keys()).intersection(model.index.working))

    def types_if_unequal(self, name: str) -> tuple[int, int] | None:
        """The element types of a paired tensor: in the reference, and in the converted model."""
        theirs, ours = self.reference.prints.get(self.pairs[name]), self.converted.prints.get(name)
        if theirs is None or ours is None or theirs.dtype == ours.dtype:
            return None
        return helper.np_dtype_to_tensor_dtype(theirs.dtype), helper.np_dtype_to_tensor_dtype(ours.dtype)

    def without(self, tensors: Collection[str]) -> "Pairing":
        """Their regions join the ones after them."""
        return replace(self, pairs={name: twin for name, twin in self.pairs.items() if name not in tensors})

    def _with(self, found: Iterable[tuple[str, str]]) -> "Pairing":
        """A tensor that has a twin keeps it."""
        pairs = dict(self.pairs)
        taken = set(pairs.values())
        for name, twin in found:
            if name not in pairs and twin not in taken and self._can_pair(name, twin):
                pairs[name] = twin
                taken.add(twin)
        return replace(self, pairs=_without_cycles(pairs, self.reference.model, self.converted.model))

    def _can_pair(self, name: str, twin: str) -> bool:
        ours, theirs = self.converted.prints.get(name), self.reference.prints[twin]
        if ours is None:  # the run did not get so far
            return not self.converted.runs and may_be_float(self.converted.model, name)
        if self.same_type_only and ours.dtype != theirs.dtype:
            return False
        return ours.shape == theirs.shape or self._is_reshaped

    @cached_property
    def _is_reshaped(self) -> bool:
        """Whether the fault changes an output's shape, or the converted model does not get that far."""
        if not self.converted.runs:
            return True
        for name in self.converted.model.index.outputs:
            ours, theirs = self.converted.prints.get(name), self.reference.prints.get(name)
            if ours and theirs and ours.shape != theirs.shape:
                return True
        return False

    def _by_values(self, ours: list[str], theirs: list[str], limit: float) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        their_groups = _by_shape(theirs, self.reference.prints)
        for shape, our_group in _by_shape(ours, self.converted.prints).items():
            if their_group := their_groups.get(shape):
                their_values = np.array([self.reference.prints[name].values for name in their_group])
                table = np.array([distances(self.converted.prints[name].values, their_values) for name in our_group])
                found += _nearest(our_group, their_group, table, limit)
        return found

    def _by_position(self, ours: list[str], theirs: list[str]) -> list[tuple[str, str]]:
        """Line the two lists of operators up, as a diff does two texts."""
        if self.converted.runs:
            ours = [name for name in ours if name in self.converted.prints]
        our_operators = [self._operator(self.converted, name) for name in ours]
        their_operators = [self._operator(self.reference, name) for name in theirs]
        blocks = SequenceMatcher(None, our_operators, their_operators, autojunk=False).get_matching_blocks()
        return [(ours[block.a + i], theirs[block.b + i]) for block in blocks for i in range(block.size)]

    def _operator(self, side: FingerprintedModel, name: str) -> object:
        index = side.model.index
        return index.nodes[index.producer[name]].op_type, None if self._is_reshaped else side.prints[name].shape


def _nearest(ours: list[str], theirs: list[str], table: Array, limit: float) -> Iterator[tuple[str, str]]:
    """First namesakes that are about as near as any, and then tensors that are each other's nearest.

    Of several that are as near, as a tensor and its copy are, the first pairs with the first.
    """
    row_best, column_best = table.min(axis=1, keepdims=True), table.min(axis=0)
    are_namesakes = np.equal.outer(np.array(ours), np.array([names.unmarked(name) for name in theirs]))
    is_named_well = are_namesakes & (table <= _MARGIN_FOR_NAMESAKES * row_best)
    is_mutual = (table <= _TIE * row_best) & (table <= _TIE * column_best)
    for is_chosen in (is_named_well, is_mutual):
        for row, column in np.argwhere(is_chosen & (table <= limit)):
            yield ours[row], theirs[column]


def _without_cycles(pairs: dict[str, str], reference: Model, converted: Model) -> dict[str, str]:
    """Two pairs that come in one order in one model, and in the other order in the other, cannot both be true."""
    interface = {*converted.index.inputs, *converted.index.outputs}
    while True:
        twins = {twin: name for name, twin in pairs.items()}
        both = TopologicalSorter[str]()
        for index, renamed in ((converted.index, {}), (reference.index, twins)):
            for name, i in index.producer.items():
                both.add(renamed.get(name, name), *(renamed.get(read, read) for read in index.reads[i]))
        try:
            both.prepare()
        except CycleError as error:
            if on_the_cycle := (pairs.keys() - interface).intersection(error.args[1]):
                pairs = {name: twin for name, twin in pairs.items() if name not in on_the_cycle}
                continue
        return pairs


def _by_shape(tensors: Iterable[str], prints: Fingerprints) -> dict[tuple[int, ...], list[str]]:
    groups = defaultdict(list)
    for name in tensors:
        if name in prints and not prints[name].is_flat:
            groups[prints[name].shape].append(name)
    return groups


def _inside(model: Model, ends: Collection[str], cuts: Collection[str]) -> list[str]:
    """The tensors in these regions, each after its operands. Unlike a file's order, this is the same in both."""
    index = model.index
    ordered: list[str] = []
    seen: set[str] = set()
    pending = [(name, False) for name in reversed(list(ends))]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            ordered.append(name)
        elif name not in seen and name in index.producer and name in index.value_dependent:
            seen.add(name)
            operands = [operand for operand in index.reads[index.producer[name]] if operand not in cuts]
            pending += [(name, True), *((operand, False) for operand in reversed(operands))]
    return [name for name in ordered if name not in cuts]
