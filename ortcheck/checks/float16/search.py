"""Searches for the fewest nodes that must stay in float32."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import NodeKey
from ortcheck.compare.comparison import Judgement
from ortcheck.graph import half_limits
from ortcheck.isolate.minimal import minimal
from ortcheck.variants.rounded import HEADROOM

logger = logging.getLogger(__name__)

_MAX_TRIALS, _MAX_TRIALS_IF_LARGE, _MAX_TRIALS_IF_HUGE = 400, 80, 20
_MANY_BYTES, _MANY_NODES = 10_000_000, 100
_HUGE = 2000  # nodes; each trial then takes seconds


@dataclass(frozen=True)
class Kept:
    """The nodes that cure a conversion."""

    nodes: list[NodeKey]
    is_minimal: bool
    """False if the trials ran out first."""


def fewest_in_float32(conversion: Float16Conversion, limit: float) -> Kept | None:
    """Nodes that make every sample right, with headroom. None if even all of them together do not."""
    search = _Float32NodeSearch(conversion, limit)
    start = search.first_repair()
    if start is None:
        return None
    nodes = search.without_needless(search.without_needless_roles(start))
    return Kept(conversion.network.in_order(nodes), is_minimal=search.trials < search.most_trials)


@dataclass
class _Float32NodeSearch:
    """Drops nodes from a cure for as long as it stays one."""

    conversion: Float16Conversion
    limit: float
    trials: int = 0
    known: dict[frozenset[NodeKey], bool] = field(default_factory=dict)

    @property
    def most_trials(self) -> int:
        if len(self.conversion.network.nodes) > _HUGE:
            return _MAX_TRIALS_IF_HUGE
        is_large = self.conversion.wide.weight_bytes > _MANY_BYTES or len(self.conversion.half) > _MANY_NODES
        return _MAX_TRIALS_IF_LARGE if is_large else _MAX_TRIALS

    def first_repair(self) -> list[NodeKey] | None:
        """The likeliest nodes, else all but the products with weights, else all. It tightens the limit to fit.

        A cure whose error is just within the limit would miss it on the next sample.
        """
        conversion = self.conversion
        for nodes in (conversion.out_of_range, conversion.cheap_to_keep, conversion.half):
            judgement = self._judge(nodes)
            if not judgement.mismatches:
                self.limit = min(max(2 * conversion.judge.worst_error(judgement), self.limit / 3), self.limit)
                return sorted(conversion.network.in_order(nodes), key=self._is_worth_keeping)
        return None

    def without_needless_roles(self, nodes: list[NodeKey]) -> list[NodeKey]:
        """Nodes that stand in the same place of repeated blocks go or stay together, which spares most trials."""
        by_role: dict[object, list[NodeKey]] = {}
        for key in nodes:
            by_role.setdefault(self.conversion.network.role(key), []).append(key)
        groups = minimal(list(by_role.values()), lambda kept: self._repairs(_joined(kept)))
        return _joined(groups)

    def without_needless(self, nodes: list[NodeKey]) -> list[NodeKey]:
        """One by one. A node at an overflow stays untried, as its role was seen to matter."""
        sure = [key for key in nodes if self._peak_at(key) * HEADROOM > half_limits.LARGEST]
        doubtful = [key for key in nodes if key not in sure]
        return sure + minimal(doubtful, lambda kept: self._repairs(sure + kept))

    def _repairs(self, nodes: Collection[NodeKey]) -> bool:
        kept = frozenset(nodes)
        if kept not in self.known:
            self.known[kept] = self.trials < self.most_trials and not self._judge(kept).mismatches
        return self.known[kept]

    def _judge(self, nodes: Collection[NodeKey]) -> Judgement:
        self.trials += 1
        logger.debug("trying %d of %d nodes in float32", len(nodes), len(self.conversion.half))
        candidate = self.conversion.under_stress(self.conversion.keeping(nodes))
        return self.conversion.judge.judge(candidate, self.conversion.samples, self.limit)

    def _is_worth_keeping(self, key: NodeKey) -> bool:
        """The others are dropped first."""
        return not self.conversion.network.holds_weights(key)

    def _peak_at(self, key: NodeKey) -> float:
        ranges = self.conversion.ranges
        return max((ranges[name].peak for name in self.conversion.network.floats_at(key) if name in ranges), default=0)


def _joined(groups: Sequence[list[NodeKey]]) -> list[NodeKey]:
    return [key for group in groups for key in group]
