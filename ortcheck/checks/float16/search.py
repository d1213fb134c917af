"""Searches for the fewest nodes that must stay in float32 for a float16 model to be correct.

The search starts from a large set of nodes that fixes the model. It then drops nodes for as long as the model stays
correct: first corresponding nodes of all repeated blocks together, then single nodes.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import NodeKey
from ortcheck.compare.comparison import Judgement
from ortcheck.graph import float16_limits
from ortcheck.isolate.minimal import minimal
from ortcheck.progress import Progress
from ortcheck.variants.rounded import HEADROOM

logger = logging.getLogger(__name__)

# These limits trade the search's time against the number of nodes left in float32. The fix is verified either way.
_MAX_TRIALS = 400
_MAX_TRIALS_IF_LARGE = 80
_MAX_TRIALS_IF_HUGE = 20
_LARGE_WEIGHT_BYTES = 10_000_000
_LARGE_NODE_COUNT = 100
_HUGE_NODE_COUNT = 2000  # beyond this, each trial takes seconds


@dataclass(frozen=True)
class Kept:
    """The nodes to keep in float32 so that the float16 model is correct."""

    nodes: list[NodeKey]
    is_minimal: bool
    """False if the search reached its trial limit, so that some of the nodes may be unnecessary."""


def fewest_in_float32(conversion: Float16Conversion, limit: float, progress: Progress) -> Kept | None:
    """Return the fewest nodes to keep in float32 so that no sample's loss exceeds `limit`.

    The model must stay correct when its nearly overflowing tensors are made to overflow. Return None if it is wrong
    even with every node in float32.
    """
    search = _Float32NodeSearch(conversion, limit, progress)
    start = search.first_repair()
    if start is None:
        return None
    nodes = search.without_needless(search.without_needless_roles(start))
    return Kept(conversion.network.in_order(nodes), is_minimal=search.trials < search.max_trials)


@dataclass
class _Float32NodeSearch:
    """The state of a search that shrinks a set of float32 nodes for as long as the model stays correct."""

    conversion: Float16Conversion
    limit: float
    progress: Progress
    trials: int = 0
    known: dict[frozenset[NodeKey], bool] = field(default_factory=dict)
    """The cached answer, for each set of float32 nodes tried so far, to whether it fixes the model."""

    @property
    def max_trials(self) -> int:
        """The number of models that the search may run, which is lower for a larger model."""
        if len(self.conversion.network.nodes) > _HUGE_NODE_COUNT:
            return _MAX_TRIALS_IF_HUGE
        has_large_weights = self.conversion.wide.weight_bytes > _LARGE_WEIGHT_BYTES
        is_large = has_large_weights or len(self.conversion.half) > _LARGE_NODE_COUNT
        return _MAX_TRIALS_IF_LARGE if is_large else _MAX_TRIALS

    def first_repair(self) -> list[NodeKey] | None:
        """Return a starting set of float32 nodes that fixes the model, or None if there is none.

        Three sets are tried: the nodes that leave float16's range, those plus all nodes that are cheap to keep in
        float32, and all nodes. On success `self.limit` is tightened, because a fix that is just within the limit would
        exceed it on the next sample.
        """
        conversion = self.conversion
        for nodes in (conversion.out_of_range, conversion.cheap_to_keep, conversion.half):
            judgement = self._judge(nodes)
            if not judgement.mismatches:
                # Aim for a third of the limit, but allow twice the error of the starting set.
                self.limit = min(max(2 * conversion.judge.worst_error(judgement), self.limit / 3), self.limit)
                return sorted(conversion.network.in_order(nodes), key=self._is_cheap_to_keep)
        return None

    def without_needless_roles(self, nodes: list[NodeKey]) -> list[NodeKey]:
        """Return `nodes` without the unnecessary ones, testing corresponding nodes of repeated blocks together.

        Testing them in groups saves most of the trials.
        """
        by_role: dict[object, list[NodeKey]] = {}
        for key in nodes:
            by_role.setdefault(self.conversion.network.role(key), []).append(key)
        groups = minimal(list(by_role.values()), lambda kept: self._repairs(_joined(kept)))
        return _joined(groups)

    def without_needless(self, nodes: list[NodeKey]) -> list[NodeKey]:
        """Return `nodes` without the unnecessary ones, testing single nodes.

        A node that overflows or nearly overflows is kept without a test, because its group was found to be necessary.
        """
        required = [key for key in nodes if self._peak_at(key) * HEADROOM > float16_limits.LARGEST]
        optional = [key for key in nodes if key not in required]
        return required + minimal(optional, lambda kept: self._repairs(required + kept))

    def _repairs(self, nodes: Collection[NodeKey]) -> bool:
        """Return True if keeping `nodes` in float32 fixes the model. Past the trial limit, new sets get False."""
        kept = frozenset(nodes)
        if kept not in self.known:
            self.known[kept] = self.trials < self.max_trials and not self._judge(kept).mismatches
        return self.known[kept]

    def _judge(self, nodes: Collection[NodeKey]) -> Judgement:
        """Run the model with `nodes` in float32 and compare it with the baseline, which counts as one trial."""
        self.trials += 1
        self.progress(f"finding the nodes that must stay in float32, trial {self.trials} of at most {self.max_trials}")
        logger.debug("trying %d of %d nodes in float32", len(nodes), len(self.conversion.half))
        candidate = self.conversion.under_stress(self.conversion.keeping(nodes))
        return self.conversion.judge.judge(candidate, self.conversion.samples, self.limit)

    def _is_cheap_to_keep(self, key: NodeKey) -> bool:
        """Return False for a MatMul, Conv or similar node with weights, which the search tries to drop first."""
        return not self.conversion.network.holds_weights(key)

    def _peak_at(self, key: NodeKey) -> float:
        """Return the largest absolute value in the node's float inputs and outputs."""
        ranges = self.conversion.ranges
        return max((ranges[name].peak for name in self.conversion.network.floats_at(key) if name in ranges), default=0)


def _joined(groups: Sequence[list[NodeKey]]) -> list[NodeKey]:
    return list(chain.from_iterable(groups))
