"""Turn one mismatch into a `Fault`: locate it, blame the steps that cause it, and reduce it to a reproducer."""

import contextlib
import logging
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from ortcheck.compare import repeatable
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.config.provider import Provider
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.graph.diff import Diff
from ortcheck.isolate.blame import blame, faulty_settings, steps_beside_settings, with_successors
from ortcheck.isolate.case import Case
from ortcheck.isolate.locate import locate
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.randomize import randomize
from ortcheck.isolate.reduce import CasePredicate, reduce
from ortcheck.progress import Progress, counting, silent
from ortcheck.results import Level
from ortcheck.variants.variant import Setting, Variant

logger = logging.getLogger(__name__)

V = TypeVar("V", bound=Variant)

# A piece of up to this many nodes is cheap, so it is reduced even when no reproducer is needed. In a piece this small,
# the nodes that the candidate changed are reported as the faulty nodes.
_FEW_NODES = 16
_MAX_RANDOMIZE_TRIES = 30  # comparisons to spend on replacing the user's values with random ones
# A reproducer's error, relative to the largest value, must stay above this or above half of the original error,
# whichever is lower. Otherwise reduction could shrink the error until it looks like rounding.
_CLEAR_ERROR = 0.05


@dataclass(frozen=True, eq=False)
class Fault:
    """A mismatch traced to its cause: the steps responsible, the nodes affected, and a small reproducer."""

    mismatch: Mismatch
    case: Case
    """The smallest model and sample found that show the mismatch."""
    nodes: frozenset[int]
    """The tags of the affected nodes in the user's model."""
    culprits: tuple[str, ...] = ()
    """The names of the optimizers or tool passes that cause the fault. See `can_switch_off` for exceptions."""
    can_switch_off: bool = True
    """False if `culprits` are not simply steps to disable, but include active settings or newly added operators."""
    real_values: tuple[str, ...] | None = None
    """The tensors in `case` that still hold the user's data, or None if `case` was not prepared for sharing."""
    setting: Setting | None = None
    """A setting that removes the fault while every step stays enabled, if one is known."""
    is_trade_off: bool = False
    """Whether the difference comes from a default that deliberately gives up accuracy for speed."""
    is_error: bool = True
    provider: str | None = None
    """The name of the execution provider that has the fault, or None if it also occurs on the CPU."""
    nodes_for_cpu: tuple[str, ...] = ()
    """The names of the nodes to move to the CPU, if the provider computes them wrongly and no step is to blame."""

    @property
    def is_avoidable(self) -> bool:
        """Whether disabling the culprits or applying a setting is known to remove the fault."""
        return self.setting is not None or self.can_switch_off

    def removed_from(self, variant: V) -> V:
        """Return a copy of the variant that avoids this fault, or the variant itself if no way is known.

        In order of preference, this applies the fault's setting, moves its nodes to the CPU, or disables its culprits.
        """
        if self.setting:
            return variant.with_setting(self.setting)
        if self.nodes_for_cpu and (provider := variant.options.provider.with_nodes_on_cpu(self.nodes_for_cpu)):
            return variant.with_provider(provider)
        return variant.without(self.culprits) if self.can_switch_off else variant


class UnrepeatableBaselineError(UncheckedError):
    """The baseline's results vary between runs at the mismatch, so the candidate cannot be blamed for it."""


def isolate(
    comparison: Comparison,
    mismatch: Mismatch,
    highest: Variant | None = None,
    *,
    for_sharing: bool = True,
    progress: Progress = silent,
) -> Fault | None:
    """Trace a mismatch to its cause and return the `Fault`, or return None if the mismatch is harmless.

    A mismatch is harmless if it changes no output of the model, and no output of a piece that is cut out around it.
    `highest` is the candidate at the highest optimization level, where disabling the culprits must work too. With
    `for_sharing`, the reproducer is fully reduced and gets random values in place of the user's data. Raises
    `UnrepeatableBaselineError` if the baseline itself is not deterministic there.
    """
    oracle = Oracle(comparison, mismatch)
    logger.debug("locating the mismatch by running pieces of the model: %s", mismatch)
    site = Case.of(comparison.candidate.model, mismatch)
    is_located = bool(mismatch.nodes) and mismatch.effect.size > site.visible_error
    # Skip locating if no reproducer is needed, the model is already a piece, and the wrong nodes are known.
    if for_sharing or site.model.is_whole or not is_located:
        site = locate(oracle, site)
    logger.debug("located in %s", site.model)
    if not mismatch.failure:
        if max(oracle.output_error(site), mismatch.effect.size) <= NEGLIGIBLE and not comparison.tolerance:
            logger.debug("the mismatch is harmless because it changes no output")
            return None
        if not repeatable.repeats_inside(oracle.runtime, site.model, site.samples):
            raise UnrepeatableBaselineError(repeatable.why_not(oracle.runtime, site.model, site.samples[0]))

    fault = Fault(mismatch, site, mismatch.nodes, tuple(blame(oracle, site)))
    logger.debug("blamed %s", " + ".join(fault.culprits) or "no step")
    with contextlib.suppress(UncheckedError):  # the fault is still valid without a smaller reproducer
        fault = _reduced(oracle, fault, highest or comparison.candidate, progress, for_sharing=for_sharing)
    logger.debug("reduced to %s", fault.case.model)

    if len(fault.case.model.index.working) <= _FEW_NODES or not fault.nodes:
        fault = replace(fault, nodes=_touched_nodes(oracle, fault.case))
    fault = replace(fault, provider=_faulty_provider(oracle, fault.case))
    if fault.culprits:
        return fault

    # No step is to blame. Name the settings that the fault needs or, failing that, the operators that were added.
    culprits = faulty_settings(oracle, fault.case)
    if culprits and not mismatch.failure:
        culprits = [*steps_beside_settings(oracle, fault.case), *culprits]
    if not (culprits or fault.provider):
        culprits = _new_operators(oracle, fault.case)
    return replace(fault, culprits=tuple(culprits), can_switch_off=False)


def _reduced(oracle: Oracle, fault: Fault, highest: Variant, progress: Progress, *, for_sharing: bool) -> Fault:
    """Return the fault with a reduced reproducer and rechecked culprits, and with random values if `for_sharing`."""
    site = fault.case
    is_clearly_wrong = _clearly_wrong_test(oracle, fault)
    if for_sharing or _is_small(site):
        limited = _limited(is_clearly_wrong, oracle.candidate.max_reductions, progress, "reducing the faulty nodes")
        small = reduce(oracle.runtime, site, limited)
        # Reduction compares only outputs, for speed, so confirm its result with the full comparison.
        if small is not site and oracle.shows(small):
            fault = replace(fault, case=small)
        if fault.culprits:
            culprits = with_successors(oracle.against(highest), fault.case, fault.culprits)
            fault = replace(fault, culprits=tuple(culprits))
    if for_sharing and site.samples:
        still_shows = _limited(
            lambda case: is_clearly_wrong(case) and oracle.shows(case),
            _MAX_RANDOMIZE_TRIES,
            progress,
            "replacing your values with random ones",
        )
        randomized, real_values = randomize(fault.case, still_shows)
        fault = replace(fault, case=randomized, real_values=tuple(real_values))
    return fault


def _is_small(case: Case) -> bool:
    """Return True if a case has few nodes, counting those inside its branches and loops."""
    index = case.model.index
    return sum(node.op_type != "Constant" for node in index.contents(index.working)) <= _FEW_NODES


def _clearly_wrong_test(oracle: Oracle, fault: Fault) -> CasePredicate:
    """Build a predicate that accepts a smaller case if its outputs are clearly wrong because of the same culprits."""
    site, culprits = fault.case, fault.culprits
    error = oracle.output_error(site)
    min_error = min(error / 2, _CLEAR_ERROR)
    if error > site.visible_error:
        min_error = max(min_error, site.visible_error)
    fired_culprits = set(culprits).intersection(oracle.run(site).fired)

    def holds(case: Case) -> bool:
        # A cheap test first: most pieces break the pattern, so that no culprit changes the graph.
        if fired_culprits and fired_culprits.isdisjoint(oracle.run(case).fired):
            return False
        if oracle.output_error(case) <= min_error:
            return False
        return not culprits or oracle.depends_on(culprits, case, min_error)

    return holds


def _limited(holds: CasePredicate, tries: int, progress: Progress, step: str) -> CasePredicate:
    """Wrap a predicate so that it returns False after `tries` calls, which ends a search at its best result so far.

    A limit on calls keeps the result deterministic, which a time limit would not.
    """
    asked = count()
    show = counting(progress, step, tries)

    def holds_within_limit(case: Case) -> bool:
        show()
        return next(asked) < tries and holds(case)

    return holds_within_limit


def _faulty_provider(oracle: Oracle, case: Case) -> str | None:
    """Return the name of the candidate's execution provider, or None if the mismatch also occurs on the CPU."""
    candidate = oracle.candidate
    if candidate.is_on_cpu or oracle.against(candidate.with_provider(Provider())).shows(case):
        return None
    return candidate.options.provider.name


def _touched_nodes(oracle: Oracle, case: Case) -> frozenset[int]:
    """Return the tags of the nodes in a reduced case that the candidate removed or rewired.

    The other nodes are only needed to trigger the rewrite. If no change can be seen, all non-constant nodes count.
    """
    index = case.model.index
    working = [node for node in index.contents(index.working) if node.op_type != "Constant"]
    present = frozenset(tag for tag in map(tags.of, working) if tag is not None)
    before = oracle.run_baseline(case).graph
    after = oracle.run(case).graph
    if not (before and after) or (oracle.candidate.level is Level.DISABLE and not oracle.candidate.is_on_cpu):
        return present or tags.within(index.nodes)
    return Diff(before, after).touched(present) or present


def _new_operators(oracle: Oracle, case: Case) -> list[str]:
    """Return the operator types that the candidate added to the case's graph.

    If disabling steps does not remove the fault, these operators are the only evidence of its cause.
    """
    after = oracle.run(case).graph
    return Diff(case.model, after).new_operators() if after else []
