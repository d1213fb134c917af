"""Finds the input sizes that the graph itself rules out, so that generated samples can avoid them.

There are three kinds of limit: two dynamic axes must be equal, the size of one axis follows from another, or an axis
must not be longer than a table such as a position embedding. All are found without running the model, by propagating
shapes at several sizes (see `forecast`) and comparing the resulting constraints. A constraint is a pair of sizes,
`left` and `right`, that an operator requires to be compatible.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.inputs.constraints import Relation, SizeConstraint
from ortcheck.inputs.forecast import ConstraintKey, ShapePropagator
from ortcheck.inputs.roles import COUNTS, Purpose, Role
from ortcheck.inputs.sizes import SizeChoice, Sizer
from ortcheck.inputs.usage import Usage

logger = logging.getLogger(__name__)

Sizes = Mapping[str, int]

_MAX_AXES = 8  # axes that are doubled in turn; each costs one shape propagation through the graph
_MAX_SIZE_CHANGES = 16  # changes of size before `fit` gives up, as meeting one limit can break another
_MAX_ELEMENTS = 1 << 18  # bounds a guessed size, and the arrays that are allocated for shape propagation
_PROBE_STEP = 12  # probe sizes this far apart still differ after the usual strides
_FIRST_PROBE = 7  # the smallest probe size, in units of `_PROBE_STEP`


@dataclass(frozen=True)
class Link:
    """The dynamic axes that the left size and the right size of a constraint depend on."""

    left: frozenset[str]
    right: frozenset[str]


class Limits:
    """The limits that the graph sets on the sizes of its inputs.

    No limit is known until `learn` is called. That happens only after the model rejects a sample, so other models do
    not pay for the analysis. An axis that must equal a constant, or be a multiple of a constant, does not count as a
    limit: a faulty export may have frozen that size, and the user should be told.
    """

    def __init__(self, usage: Usage, forecaster: ShapePropagator, sizer: Sizer, roles: Mapping[str, Role]) -> None:
        self._usage = usage
        self._forecaster = forecaster
        self._sizer = sizer
        self._roles = roles
        self.leaders: dict[str, str] = {}
        """For each axis that must equal another axis, the name of the axis from which it takes its size."""
        self._links: dict[ConstraintKey, Link] = {}
        self._constraints_by_shapes: dict[tuple[tuple[int, ...], ...], dict[ConstraintKey, SizeConstraint]] = {}

    def learn(self) -> None:
        """Find the limits by propagating shapes at several input sizes, without running the model."""
        if self._sizer.axes:
            self._learn_equal_axes()
            self._learn_links()
            logger.debug(
                "axes that must equal another axis: %s; other limits on sizes: %d", self.leaders, len(self._links)
            )

    def allows(self, size_choice: SizeChoice) -> bool:
        """Return True if the chosen sizes break no known limit."""
        return self.tied(size_choice) == size_choice and self._broken_limit(size_choice) is None

    def fit(self, size_choice: SizeChoice, fixed_axis: str | None = None) -> SizeChoice:
        """Adjust the chosen sizes until they break no known limit, without changing the axis `fixed_axis`.

        If no such sizes are found, the original sizes are returned, except that axes which must be equal are made
        equal.
        """
        size_choice = tied = self.tied(size_choice)
        # Later axes are changed first. An axis that has just been changed goes to the end of the list.
        movable = [
            name for name in reversed(self._independent_axes()) if name != fixed_axis and name not in self._sizer.pinned
        ]
        for _ in range(_MAX_SIZE_CHANGES):
            key = self._broken_limit(size_choice)
            if key is None:
                return size_choice
            change = next(self._size_changes(size_choice, key, movable), None)
            if change is None:
                break
            size_choice = self._changed(size_choice, change)
            movable.sort(key=change.__contains__)
        return tied

    def _independent_axes(self) -> list[str]:
        """List the names of the axes that do not take their size from another axis."""
        return [axis.name for axis in self._sizer.axes if axis.name not in self.leaders]

    def tied(self, size_choice: SizeChoice) -> SizeChoice:
        """Return a copy of the chosen sizes in which axes that must be equal are equal."""
        followers = {name: size_choice.sizes[leader] for name, leader in self.leaders.items()}
        return size_choice.with_sizes(followers)

    def _changed(self, size_choice: SizeChoice, sizes: Sizes) -> SizeChoice:
        """Return a copy of the chosen sizes with `sizes` applied, keeping equal the axes that must be equal."""
        return self.tied(size_choice.with_sizes(sizes))

    def _learn_equal_axes(self) -> None:
        """Find the groups of axes that must be equal, and record in `leaders` which axis sets each group's size."""
        axes = self._sizer.axes
        pinned = self._sizer.pinned
        if len(axes) < 2:
            return
        groups = {axis.name: {axis.name} for axis in axes}
        # A pair must show up at two scales, which rules out sizes that match by coincidence.
        for one, other in self._matched_axis_pairs(scale=1) & self._matched_axis_pairs(scale=2):
            merged = groups[one] | groups[other]
            groups |= dict.fromkeys(merged, merged)
        # A group takes its size from an axis that the user sized, or else from the axis with the largest minimum size.
        by_priority = sorted(axes, key=lambda axis: (axis.name not in pinned, -axis.unit, axis.is_batch))
        for name, group in groups.items():
            leader = next(axis.name for axis in by_priority if axis.name in group)
            if name != leader and name not in pinned:
                self.leaders[name] = leader

    def _matched_axis_pairs(self, scale: int) -> set[tuple[str, str]]:
        """Return the pairs of axes whose sizes some operator requires to match.

        Each axis is given a unique size, multiplied by `scale`, so that a size in a constraint identifies its axis.
        """
        axis_of_size = {}
        for place, axis in enumerate(self._sizer.axes):
            # The 1 keeps one size from being a multiple of another.
            size = scale * (_PROBE_STEP * (_FIRST_PROBE + place) + 1)
            axis_of_size[size] = axis.name
        size_choice = SizeChoice({name: size for size, name in axis_of_size.items()})
        pairs = set()
        for constraint in self._constraints(size_choice).values():
            if constraint.left in axis_of_size and constraint.right in axis_of_size and not constraint.is_bound:
                pairs.add((axis_of_size[constraint.left], axis_of_size[constraint.right]))
        return pairs

    def _learn_links(self) -> None:
        """Double each axis in turn, and record the constraints that relate two axes or bound an axis by a table."""
        base = self.tied(self._sizer.preferred(1, heavy=False))
        before = self._constraints(base)
        after = {}
        for name in self._independent_axes()[:_MAX_AXES]:
            doubled = self._changed(base, {name: 2 * base.sizes[name]})
            after[name] = self._constraints(doubled)
        for key, old in before.items():
            new = {name: found[key] for name, found in after.items() if key in found}
            left = frozenset(name for name in new if new[name].left not in (old.left, None))
            right = frozenset(name for name in new if new[name].right not in (old.right, None))
            is_table = old.is_bound and left and not right
            # Each side must depend on an axis that the other does not. Otherwise one side is in effect a constant.
            is_between_axes = left - right and right - left
            if is_table or is_between_axes:
                self._links[key] = Link(left, right)

    def _broken_limit(self, size_choice: SizeChoice) -> ConstraintKey | None:
        """Return the key of the known limit that the chosen sizes break.

        Return None if they break no limit, or if the model would first fail for a reason that is not a known limit.
        """
        if not self._links:
            return None
        unmet = {key: constraint for key, constraint in self._constraints(size_choice).items() if not constraint.is_met}
        first_failure = next(
            (key for key, constraint in unmet.items() if constraint.relation is not Relation.SLICE), None
        )
        if first_failure is None:
            return None
        # A Slice past the end of a table does not fail. Its result is too short, and a later node fails instead.
        for key in unmet:
            if key == first_failure:
                break
            if key in self._links and first_failure[0] in self._usage.downstream([key[0]]):
                return key
        return first_failure if first_failure in self._links else None

    def _size_changes(self, size_choice: SizeChoice, key: ConstraintKey, movable: list[str]) -> Iterator[Sizes]:
        """Yield changes to one axis that meet the constraint `key`, or that come closer if it is a table's bound."""
        constraint = self._constraints(size_choice)[key]
        link = self._links[key]
        if not constraint.left or not constraint.right:
            return
        if not link.right:
            reaching = [name for name in movable if name in link.left]
            longest = sorted(reaching, key=size_choice.sizes.__getitem__)[::-1]
            # If several axes index the table, such as height and width, each shrinks by the same factor.
            share = (constraint.right / constraint.left) ** (1 / max(len(longest), 1))
            for name in longest:
                if size_choice.sizes[name] > 1:
                    yield {name: self._shortened(size_choice.sizes[name], share)}
            return
        for name in movable:
            if (name in link.left) == (name in link.right):
                continue
            if name in link.left:
                have, want = constraint.left, constraint.right
            else:
                have, want = constraint.right, constraint.left
            for size in self._guess_sizes(size_choice.sizes[name], have, want):
                moved = self._constraints(self._changed(size_choice, {name: size})).get(key)
                if moved and moved.is_met and moved.left and moved.right:
                    yield {name: size}

    def _guess_sizes(self, size: int, have: int, want: int) -> list[int]:
        """Guess new sizes for an axis so that a size derived from that axis changes from `have` to `want`.

        The guesses assume that the derived size is the axis plus a constant, times a constant, or divided by a stride.
        """
        stride = max(round(size / have), 1)
        guesses = (size + want - have, size * want // have, size + stride * (want - have))
        return [guess for guess in dict.fromkeys(guesses) if 0 < guess <= _MAX_ELEMENTS]

    def _shortened(self, size: int, share: float) -> int:
        """Return a size of at most `size * share`, but at least 1.

        An offset that depends on `size` keeps most different sizes different, and a multiple of the stride stays a
        multiple where possible.
        """
        longest = max(int(size * share), 1)
        shorter = longest - size % max(longest // 3, 1)
        multiple = math.gcd(size, self._sizer.stride)
        rounded_down = shorter - shorter % multiple
        return rounded_down or shorter

    def _constraints(self, size_choice: SizeChoice) -> dict[ConstraintKey, SizeConstraint]:
        """Return the constraints of all nodes at the chosen sizes. The result is cached by input shapes."""
        sizes = self._sizer.shapes(size_choice)
        key = tuple(sizes.values())
        if key not in self._constraints_by_shapes:
            self._constraints_by_shapes[key] = self._forecaster.run(
                sizes, self._values_with_largest_positions(sizes)
            ).constraints
        return self._constraints_by_shapes[key]

    def _values_with_largest_positions(self, sizes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        """Build input values that index farthest into a position embedding: no padding, and the largest offset."""
        values = {}
        for name, role in self._roles.items():
            if role.purpose is Purpose.MASK:
                filler = 1
            elif role.purpose is Purpose.IDS:
                filler = (role.limit or 1) // 2
            elif role.purpose is Purpose.POSITIONS:
                filler = 0
            elif role.choices == COUNTS:
                filler = max(COUNTS)
            else:
                continue
            if math.prod(sizes[name]) <= _MAX_ELEMENTS:
                dtype = shapes.dtype(self._forecaster.model.index.inputs[name].type)
                values[name] = np.full(sizes[name], filler).astype(dtype)
        return {name: value for name, value in values.items() if value.dtype.kind in "iubf"}
