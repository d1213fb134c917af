"""Takes one mismatch through locate, blame and reduce."""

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
from ortcheck.isolate.disguise import disguise
from ortcheck.isolate.locate import locate
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.reduce import Holds, reduce
from ortcheck.results import Level
from ortcheck.variants.variant import Setting, Variant

logger = logging.getLogger(__name__)

V = TypeVar("V", bound=Variant)

_FEW_NODES = 16  # so few are always reduced, and named by what the candidate did to them
_MAX_DISGUISES = 30
_STRIKING = 0.05  # of the peak; a reproducer stays above it, or above half of what it began with


@dataclass(frozen=True, eq=False)
class Fault:
    """A mismatch with its explanation: who did it, where, and a small model that shows it."""

    mismatch: Mismatch
    case: Case
    """The smallest model found that has it."""
    nodes: frozenset[int]
    """The tags of the user's nodes at fault."""
    culprits: tuple[str, ...] = ()
    can_switch_off: bool = True
    """False where the culprits are no steps, but settings in force or the operators that the candidate put in."""
    real_values: tuple[str, ...] | None = None
    """The tensors of `case` that hold the user's values; None if it was not made for sharing."""
    setting: Setting | None = None
    """What cures it with every step left on."""
    is_trade_off: bool = False
    is_error: bool = True
    provider: str | None = None
    """Set if the CPU does not have the fault."""
    nodes_for_cpu: tuple[str, ...] = ()
    """The names of the nodes, if no step is to blame for what that provider gets wrong."""

    @property
    def is_avoidable(self) -> bool:
        """Whether a step or a setting is known to remove it."""
        return self.setting is not None or self.can_switch_off

    def removed_from(self, variant: V) -> V:
        """The variant with this fault's setting, or else without its culprits, or with its nodes on the CPU."""
        if self.setting:
            return variant.with_setting(self.setting)
        if self.nodes_for_cpu and (provider := variant.options.provider.with_nodes_on_cpu(self.nodes_for_cpu)):
            return variant.with_provider(provider)
        return variant.without(self.culprits) if self.can_switch_off else variant


class UnrepeatableBaselineError(UncheckedError):
    """The reference does not repeat where the mismatch shows, so nothing can be blamed for it."""


def isolate(
    comparison: Comparison, mismatch: Mismatch, highest: Variant | None = None, *, for_sharing: bool = True
) -> Fault | None:
    """None if the mismatch is harmless: it moves no output, of the model or of any piece of it that is run live.

    `highest` is the candidate at the highest level, where the culprits must be enough too.
    """
    oracle = Oracle(comparison, mismatch)
    logger.debug("locating, on pieces of the model: %s", mismatch)
    site = Case.of(comparison.candidate.model, mismatch)
    is_located = bool(mismatch.nodes) and mismatch.effect.size > site.visible_error
    # A warning on what is a piece already needs no smaller one.
    if for_sharing or site.model.is_whole or not is_located:
        site = locate(oracle, site)
    logger.debug("located in %s", site.model)
    if not mismatch.failure:
        if max(oracle.output_error(site), mismatch.effect.size) <= NEGLIGIBLE and not comparison.tolerance:
            logger.debug("harmless, as it moves no output")
            return None
        if not repeatable.repeats_inside(oracle.runtime, site.model, site.samples):
            raise UnrepeatableBaselineError(repeatable.why_not(oracle.runtime, site.model, site.samples[0]))

    fault = Fault(mismatch, site, mismatch.nodes, tuple(blame(oracle, site)))
    logger.debug("blamed %s", " + ".join(fault.culprits) or "no step")
    with contextlib.suppress(UncheckedError):  # a smaller model is a convenience, and the fault stands without it
        fault = _reduced(oracle, fault, highest or comparison.candidate, for_sharing=for_sharing)
    logger.debug("reduced to %s", fault.case.model)

    if len(fault.case.model.index.working) <= _FEW_NODES or not fault.nodes:
        fault = replace(fault, nodes=_touched_nodes(oracle, fault.case))
    fault = replace(fault, provider=_faulty_provider(oracle, fault.case))
    if fault.culprits:
        return fault
    culprits = faulty_settings(oracle, fault.case)
    if culprits and not mismatch.failure:
        culprits = [*steps_beside_settings(oracle, fault.case), *culprits]
    if not (culprits or fault.provider):
        culprits = _new_operators(oracle, fault.case)
    return replace(fault, culprits=tuple(culprits), can_switch_off=False)


def _reduced(oracle: Oracle, fault: Fault, highest: Variant, *, for_sharing: bool) -> Fault:
    site = fault.case
    is_striking = _stays_striking(oracle, fault)
    if for_sharing or len(site.model.index.working) <= _FEW_NODES:
        small = reduce(oracle.runtime, site, _limited(is_striking, oracle.candidate.most_reductions))
        # The reduction looks at outputs alone, so the judge has the last word on its result.
        if small is not site and oracle.shows(small):
            fault = replace(fault, case=small)
        if fault.culprits:
            culprits = with_successors(oracle.against(highest), fault.case, fault.culprits)
            fault = replace(fault, culprits=tuple(culprits))
    if for_sharing and site.samples:
        still_shows = _limited(lambda case: is_striking(case) and oracle.shows(case), _MAX_DISGUISES)
        disguised, real_values = disguise(fault.case, still_shows)
        fault = replace(fault, case=disguised, real_values=tuple(real_values))
    return fault


def _stays_striking(oracle: Oracle, fault: Fault) -> Holds:
    """A test for smaller cases: their outputs must stay clearly wrong, and through the same culprits."""
    site, culprits = fault.case, fault.culprits
    error = oracle.output_error(site)
    least_error = min(error / 2, _STRIKING)
    if error > site.visible_error:
        least_error = max(least_error, site.visible_error)
    logged = set(culprits).intersection(oracle.run(site).fired)

    def holds(case: Case) -> bool:
        if logged and logged.isdisjoint(oracle.run(case).fired):  # most pieces break the pattern
            return False
        if oracle.output_error(case) <= least_error:
            return False
        return not culprits or oracle.depends_on(culprits, case, least_error)

    return holds


def _limited(holds: Holds, tries: int) -> Holds:
    """A search ends where it stands once it has asked so often. A clock would make the result vary."""
    asked = count()
    return lambda case: next(asked) < tries and holds(case)


def _faulty_provider(oracle: Oracle, case: Case) -> str | None:
    """The candidate's, unless an optimizer does the same on the CPU."""
    candidate = oracle.candidate
    if candidate.is_on_cpu or oracle.against(candidate.with_provider(Provider())).shows(case):
        return None
    return candidate.options.provider.name


def _touched_nodes(oracle: Oracle, case: Case) -> frozenset[int]:
    """The nodes of a reduced case that the candidate changed. The others are only there to let it."""
    index = case.model.index
    working = [node for node in index.contents(index.working) if node.op_type != "Constant"]
    present = frozenset(tag for node in working if (tag := tags.of(node)) is not None)
    before = oracle.run_baseline(case).graph
    after = oracle.run(case).graph
    if not (before and after) or (oracle.candidate.level is Level.DISABLE and not oracle.candidate.is_on_cpu):
        return present or tags.within(index.nodes)
    return Diff(before, after).touched(present) or present


def _new_operators(oracle: Oracle, case: Case) -> list[str]:
    """Where no step can be switched off, the saved graph is the only witness."""
    after = oracle.run(case).graph
    return Diff(case.model, after).new_operators() if after else []
