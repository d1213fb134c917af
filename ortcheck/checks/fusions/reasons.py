"""Finds out by experiment why ONNX Runtime did not fuse some sites of a pattern.

A reason is reported only if the site is seen to fuse once that obstacle is removed. Visible obstacles can be read from
the graph, such as an unusual way to write the formula. Hidden ones must be guessed and tested: another optimizer, the
element type or the opset. Sites that are built alike are of one kind, and only one site of each kind is tested.
"""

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

# Each kind of site costs several model loads, so only the most common kinds of a pattern are tested by default.
_MAX_KINDS = 6

Hypothesis = Callable[[PatternSite], Sequence[Change]]
"""A guess at a hidden obstacle, as a function that returns the changes which remove it from a given site."""


@dataclass(frozen=True)
class UnfusedSites:
    """The sites of one pattern that are not fused for the same reason."""

    pattern: Pattern
    sites: list[PatternSite]
    reason: str
    optimizers: Sequence[str] = ()
    """The optimizers that must all be disabled for the sites to fuse, if that is the reason."""
    repair: list[Change] = field(default_factory=list)
    """Changes that keep the model's results and should make all these sites fuse. Tested on one site of each kind."""


def explain_misses(
    runtime: Runtime, options: SessionOptions, inventory: Inventory, optimized: Model, thorough: Collection[Pattern]
) -> list[UnfusedSites]:
    """Return the sites that are not fused in `optimized`, grouped by pattern and reason.

    For the patterns in `thorough`, every kind of site is tested, and a rewrite that makes it fuse is searched for.
    """
    missed = inventory.missed(optimized)

    def explain(pattern: Pattern) -> list[UnfusedSites]:
        investigation = _Investigation(runtime, options, inventory.graph, optimized, pattern in thorough)
        return investigation.explain(pattern, missed[pattern])

    all_misses = []
    for misses in runtime.map(explain, missed):
        all_misses += misses
    return all_misses


@dataclass(frozen=True)
class _Investigation:
    """The experiments that explain one model's unfused sites, on one runtime with one set of session options."""

    runtime: Runtime
    options: SessionOptions
    graph: Graph
    optimized: Model
    is_thorough: bool
    """Whether to test every kind of site, search for a rewrite, and load the whole model if an excerpt fuses."""

    def explain(self, pattern: Pattern, missed: Sequence[PatternSite]) -> list[UnfusedSites]:
        """Group the places where a pattern was not fused by the reason for that.

        Similar places are tested only once. Unless `is_thorough` is set, only the largest groups are tested.
        """
        kinds: dict[object, list[PatternSite]] = {}
        for site in missed:
            kind = pattern.read_reason(self.graph, site) if pattern.read_reason else self._kind_of(pattern, site)
            kinds.setdefault(kind, []).append(site)
        if pattern.read_reason:
            return [
                UnfusedSites(pattern, sites, f"{kind} The first is {_label(sites[0])}.")
                for kind, sites in kinds.items()
            ]

        by_reason: dict[object, UnfusedSites] = {}
        for number, sites in enumerate(sorted(kinds.values(), key=len, reverse=True)):
            is_tried = self.is_thorough or number < _MAX_KINDS
            explained = self._explain_by_experiment(pattern, sites) if is_tried else None
            key, miss = explained or (None, _unexplained(pattern, sites, None))
            logger.debug("%s at %d sites like %s: %s", pattern.name, len(sites), sites[0].labels[0], miss.reason)
            if earlier := by_reason.get(key):
                miss = replace(earlier, sites=earlier.sites + sites, repair=earlier.repair + miss.repair)
            by_reason[key] = miss
        return list(by_reason.values())

    def _visible_changes(self, pattern: Pattern, site: PatternSite) -> list[Change]:
        """Return the changes that remove the obstacles which can be seen in the graph around a site.

        The pattern's own rewrites come last, because rewriting the whole site would hide the other obstacles.
        """
        own = list(pattern.changes(self.graph, site))
        return [*obstacles.in_the_graph(self.graph, site), *own]

    def _kind_of(self, pattern: Pattern, site: PatternSite) -> object:
        """Return a key that is equal for sites with the same operators, producers and visible obstacles."""
        producers = [self.graph.producer(name) for name in self.graph.variables(site.nodes[0])]
        operators = tuple(node.op_type if node else "" for node in (*producers, *site.nodes))
        return operators, tuple((change.key, change.done is None) for change in self._visible_changes(pattern, site))

    def _explain_by_experiment(self, pattern: Pattern, sites: list[PatternSite]) -> tuple[object, UnfusedSites] | None:
        """Test the first of some similar sites to find out why they are not fused. Return None if no reason is found.

        The result is a key that is equal for equal reasons, and the sites with their explanation.
        """
        site = sites[0]
        experiment = self._experiment(pattern, site)
        if experiment is None and not self.is_thorough:
            return None, _unexplained(pattern, sites, f"Use --require-fusion {pattern.name} to search further.")
        if experiment is None:
            return None
        if self._is_switched_off(experiment):
            return "options", UnfusedSites(
                pattern, sites, f"The session options keep {site.labels[0]} from being fused."
            )
        visible = self._visible_changes(pattern, site)
        for hidden, suspects in self._hypotheses(experiment, site):
            if suspects:
                # Optimizers are tested by disabling them. The no-op nodes in `hidden` are only for the repair.
                needed = experiment.without(suspects).fewest((), visible)
            else:
                needed = experiment.fewest(hidden(site), visible)
            if needed is None:
                continue
            causes = [*hidden(site), *needed]
            reason = " ".join(change.reason for change in causes)
            repair = self._repair(experiment, pattern, sites, hidden) if self.is_thorough else []
            return tuple(change.key for change in causes), UnfusedSites(pattern, sites, reason, suspects, repair)
        return None

    def _experiment(self, pattern: Pattern, site: PatternSite) -> Experiment | None:
        """Return an experiment on a model in which the site is still not fused, or None if there is no such model.

        An excerpt around the site is tried first and then, in a thorough investigation, the whole model.
        """
        piece = excerpt.around(self.graph, site, self.optimized)
        for model in (piece, self.graph.model if self.is_thorough else None):
            if model:
                experiment = Experiment(self.runtime, self.options, pattern, model, site.result)
                if experiment.state([]) is False:
                    return experiment
        return None

    def _is_switched_off(self, experiment: Experiment) -> bool:
        """Return True if the site fuses with default session options, so that the user's options are the obstacle."""
        defaults = SessionOptions(Level.ALL)
        return experiment.options != defaults and bool(replace(experiment, options=defaults).state([]))

    def _hypotheses(self, experiment: Experiment, site: PatternSite) -> Iterator[tuple[Hypothesis, Sequence[str]]]:
        """Yield guesses at a hidden obstacle, likeliest first, each with the optimizers that it suspects."""
        yield (lambda _: ()), ()  # nothing is hidden: the visible obstacles explain it
        if optimizers.can_switch_off(self.runtime):
            for suspects in self._suspect_optimizers(experiment):
                yield partial(self._optimizers_first, names=suspects), suspects
        if any(obstacles.element_type(self.graph, site)):
            yield (lambda other: list(obstacles.element_type(self.graph, other))), ()
        for change in obstacles.older_opsets(self.graph, site, self.runtime.version):
            yield partial(_for_any_site, change=change), ()

    def _suspect_optimizers(self, experiment: Experiment) -> Iterator[list[str]]:
        """Yield sets of optimizers that may take the site's nodes: first single ones, then pairs.

        When one optimizer is disabled, another may do the same rewrite. That is often the same optimizer at a higher
        level, where it has a longer name.
        """
        known = optimizers.transformers(self.runtime, self.options.level)
        outcome = experiment.outcome
        fired = outcome.fired if outcome.steps else known  # older releases do not log which optimizers fired
        suspects = [name for name in reversed(fired) if name not in optimizers.ALWAYS_ON]
        for name in suspects:
            yield [name]
        for name in suspects:
            taking_over = [other for other in experiment.without([name]).outcome.fired if other not in fired]
            at_other_levels = [other for other in known if other.startswith(name) and other != name]
            for other in dict.fromkeys([*at_other_levels, *taking_over]):
                yield [name, other]

    def _optimizers_first(self, site: PatternSite, names: Sequence[str]) -> list[Change]:
        return [obstacles.optimizers_first(self.graph, site, names)]

    def _repair(
        self, experiment: Experiment, pattern: Pattern, sites: list[PatternSite], hidden: Hypothesis
    ) -> list[Change]:
        """Find the fewest result-preserving changes that make the first site fuse, and return them for all sites.

        The list is empty if there are no such changes.
        """
        first = hidden(sites[0])
        exact = [change for change in self._visible_changes(pattern, sites[0]) if change.done]
        needed = experiment.fewest(first, exact) if all(change.done for change in first) else None
        if needed is None:
            return []
        # A rewritten site holds its weights as constants. An input that overrides one would silently have no effect,
        # so such inputs are always removed.
        keys = {change.key for change in needed} | {obstacles.OVERRIDABLE}
        repair: list[Change] = []
        for site in sites:
            repair += hidden(site)
            repair += [change for change in self._visible_changes(pattern, site) if change.key in keys]
        return repair


def _for_any_site(_site: PatternSite, change: Change) -> list[Change]:
    return [change]


def _unexplained(pattern: Pattern, sites: list[PatternSite], advice: str | None) -> UnfusedSites:
    """Return the entry for unfused sites whose reason was not found, with `advice` appended to its message."""
    reason = f"It is not known why {_label(sites[0])} was not fused."
    return UnfusedSites(pattern, sites, f"{reason} {advice}" if advice else reason)


def _label(site: PatternSite) -> str:
    """Return the name of a site's most characteristic node."""
    return walk.label((site.essential or site.nodes)[-1])
