"""Searches for the fewest edits that make a whole model right under default options."""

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
from ortcheck.results import Origin
from ortcheck.rules import Evidence, Rule, rules_for
from ortcheck.runtime.trial import Sample

logger = logging.getLogger(__name__)

_MAX_ROUNDS = 30


@dataclass(frozen=True)
class EditPlan:
    """What `fewest_edits` found. It is not yet proved."""

    edits: list[Edit] = field(default_factory=list)
    model: Model | None = None
    """With the edits made; None if no edits cure it."""
    rules: dict[Fault, Rule] = field(default_factory=dict)
    """The rule that explains a fault, where one cured it."""
    later_faults: list[Fault] = field(default_factory=list)
    """Those that showed only after others were cured."""


def fewest_edits(search: Search) -> EditPlan:
    """For the errors of the optimization levels. A rule keeps the fusion, so it comes before a fence."""
    plan = _Planner(search, rules_for("session")).plan()
    if plan.model is None and plan.rules:  # a rule can be wrong where a fence cannot
        plan = _Planner(search, ()).plan()
    descriptions = [edit.describe(search.model) for edit in plan.edits] if logger.isEnabledFor(logging.DEBUG) else []
    logger.debug("the fewest edits: %s", "; ".join(descriptions) or "none cures it")
    return plan


def binding_samples(search: Search) -> list[Sample]:
    """Those that a fix must be right on. Edge samples only warn."""
    samples = search.comparison.samples
    return [sample for sample in samples if search.policy.strict or sample.origin is not Origin.EDGE]


class _Planner:
    """Cures one site at a time, carries the cure over to the whole model, and looks for what is left."""

    def __init__(self, search: Search, rules: Sequence[Rule]) -> None:
        self._search = search
        self._rules = rules
        self._model = search.model
        self._comparison = search.comparison.with_samples(binding_samples(search))
        self._levels = [
            without_faults(candidate, [*search.tolerated, *search.excused]) for candidate in search.candidates
        ]
        self._rule_of: dict[Fault, Rule] = {}
        self._later_faults: list[Fault] = []

    def plan(self) -> EditPlan:
        edits = self._enough_edits()
        if not edits:
            return EditPlan(rules=self._rule_of, later_faults=self._later_faults)
        edits = self._without_needless(edits)
        return EditPlan(edits, self._with(edits), self._rule_of, self._later_faults)

    def _enough_edits(self) -> list[Edit] | None:
        edits = list(dict.fromkeys(edit for fault in self._search.errors for edit in self._repair(fault)))
        for _ in range(_MAX_ROUNDS):
            left = self._left_after(edits)
            if not left:
                return edits
            logger.debug("left after %d edits: %s", len(edits), left[0])
            fault = self._isolate_in(self._with(edits), left[0])
            new = [edit for edit in self._repair(fault) if edit not in edits] if fault else []
            if not new:
                return None
            # A fault that is met again is likely to be at every site of its kind.
            twins = [twin for edit in new if isinstance(edit, fences.Fence) for twin in fences.twins(self._model, edit)]
            edits = list(dict.fromkeys([*edits, *new, *twins]))
        return None

    def _without_needless(self, edits: list[Edit]) -> list[Edit]:
        def is_enough(some: list[Edit]) -> bool:
            return bool(some) and not self._left_after(some)

        def is_needless(edit: Edit) -> bool:
            return is_enough([other for other in edits if other is not edit])

        if all(isinstance(edit, Lowered) for edit in edits):  # each of these nodes was seen to be wrong
            return edits
        # A rule's sites are mostly all needed, which is quicker to see by leaving each out, side by side.
        are_all_rewrites = all(isinstance(edit, Rewrite) for edit in edits)
        if are_all_rewrites and not any(self._comparison.runtime.map(is_needless, edits)):
            return edits
        return minimal(edits[::-1], is_enough)[::-1]  # of two cures for one site, the first found is the better

    def _with(self, edits: Sequence[Edit]) -> Model:
        """The lowest level's graph often knows shapes that a fence's annotation needs."""
        lowest = self._levels[0].with_provider(Provider()).run(()).graph  # another provider may turn the layout
        return edited(self._model, edits, [lowest] if lowest else [])

    def _left_after(self, edits: Sequence[Edit]) -> list[Mismatch]:
        """What the edited model gets wrong at the highest level or, if nothing, at the others."""
        model = self._with(edits)
        *lower, highest = [level.on(model) for level in self._levels]
        for candidates in filter(None, ([highest], lower)):
            judgements = compare_all(self._comparison.against_each(candidates), stop_early=True)
            found = mismatches_of(judgements)
            if left := [mismatch for mismatch in found if not mismatch.is_among(self._search.harmless)]:
                return left
        return []

    def _oracle(self, mismatch: Mismatch) -> Oracle:
        level = next(level for level in self._levels if level.level is mismatch.level)
        return Oracle(self._comparison.against(level), mismatch)

    def _isolate_in(self, model: Model, mismatch: Mismatch) -> Fault | None:
        """None if it is the edits that are wrong, so that the edited model differs with no optimizer too."""
        oracle = self._oracle(mismatch)
        if not oracle.shows(Case.of(model, mismatch)):
            return None
        fault = isolate(oracle.comparison.on(model), mismatch, self._levels[-1])
        if fault:
            self._later_faults.append(fault)
        return fault

    def _repair(self, fault: Fault) -> list[Edit]:
        """A rule at all its sites in the whole model, or else fences at this one. A provider may need a lowering."""
        if not fault.case.samples:
            return []
        repairs = SiteRepairSearch(fault, self._oracle(fault.mismatch), self._levels[-1])
        for rule in self._rules:
            if rule not in self._rule_of.values() and repairs.is_repaired_by(rule):
                sites = rule.pattern(self._model, Evidence(self._comparison.runtime, self._comparison.samples))
                rewrites: list[Edit] = [Rewrite(rule, site) for site in sites]
                if rewrites:
                    logger.debug("rule %s cures the small model, and has %d sites", rule.name, len(rewrites))
                    self._rule_of[fault] = rule
                    return rewrites
        logger.debug("no rule cures %s, so fences are tried", " + ".join(fault.culprits) or "it")
        if not fault.provider:
            return repairs.fences()
        whole = Case.of(self._model, fault.mismatch)
        if fault.culprits:
            return repairs.fences() or repairs.lowerings(whole)
        return repairs.lowerings(whole) or repairs.fences()
