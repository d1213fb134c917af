"""Pairs the tensors of the converted model with the tensors that mean the same in the reference.

Before a fault, corresponding tensors have equal values. After a fault, pairs can only be guessed, and the region
comparison later drops the wrong guesses. A region is the set of nodes that compute one paired tensor, its "end", from
earlier paired tensors. In this module, `ours` belongs to the converted model and `theirs` to the reference.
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

# Limits on `fingerprints.distances`, which is about 0.7 for unrelated tensors.
_EQUAL = 2e-4  # rounding explains a distance up to this
_ALIKE = 0.3  # a pair may be guessed up to this distance
_TIE = 1.001  # a distance within this factor of the smallest counts as equally close
_MARGIN_FOR_SAME_NAME = 2  # a tensor with the same name wins if it is within this factor of the smallest distance


@dataclass(frozen=True)
class FingerprintedModel:
    """One of the two models, with the fingerprint (a few sampled values) of each tensor that may be paired."""

    model: Model
    prints: Fingerprints
    runs: bool = True
    """False if the model fails on the sample. The fingerprints then cover only the part before the failure."""


@dataclass(frozen=True)
class Pairing:
    """A mapping from tensors of the converted model to the corresponding tensors of the reference.

    Graph inputs and outputs are always paired, and have the same names in both models.
    """

    reference: FingerprintedModel
    converted: FingerprintedModel
    pairs: Mapping[str, str]
    same_type_only: bool
    """True if only tensors of the same element type may be paired, which the region comparison requires."""

    @classmethod
    def of_equals(
        cls, reference: FingerprintedModel, converted: FingerprintedModel, *, same_type_only: bool = True
    ) -> "Pairing":
        """Pair the inputs, the outputs, and all tensors whose values are equal in both models, up to rounding."""
        index = converted.model.index
        start = cls(reference, converted, {name: name for name in (*index.inputs, *index.outputs)}, same_type_only)
        return start._with(start._by_values(list(converted.prints), list(reference.prints), _EQUAL))

    def with_guesses(self, ends: Collection[str], never: Collection[str] = (), *, by_values: bool = True) -> "Pairing":
        """Return this pairing with guessed pairs added inside the regions that end at `ends`.

        Guesses are made by similar values (if `by_values`), then by equal names, then by position in the graph. Tensors
        in `never` stay unpaired.
        """
        ours = _inside(self.converted.model, ends, self.pairs.keys())
        theirs = _inside(self.reference.model, [self.pairs[name] for name in ends], set(self.pairs.values()))
        ours = [name for name in ours if name not in never]
        theirs = [name for name in theirs if name in self.reference.prints]
        by_original_name = {names.unmarked(partner): partner for partner in theirs}
        by_name = [(name, by_original_name[name]) for name in ours if name in by_original_name]
        alike = self._by_values(ours, theirs, _ALIKE) if by_values else []
        return self._with([*alike, *by_name, *self._by_position(ours, theirs)])

    @cached_property
    def aligned(self) -> Model:
        """The reference, with each paired tensor renamed to its name in the converted model.

        Its nodes keep their positions.
        """
        proto = walk.copy(self.reference.model.proto)
        our_names = {partner: name for name, partner in self.pairs.items()}
        names.rename_all(proto, lambda name: our_names.get(name, name))
        return self.reference.model.derive(proto)

    def nodes(self, model: Model, ends: Iterable[str]) -> list[int]:
        """Return the indices of the non-constant nodes in the regions that end at `ends`.

        `model` is either `aligned` or the converted model.
        """
        return sorted(model.index.ancestors(ends, stop=self.pairs.keys()).intersection(model.index.working))

    def types_if_unequal(self, name: str) -> tuple[int, int] | None:
        """Return a paired tensor's element types in the reference and in the converted model, if they differ.

        Return None if the types are equal or unknown.
        """
        theirs, ours = self.reference.prints.get(self.pairs[name]), self.converted.prints.get(name)
        if theirs is None or ours is None or theirs.dtype == ours.dtype:
            return None
        return helper.np_dtype_to_tensor_dtype(theirs.dtype), helper.np_dtype_to_tensor_dtype(ours.dtype)

    def without(self, tensors: Collection[str]) -> "Pairing":
        """Return this pairing with `tensors` unpaired, which merges their regions into the following ones."""
        return replace(self, pairs={name: partner for name, partner in self.pairs.items() if name not in tensors})

    def _with(self, found: Iterable[tuple[str, str]]) -> "Pairing":
        """Return this pairing with the `found` pairs added, skipping any whose tensors are taken or incompatible."""
        pairs = dict(self.pairs)
        taken = set(pairs.values())
        for name, partner in found:
            if name not in pairs and partner not in taken and self._can_pair(name, partner):
                pairs[name] = partner
                taken.add(partner)
        return replace(self, pairs=_without_cycles(pairs, self.reference.model, self.converted.model))

    def _can_pair(self, name: str, partner: str) -> bool:
        """Return True if the converted model's tensor `name` is compatible in type and shape with `partner`."""
        ours, theirs = self.converted.prints.get(name), self.reference.prints[partner]
        if ours is None:  # the run may have failed before this tensor
            return not self.converted.runs and may_be_float(self.converted.model, name)
        if self.same_type_only and ours.dtype != theirs.dtype:
            return False
        return ours.shape == theirs.shape or self._is_reshaped

    @cached_property
    def _is_reshaped(self) -> bool:
        """True if shapes cannot be used for pairing, because an output's shape is wrong or the model fails."""
        if not self.converted.runs:
            return True
        for name in self.converted.model.index.outputs:
            ours, theirs = self.converted.prints.get(name), self.reference.prints.get(name)
            if ours and theirs and ours.shape != theirs.shape:
                return True
        return False

    def _by_values(self, ours: list[str], theirs: list[str], limit: float) -> list[tuple[str, str]]:
        """Return the pairs of same-shaped tensors whose fingerprints are closest, and at most `limit` apart."""
        found: list[tuple[str, str]] = []
        their_groups = _by_shape(theirs, self.reference.prints)
        for shape, our_group in _by_shape(ours, self.converted.prints).items():
            if their_group := their_groups.get(shape):
                their_values = np.array([self.reference.prints[name].values for name in their_group])
                table = np.array([distances(self.converted.prints[name].values, their_values) for name in our_group])
                found += _nearest(our_group, their_group, table, limit)
        return found

    def _by_position(self, ours: list[str], theirs: list[str]) -> list[tuple[str, str]]:
        """Pair tensors by aligning the two sequences of operators that produce them, as a text diff aligns lines."""
        if self.converted.runs:
            ours = [name for name in ours if name in self.converted.prints]
        our_operators = [self._operator(self.converted, name) for name in ours]
        their_operators = [self._operator(self.reference, name) for name in theirs]
        blocks = SequenceMatcher(None, our_operators, their_operators, autojunk=False).get_matching_blocks()
        return [(ours[block.a + i], theirs[block.b + i]) for block in blocks for i in range(block.size)]

    def _operator(self, side: FingerprintedModel, name: str) -> object:
        """Return the key by which tensors are aligned: the producer's operator type and, if usable, the shape."""
        index = side.model.index
        return index.nodes[index.producer[name]].op_type, None if self._is_reshaped else side.prints[name].shape


def _nearest(ours: list[str], theirs: list[str], table: Array, limit: float) -> Iterator[tuple[str, str]]:
    """Yield likely tensor pairs, best evidence first, from a `table` of distances between `ours` and `theirs`.

    Tensors with the same name come first, if they are nearly as close as any others. Then come tensors that are each
    other's nearest. Among equally close tensors, such as a tensor and its copy, the first pairs with the first. No pair
    is more than `limit` apart.
    """
    row_best, column_best = table.min(axis=1, keepdims=True), table.min(axis=0)
    have_same_name = np.equal.outer(np.array(ours), np.array([names.unmarked(name) for name in theirs]))
    is_close_with_same_name = have_same_name & (table <= _MARGIN_FOR_SAME_NAME * row_best)
    is_mutual = (table <= _TIE * row_best) & (table <= _TIE * column_best)
    for is_chosen in (is_close_with_same_name, is_mutual):
        for row, column in np.argwhere(is_chosen & (table <= limit)):
            yield ours[row], theirs[column]


def _without_cycles(pairs: dict[str, str], reference: Model, converted: Model) -> dict[str, str]:
    """Return `pairs` without those whose order in the converted model contradicts their order in the reference.

    Such pairs cannot all be true. They show up as a cycle when both graphs are merged at the paired tensors.
    """
    interface = {*converted.index.inputs, *converted.index.outputs}
    while True:
        our_names = {partner: name for name, partner in pairs.items()}
        both = TopologicalSorter[str]()
        for index, renamed in ((converted.index, {}), (reference.index, our_names)):
            for name, i in index.producer.items():
                both.add(renamed.get(name, name), *(renamed.get(read, read) for read in index.reads[i]))
        try:
            both.prepare()
        except CycleError as error:
            if on_the_cycle := (pairs.keys() - interface).intersection(error.args[1]):
                pairs = {name: partner for name, partner in pairs.items() if name not in on_the_cycle}
                continue
        return pairs


def _by_shape(tensors: Iterable[str], prints: Fingerprints) -> dict[tuple[int, ...], list[str]]:
    """Group tensors by shape, leaving out those that have no fingerprint or whose sampled values are all equal."""
    groups = defaultdict(list)
    for name in tensors:
        if name in prints and not prints[name].is_flat:
            groups[prints[name].shape].append(name)
    return groups


def _inside(model: Model, ends: Collection[str], cuts: Collection[str]) -> list[str]:
    """Return the input-dependent tensors between `cuts` and `ends`, each after the tensors it is computed from.

    The order comes from a depth-first walk, so it is the same in both models however their files order the nodes.
    """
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
