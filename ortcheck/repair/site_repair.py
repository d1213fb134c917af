"""Finds the edits that fix one fault, by trying them on its small reproducer model, where trials are cheap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.isolate.case import Case
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.oracle import Oracle
from ortcheck.repair import fences
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.repair.lowered import lowerings_at
from ortcheck.repair.widened import widenings_at
from ortcheck.rules import Evidence, Rule
from ortcheck.variants.variant import Variant

# The most edges on which to try a fence. Each edge costs a trial for every kind of fence.
_MAX_EDGES = 80


@dataclass(frozen=True)
class SiteRepairSearch:
    """The search for edits that fix one fault's reproducer, which is a small model with its sample.

    Edits identify nodes by tag, so those that work on the reproducer can be applied to the whole model.
    """

    fault: Fault
    oracle: Oracle
    highest: Variant
    """The candidate at the highest optimization level, at which the edits must work too."""

    def is_repaired_by(self, rule: Rule) -> bool:
        """Return True if the rule matches the reproducer, and rewriting all of its matches fixes the fault."""
        case = self.fault.case
        sites = rule.pattern(case.model, Evidence(self.oracle.runtime, case.samples))
        rewrites = [Rewrite(rule, site) for site in sites]
        return bool(rewrites) and self._repairs(rewrites)

    def lowerings(self, whole: Case) -> list[Edit]:
        """Return edits that rewrite the fault's nodes with simpler operators, or an empty list if that is no fix.

        The edits cover every place where the fault occurs in the `whole` model.
        """
        edits: list[Edit] = list(lowerings_at(self.oracle.runtime, self.fault.nodes, [whole, self.fault.case]))
        return edits if edits and self._repairs(edits) else []

    def widenings(self, whole: Case) -> list[Edit]:
        """Return edits that make the fault's float16 nodes compute in float32, or an empty list if that is no fix."""
        edits: list[Edit] = list(widenings_at(whole.model, self.fault.nodes))
        return edits if edits and self._repairs(edits) else []

    def fences(self) -> list[Edit]:
        """Return one no-op fence that fixes the fault, or else a minimal set of fences. Empty if no fences fix it."""
        model = self.fault.case.model
        edges = fences.edges(model, self.fault.nodes)[:_MAX_EDGES]
        edges = [replace(fence, culprits=self.fault.culprits) for fence in edges]
        by_kind = list(fences.variants(model, edges))
        if single := self._single(list(chain.from_iterable(by_kind))):
            return [single]
        for same_kind in by_kind:
            # A fence can hide a constant that an operator needs, so also try only the edges nearest to the fault.
            inner_half = same_kind[: len(same_kind) // 2]
            for group in (same_kind, inner_half):
                if self._repairs(group):
                    return list(minimal(group[::-1], self._repairs))
        return []

    def _single(self, options: Sequence[Edit]) -> Edit | None:
        """Return the first of the edits that fixes the fault by itself, or None if none does."""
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
        """Return True if the edited reproducer runs, and gives a different result than the faulty run.

        Most fences change nothing, and this test rules them out more cheaply than a full comparison.
        """
        (sample,) = self.fault.case.samples
        before = self.oracle.run(self.fault.case).outputs(sample)
        after = self.oracle.run(self._edited(edits)).outputs(sample)
        if after is None:
            return False
        return not before or bool(worst_output(before, after)[1])

    def _repairs(self, edits: Sequence[Edit]) -> bool:
        """Return True if the edited reproducer matches the original's baseline at the faulty and the highest level.

        The edited model must also run with optimization disabled.
        """
        if not self._has_effect(edits):
            return False
        repaired = self._edited(edits)
        of_original = self.oracle.comparison_for(self.fault.case)
        for candidate in dict.fromkeys([self.oracle.candidate, self.highest]):
            comparison = of_original.against(candidate.on(repaired.model))
            if not comparison.run_candidate().accepted(repaired.samples) or compare(comparison).mismatches:
                return False
        return self.oracle.is_valid(repaired)
