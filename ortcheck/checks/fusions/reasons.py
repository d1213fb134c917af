"""Finds out why sites were not fused. A reason counts only if the fusion is seen to fire without it."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ortcheck.checks.fusions import excerpt, obstacles
from ortcheck.checks.fusions.experiment import Experiment
from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.results import Level
from ortcheck.rules.fusions import Pattern
from ortcheck.runtime.runner import Runtime
from ortcheck.variants import optimizers

logger = logging.getLogger(__name__)

_MAX_KINDS = 6  # of site that are looked into for one pattern, unless thoroughness is asked for

Offer = Callable[[PatternSite], Sequence[Change]]
"""Makes one hypothesis for any site. What is seen of one site is then taken to hold for its likes."""


@dataclass(frozen=True)
class Miss:
    """The sites of one pattern that are not fused for one reason."""

    pattern: Pattern
    sites: list[PatternSite]
    reason: str
    optimizer: str | None = None
    """The one that got there first."""
    repair: list[Change] = field(default_factory=list)
    """Exact changes that were seen to make such a site fuse, for all of the sites."""


def explain_misses(
    runtime: Runtime, options: SessionOptions, inventory: Inventory, optimized: Model, thorough: Collection[Pattern]
) -> list[Miss]:
    """Why the sites that are not fused in `optimized` are not. For the `thorough` patterns a cure is sought too."""
    missed = inventory.missed(optimized)

    def explain(pattern: Pattern) -> list[Miss]:
        investigation = _Investigation(runtime, options, inventory.graph, optimized, pattern in thorough)
        return investigation.explain(pattern, missed[pattern])

    return [miss for misses in runtime.map(explain, missed) for miss in misses]


@dataclass(frozen=True)
class _Investigation:
    """Explains the misses of one model on one runtime, under one set of options."""

    runtime: Runtime
    options: SessionOptions
    graph: Graph
    optimized: Model
    is_thorough: bool
    """Whether to look for a cure too, and to spend loads of the whole model where an excerpt does not do."""

    def explain(self, pattern: Pattern, missed: Sequence[PatternSite]) -> list[Miss]:
        """One site of each kind is tried, and stands for the others."""
        kinds: dict[object, list[PatternSite]] = {}
        for site in missed:
            kinds.setdefault(None if pattern.advice else self._kind_of(pattern, site), []).append(site)
        by_reason: dict[object, Miss] = {}
        for number, sites in enumerate(sorted(kinds.values(), key=len, reverse=True)):
            is_tried = not pattern.advice and (self.is_thorough or number < _MAX_KINDS)
            explained = self._tried(pattern, sites) if is_tried else None
            key, miss = explained or (None, _unexplained(pattern, sites, pattern.advice))
            logger.debug("%s at %d sites like %s: %s", pattern.name, len(sites), sites[0].labels[0], miss.reason)
            if earlier := by_reason.get(key):
                miss = replace(earlier, sites=earlier.sites + sites, repair=earlier.repair + miss.repair)
            by_reason[key] = miss
        return list(by_reason.values())

    def _visible(self, pattern: Pattern, site: PatternSite) -> list[Change]:
        """The changes that a look at the graph suggests. A new spelling comes last, as it covers up the others."""
        own = list(pattern.changes(self.graph, site))
        return [*obstacles.in_the_graph(self.graph, site), *own]

    def _kind_of(self, pattern: Pattern, site: PatternSite) -> object:
        makers = [self.graph.producer(name) for name in self.graph.variables(site.nodes[0])]
        operators = tuple(node.op_type if node else "" for node in (*makers, *site.nodes))
        return operators, tuple((change.key, change.done is None) for change in self._visible(pattern, site))

    def _tried(self, pattern: Pattern, sites: list[PatternSite]) -> tuple[object, Miss] | None:
        """The miss, and a key that is the same for the same reason."""
        site = sites[0]
        experiment = self._experiment(pattern, site)
        if experiment is None and not self.is_thorough:
            return None, _unexplained(pattern, sites, f"--require-fusion {pattern.name} looks further.")
        if experiment is None:
            return None
        if self._is_switched_off(experiment):
            return "options", Miss(pattern, sites, f"The session options keep {site.labels[0]} from being fused.")
        visible = self._visible(pattern, site)
        for hidden, optimizer in self._hypotheses(experiment, site):
            if optimizer:  # it is proved guilty by switching it off; the fence that goes with it is for the cure
                without = experiment.options.without(self._names_of(optimizer))
                needed = replace(experiment, options=without).fewest((), visible)
            else:
                needed = experiment.fewest(hidden(site), visible)
            if needed is None:
                continue
            causes = [*hidden(site), *needed]
            reason = " ".join(change.reason for change in causes)
            repair = self._repair(experiment, pattern, sites, hidden) if self.is_thorough else []
            return tuple(change.key for change in causes), Miss(pattern, sites, reason, optimizer, repair)
        return None

    def _experiment(self, pattern: Pattern, site: PatternSite) -> Experiment | None:
        """The smallest model on which the miss shows."""
        piece = excerpt.around(self.graph, site, self.optimized)
        for model in (piece, self.graph.model if self.is_thorough else None):
            if model:
                experiment = Experiment(self.runtime, self.options, pattern, model, site.result)
                if experiment.state([]) is False:
                    return experiment
        return None

    def _is_switched_off(self, experiment: Experiment) -> bool:
        defaults = SessionOptions(Level.ALL)
        return experiment.options != defaults and bool(replace(experiment, options=defaults).state([]))

    def _hypotheses(self, experiment: Experiment, site: PatternSite) -> Iterator[tuple[Offer, str | None]]:
        """What else may stand in the way, beside what is visible, the likeliest first. Each with its optimizer."""
        yield (lambda _: ()), None
        if optimizers.can_switch_off(self.runtime):
            for optimizer in self._suspects(experiment):
                yield partial(self._optimizer_first, optimizer=optimizer), optimizer
        if any(obstacles.element_type(self.graph, site)):
            yield (lambda other: list(obstacles.element_type(self.graph, other))), None
        for change in obstacles.older_opsets(self.graph, site, self.runtime.version):
            yield partial(_for_any_site, change=change), None

    def _suspects(self, experiment: Experiment) -> list[str]:
        """The optimizers that changed the graph. Releases that do not say so have all tried."""
        outcome = experiment.outcome
        fired = outcome.fired if outcome.steps else optimizers.transformers(self.runtime, self.options.level)
        return [name for name in reversed(fired) if name not in optimizers.ALWAYS_ON]

    def _names_of(self, optimizer: str) -> list[str]:
        """An optimizer that runs again at a higher level has a longer name there."""
        known = optimizers.transformers(self.runtime, self.options.level)
        return [optimizer, *(name for name in known if name.startswith(optimizer))]

    def _optimizer_first(self, site: PatternSite, optimizer: str) -> list[Change]:
        return [obstacles.optimizer_first(self.graph, site, optimizer)]

    def _repair(
        self, experiment: Experiment, pattern: Pattern, sites: list[PatternSite], hidden: Offer
    ) -> list[Change]:
        """The fewest exact changes that make the first site fuse, made for every site."""
        first = hidden(sites[0])
        exact = [change for change in self._visible(pattern, sites[0]) if change.done]
        needed = experiment.fewest(first, exact) if all(change.done for change in first) else None
        if needed is None:
            return []
        # A new spelling holds the weights as constants, so they could no longer be replaced.
        keys = {change.key for change in needed} | {obstacles.OVERRIDABLE}
        repair: list[Change] = []
        for site in sites:
            repair += hidden(site)
            repair += [change for change in self._visible(pattern, site) if change.key in keys]
        return repair


def _for_any_site(_site: PatternSite, change: Change) -> list[Change]:
    return [change]


def _unexplained(pattern: Pattern, sites: list[PatternSite], advice: str | None) -> Miss:
    node = (sites[0].essential or sites[0].nodes)[-1]
    reason = f"The reason at {walk.label(node)} is not known."
    return Miss(pattern, sites, f"{reason} {advice}" if advice else reason)
