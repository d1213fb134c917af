"""Finds the edits that cure one fault, on its small model, where a trial is cheap."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.isolate.case import Case
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.oracle import Oracle
from ortcheck.repair import fences
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.repair.lowered import lowerings_at
from ortcheck.rules import Evidence, Rule
from ortcheck.variants.variant import Variant

_MAX_EDGES = 80


@dataclass(frozen=True)
class SiteRepairSearch:
    """Tries edits on a fault's case. They name their place by tag, so what works there carries over to the whole."""

    fault: Fault
    oracle: Oracle
    highest: Variant
    """A cure must hold at the highest level too."""

    def is_repaired_by(self, rule: Rule) -> bool:
        """Whether the rule has sites in the case, and rewriting them all cures it."""
        case = self.fault.case
        sites = rule.pattern(case.model, Evidence(self.oracle.runtime, case.samples))
        rewrites = [Rewrite(rule, site) for site in sites]
        return bool(rewrites) and self._repairs(rewrites)

    def lowerings(self, whole: Case) -> list[Edit]:
        """Of the fault's nodes, at all its sites in the `whole` model. Empty if they do not cure it."""
        edits: list[Edit] = list(lowerings_at(self.oracle.runtime, self.fault.nodes, [whole, self.fault.case]))
        return edits if edits and self._repairs(edits) else []

    def fences(self) -> list[Edit]:
        """One fence if that is enough, or else a minimal set. Empty if no fences cure it."""
        model = self.fault.case.model
        edges = fences.edges(model, self.fault.nodes)[:_MAX_EDGES]
        by_kind = list(fences.variants(model, edges))
        if single := self._single([fence for same_kind in by_kind for fence in same_kind]):
            return [single]
        for same_kind in by_kind:
            # Fences on constants can take away what an operator needs, so the inner edges are tried alone too.
            inner_half = same_kind[: len(same_kind) // 2]
            for group in (same_kind, inner_half):
                if self._repairs(group):
                    return list(minimal(group[::-1], self._repairs))
        return []

    def _single(self, options: Sequence[Edit]) -> Edit | None:
        runtime = self.oracle.runtime
        for start in range(0, len(options), runtime.jobs):
            batch = options[start : start + runtime.jobs]
            has_effect = runtime.map(lambda fence: self._has_effect([fence]), batch)
            for fence in compress(batch, has_effect):
                if self._repairs([fence]):
                    return fence
        return None

    def _edited(self, edits: Sequence[Edit]) -> Case:
        return Case(edited(self.fault.case.model, edits), self.fault.case.samples)

    def _has_effect(self, edits: Sequence[Edit]) -> bool:
        """Whether the edited case runs to another result. Most fences change nothing, which needs no judge to see."""
        (sample,) = self.fault.case.samples
        before = self.oracle.run(self.fault.case).outputs(sample)
        after = self.oracle.run(self._edited(edits)).outputs(sample)
        if after is None:
            return False
        return not before or bool(worst_output(before, after)[1])

    def _repairs(self, edits: Sequence[Edit]) -> bool:
        if not self._has_effect(edits):
            return False
        repaired = self._edited(edits)
        of_original = self.oracle.comparison_for(self.fault.case)
        for candidate in dict.fromkeys([self.oracle.candidate, self.highest]):
            comparison = of_original.against(candidate.on(repaired.model))
            if not comparison.run_candidate().accepted(repaired.samples) or compare(comparison).mismatches:
                return False
        return self.oracle.is_valid(repaired)
