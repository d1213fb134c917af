"""Finds the sizes that the graph itself rules out: axes that must agree, and lengths past the end of a table."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ortcheck.graph import shapes
from ortcheck.graph.walk import Array
from ortcheck.inputs.demands import Demand, Relation
from ortcheck.inputs.forecast import DemandKey, Forecaster
from ortcheck.inputs.roles import COUNTS, Purpose, Role
from ortcheck.inputs.sizes import SizeChoice, Sizer
from ortcheck.inputs.usage import Usage

logger = logging.getLogger(__name__)

Sizes = Mapping[str, int]

_MAX_AXES = 8
_MAX_MOVES = 16
_MAX_ELEMENTS = 1 << 18
_PROBE_STEP = 12  # sizes this far apart survive the usual strides
_FIRST_PROBE = 7


@dataclass(frozen=True)
class Link:
    """The axes that each side of a demand grows with."""

    left: frozenset[str]
    right: frozenset[str]


class Limits:
    """The limits that the graph sets on the sizes of its inputs.

    It knows none until `learn` is called, which only a model that rejects a sample pays for.
    An axis that must equal a constant, or be a multiple of one, is no such limit: the export may be at fault there.
    """

    def __init__(self, usage: Usage, forecaster: Forecaster, sizer: Sizer, roles: Mapping[str, Role]) -> None:
        self._usage = usage
        self._forecaster = forecaster
        self._sizer = sizer
        self._roles = roles
        self.leaders: dict[str, str] = {}
        """For each axis that must equal another, the one that it follows."""
        self._links: dict[DemandKey, Link] = {}
        self._known: dict[tuple[tuple[int, ...], ...], dict[DemandKey, Demand]] = {}

    def learn(self) -> None:
        """Find the limits, by forecasts at several sizes. It runs no model."""
        if self._sizer.axes:
            self._learn_ties()
            self._learn_links()
            logger.debug("axes that follow another: %s; other limits on sizes: %d", self.leaders, len(self._links))

    def allows(self, layout: SizeChoice) -> bool:
        """Whether these sizes break no known limit."""
        return self.tied(layout) == layout and self._broken_limit(layout) is None

    def fit(self, layout: SizeChoice, held: str | None = None) -> SizeChoice:
        """Sizes near these that the graph allows, if there are any. The axis `held` keeps its size."""
        layout = tied = self.tied(layout)
        # Later axes give way first, and one that has just moved gives way last.
        movable = [name for name in reversed(self._leading()) if name != held and name not in self._sizer.pinned]
        for _ in range(_MAX_MOVES):
            key = self._broken_limit(layout)
            if key is None:
                return layout
            move = next(self._moves(layout, key, movable), None)
            if move is None:
                break
            layout = self._changed(layout, move)
            movable.sort(key=move.__contains__)
        return tied

    def _leading(self) -> list[str]:
        return [axis.name for axis in self._sizer.axes if axis.name not in self.leaders]

    def tied(self, layout: SizeChoice) -> SizeChoice:
        """Each axis that must equal another takes its size."""
        followers = {name: layout.sizes[leader] for name, leader in self.leaders.items()}
        return layout.with_sizes(followers)

    def _changed(self, layout: SizeChoice, sizes: Sizes) -> SizeChoice:
        return self.tied(layout.with_sizes(sizes))

    def _learn_ties(self) -> None:
        """Give each axis a size of its own, twice over, and see which sizes meet in a demand."""
        axes = self._sizer.axes
        pinned = self._sizer.pinned
        if len(axes) < 2:
            return
        groups = {axis.name: {axis.name} for axis in axes}
        for one, other in self._meetings(scale=1) & self._meetings(scale=2):
            merged = groups[one] | groups[other]
            groups |= dict.fromkeys(merged, merged)
        # The user's sizes lead, and then those of the axis that needs the most.
        by_priority = sorted(axes, key=lambda axis: (axis.name not in pinned, -axis.unit, axis.is_batch))
        for name, group in groups.items():
            leader = next(axis.name for axis in by_priority if axis.name in group)
            if name != leader and name not in pinned:
                self.leaders[name] = leader

    def _meetings(self, scale: int) -> set[tuple[str, str]]:
        """The pairs of axes whose sizes an operator wants equal, when every axis has another size."""
        axis_of_size = {}
        for place, axis in enumerate(self._sizer.axes):
            # The 1 keeps one size from being a multiple of another.
            size = scale * (_PROBE_STEP * (_FIRST_PROBE + place) + 1)
            axis_of_size[size] = axis.name
        layout = SizeChoice({name: size for size, name in axis_of_size.items()})
        pairs = set()
        for demand in self._demands(layout).values():
            if demand.left in axis_of_size and demand.right in axis_of_size and not demand.is_bound:
                pairs.add((axis_of_size[demand.left], axis_of_size[demand.right]))
        return pairs

    def _learn_links(self) -> None:
        """Double each axis in turn, and see which side of each demand grows."""
        base = self.tied(self._sizer.preferred(1, heavy=False))
        before = self._demands(base)
        after = {
            name: self._demands(self._changed(base, {name: 2 * base.sizes[name]}))
            for name in self._leading()[:_MAX_AXES]
        }
        for key, old in before.items():
            new = {name: found[key] for name, found in after.items() if key in found}
            left = frozenset(name for name in new if new[name].left not in (old.left, None))
            right = frozenset(name for name in new if new[name].right not in (old.right, None))
            is_table = old.is_bound and left and not right
            # With no axis of its own, one side is in effect a constant.
            is_between_axes = left - right and right - left
            if is_table or is_between_axes:
                self._links[key] = Link(left, right)

    def _broken_limit(self, layout: SizeChoice) -> DemandKey | None:
        """The known limit that these sizes break, unless they fail for another reason before it."""
        if not self._links:
            return None
        unmet = {key: demand for key, demand in self._demands(layout).items() if not demand.is_met}
        clash = next((key for key, demand in unmet.items() if demand.relation is not Relation.SLICE), None)
        if clash is None:
            return None
        for key in unmet:
            if key == clash:
                break
            if key in self._links and clash[0] in self._usage.downstream([key[0]]):  # a slice that was cut short
                return key
        return clash if clash in self._links else None

    def _moves(self, layout: SizeChoice, key: DemandKey, movable: list[str]) -> Iterator[Sizes]:
        """Changes of size that meet the demand, or for a table come closer to it."""
        demand = self._demands(layout)[key]
        link = self._links[key]
        if not demand.left or not demand.right:
            return
        if not link.right:
            reaching = [name for name in movable if name in link.left]
            longest = sorted(reaching, key=layout.sizes.__getitem__)[::-1]
            # Several axes, such as an image's, share the cut.
            share = (demand.right / demand.left) ** (1 / max(len(longest), 1))
            for name in longest:
                if layout.sizes[name] > 1:
                    yield {name: self._shortened(layout.sizes[name], share)}
            return
        for name in movable:
            if (name in link.left) == (name in link.right):
                continue
            if name in link.left:
                have, want = demand.left, demand.right
            else:
                have, want = demand.right, demand.left
            for size in self._guesses(layout.sizes[name], have, want):
                moved = self._demands(self._changed(layout, {name: size})).get(key)
                if moved and moved.is_met and moved.left and moved.right:
                    yield {name: size}

    def _guesses(self, size: int, have: int, want: int) -> list[int]:
        """Sizes of an axis that may turn `have` into `want`: behind a sum, a product or a stride."""
        stride = max(round(size / have), 1)
        guesses = (size + want - have, size * want // have, size + stride * (want - have))
        return [guess for guess in dict.fromkeys(guesses) if 0 < guess <= _MAX_ELEMENTS]

    def _shortened(self, size: int, share: float) -> int:
        """Sizes that differed mostly still do, and a multiple of the stride stays one."""
        longest = max(int(size * share), 1)
        shorter = longest - size % max(longest // 3, 1)
        multiple = math.gcd(size, self._sizer.stride)
        rounded_down = shorter - shorter % multiple
        return rounded_down or shorter

    def _demands(self, layout: SizeChoice) -> dict[DemandKey, Demand]:
        sizes = self._sizer.shapes(layout)
        key = tuple(sizes.values())
        if key not in self._known:
            self._known[key] = self._forecaster.run(sizes, self._farthest(sizes)).demands
        return self._known[key]

    def _farthest(self, sizes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        """Values that reach farthest into a table of positions: no padding, and the largest offset."""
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
