"""Searches for the fewest edits that make a whole model correct under default session options.

Each fault is first repaired on its small reproducer, where trials are cheap. The edits are then applied to the whole
model, any remaining mismatch is repaired in the same way, and finally the edits that are not needed are dropped.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from ortcheck.compare.comparison import mismatches_of
from ortcheck.compare.judge import compare_all
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import Provider
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.isolate.fault import Fault, isolate
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.search import Search, without_faults
from ortcheck.repair import fences
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.repair.lowered import Lowered
from ortcheck.repair.site_repair import SiteRepairSearch
from ortcheck.repair.widened import Widened
from ortcheck.results import Level, Origin
from ortcheck.rules import Evidence, Rule, rules_for
from ortcheck.runtime.trial import Sample

logger = logging.getLogger(__name__)

# The search gives up after this many rounds. Each runs the whole model and repairs one remaining mismatch.
_MAX_ROUNDS = 30


@dataclass(frozen=True)
class EditPlan:
    """The edits that `fewest_edits` proposes. They have not yet been verified as a fix."""

    edits: list[Edit] = field(default_factory=list)
    model: Model | None = None
    """The model with the edits applied, or None if no edits were found that fix it."""
    rules: dict[Fault, Rule] = field(default_factory=dict)
    """The rule that fixed each fault, for the faults that a rule fixed."""
    later_faults: list[Fault] = field(default_factory=list)
    """The faults that appeared only after others had been fixed."""


def fewest_edits(search: Search) -> EditPlan:
    """Return a plan with the fewest edits that fix the errors which `search` found in the optimization levels.

    A rule's rewrite is preferred to a no-op fence, because it keeps the fusion.
    """
    plan = _Planner(search, rules_for("session")).plan()
    if plan.model is None and plan.rules:  # a rule's rewrite may itself be wrong, so retry without rules
        plan = _Planner(search, ()).plan()
    descriptions = [edit.describe(search.model) for edit in plan.edits] if logger.isEnabledFor(logging.DEBUG) else []
    logger.debug("the fewest edits: %s", "; ".join(descriptions) or "no edits fix the model")
    return plan


def required_samples(search: Search) -> list[Sample]:
    """Return the samples on which a fix must be correct. Edge-case samples are included only with `--strict`."""
    samples = search.comparison.samples
    return [sample for sample in samples if search.policy.strict or sample.origin is not Origin.EDGE]


class _Planner:
    """The search for edits, which fixes one fault at a time and then checks the whole model again."""

    def __init__(self, search: Search, rules: Sequence[Rule]) -> None:
        self._search = search
        self._rules = rules
        self._model = search.model
        self._comparison = search.comparison.with_samples(required_samples(search))
        self._levels = [
            without_faults(candidate, [*search.tolerated, *search.excused]) for candidate in search.candidates
        ]
        self._rule_of: dict[Fault, Rule] = {}
        self._later_faults: list[Fault] = []

    def plan(self) -> EditPlan:
        """Return the plan with the fewest edits found. Its `model` is None if the search failed."""
        edits = self._enough_edits()
        if not edits:
            return EditPlan(rules=self._rule_of, later_faults=self._later_faults)
        edits = self._without_needless(edits)
        return EditPlan(edits, self._edited_model(edits), self._rule_of, self._later_faults)

    def _enough_edits(self) -> list[Edit] | None:
        """Return edits that remove every mismatch, possibly more than are needed, or None if the search fails."""
        edits: list[Edit] = []
        for error in self._search.errors:
            edits += self._repair(error)
        edits = list(dict.fromkeys(edits))
        for _ in range(_MAX_ROUNDS):
            left = self._mismatches_after(edits)
            if not left:
                return edits
            logger.debug("a mismatch remains (edits so far: %d): %s", len(edits), left[0])
            fault = self._isolate_in(self._edited_model(edits), left[0])
            if not fault:
                return None
            new = [edit for edit in self._repair(fault) if edit not in edits]
            if not new:
                return None
            # A fault that appears a second time is probably at every similar node, so fence all of them at once.
            twins = []
            for edit in new:
                if isinstance(edit, fences.Fence):
                    twins += fences.twins(self._model, edit)
            edits = list(dict.fromkeys([*edits, *new, *twins]))
        return None

    def _without_needless(self, edits: list[Edit]) -> list[Edit]:
        """Return a minimal subset of the edits that still removes every mismatch."""

        def is_enough(some: list[Edit]) -> bool:
            return bool(some) and not self._mismatches_after(some)

        def is_needless(edit: Edit) -> bool:
            return is_enough([other for other in edits if other is not edit])

        if all(isinstance(edit, Lowered | Widened) for edit in edits):  # each of these nodes was seen to be wrong
            return edits
        # Usually all of a rule's rewrites are needed. Leaving each one out, in parallel, confirms that fastest.
        are_all_rewrites = all(isinstance(edit, Rewrite) for edit in edits)
        if are_all_rewrites and not any(self._comparison.runtime.map(is_needless, edits)):
            return edits
        # Reversed so that, of two edits that fix the same place, the one found first is kept. It is the better one.
        return minimal(edits[::-1], is_enough)[::-1]

    def _edited_model(self, edits: Sequence[Edit]) -> Model:
        """Return the whole model with the edits applied."""
        # The graph optimized at the lowest level often has shapes that a fence's annotation needs. It is taken from
        # the CPU, because another provider may change the layout.
        lowest = self._levels[0].with_provider(Provider()).run(()).graph
        return edited(self._model, edits, [lowest] if lowest else [])

    def _mismatches_after(self, edits: Sequence[Edit]) -> list[Mismatch]:
        """Return the edited model's mismatches at the highest level or, if it has none there, at the lower levels.

        Mismatches that are known to change no output are left out.
        """
        model = self._edited_model(edits)
        *lower, highest = [level.on(model) for level in self._levels]
        for candidates in filter(None, ([highest], lower)):
            judgements = compare_all(self._comparison.against_each(candidates), stop_early=True)
            found = mismatches_of(judgements)
            if left := [mismatch for mismatch in found if not mismatch.is_excused_by(self._search.harmless)]:
                return left
        return []

    def _oracle(self, mismatch: Mismatch) -> Oracle:
        """Build an oracle that tests whether a model shows the mismatch, at the level where it was seen."""
        level = next(level for level in self._levels if level.level is mismatch.level)
        return Oracle(self._comparison.against(level), mismatch)

    def _isolate_in(self, model: Model, mismatch: Mismatch) -> Fault | None:
        """Trace a mismatch of the edited model to its fault, or return None if no optimizer can be blamed.

        That happens when the edits themselves are wrong, so that the edited model differs even without optimization.
        """
        oracle = self._oracle(mismatch)
        if not oracle.shows(Case.of(model, mismatch)):
            return None
        fault = isolate(oracle.comparison.on(model), mismatch, self._levels[-1])
        if fault:
            self._later_faults.append(fault)
        return fault

    def _repair(self, fault: Fault) -> list[Edit]:
        """Return edits that fix one fault, or an empty list if none are found.

        A rule that fixes the fault is applied everywhere it matches in the whole model. Otherwise no-op fences are
        placed at this fault only. On another execution provider, computing the node in float32 or with simpler
        operators is tried too.
        """
        if not fault.case.samples:
            return []
        repairs = SiteRepairSearch(fault, self._oracle(fault.mismatch), self._levels[-1])
        for rule in self._rules:
            if rule not in self._rule_of.values() and repairs.is_repaired_by(rule):
                sites = rule.pattern(self._model, Evidence(self._comparison.runtime, self._comparison.samples))
                rewrites: list[Edit] = [Rewrite(rule, site) for site in sites]
                if rewrites:
                    logger.debug(
                        "rule %s fixes the reproducer (matches in the whole model: %d)", rule.name, len(rewrites)
                    )
                    self._rule_of[fault] = rule
                    return rewrites
        logger.debug("no rule fixes %s, so no-ops are tried", " + ".join(fault.culprits) or "the fault")
        if not fault.provider:
            return repairs.fences()
        whole = Case.of(self._model, fault.mismatch)
        if fault.culprits:
            return repairs.fences() or repairs.lowerings(whole) or repairs.widenings(whole)
        # No optimizer is involved, so the provider's kernel is probably wrong and replacing the node comes first.
        edits = repairs.widenings(whole) or repairs.lowerings(whole)
        return edits if edits or fault.mismatch.level is Level.DISABLE else repairs.fences()
