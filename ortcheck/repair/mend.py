"""Searches for the fewest edits that make a model right under default options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice

from ortcheck.compare.difference import worst_output
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault, isolate
from ortcheck.isolate.hunt import Bench, Case, Hunt
from ortcheck.isolate.investigate import Sighting
from ortcheck.isolate.minimal import minimal
from ortcheck.repair import fences
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.rules import Evidence, Rule, rules_for
from ortcheck.runtime.trial import Sample
from ortcheck.variants.interface import Choice, Optimizer

_MOST_ROUNDS = 30
_MOST_EDGES = 80


@dataclass
class Mender:
    """Finds a cure for one site at a time on its small model, where a trial is cheap, and carries it over."""

    bench: Bench
    levels: Sequence[Optimizer]
    model: Model
    samples: Sequence[Sample]
    """All that the judge was given."""
    must_pass: Sequence[Sample]
    choice: Choice
    harmless: Sequence[Mismatch] = ()
    rules: dict[Fault, Rule] = field(default_factory=dict)
    """The rule that explains a fault, where one cured it."""
    found: list[Fault] = field(default_factory=list)
    """Faults that showed only after others were mended."""

    def mend(self, faults: Sequence[Fault]) -> list[Edit] | None:
        edits = self._search(faults, rules_for("session"))
        if edits is None and self.rules:  # a rule can be wrong where a fence cannot
            self.rules, self.found = {}, []
            return self._search(faults, ())
        return edits

    def _search(self, faults: Sequence[Fault], rules: Sequence[Rule]) -> list[Edit] | None:
        edits: list[Edit] = list(dict.fromkeys(edit for fault in faults for edit in self._cure(fault, rules)))
        for _ in range(_MOST_ROUNDS):
            seen = self._sightings(edits, self.levels[-1:]) or self._sightings(edits, self.levels[:-1])
            if not seen:
                return self._fewest(edits)
            fault = self._isolate(edits, *seen[0])
            cure = [edit for edit in (self._cure(fault, rules) if fault else ()) if edit not in edits]
            if not cure:
                return None
            # A fault that is met again is likely to be at every site of its kind.
            twins = [twin for edit in cure if isinstance(edit, fences.Fence) for twin in fences.twins(self.model, edit)]
            edits = list(dict.fromkeys([*edits, *cure, *twins]))
        return None

    def apply(self, edits: Sequence[Edit]) -> Model:
        lowest = self.levels[0].apply(self.model, self.samples, self.choice).graph
        return edited(self.model, edits, [lowest] if lowest else [])

    def _sightings(self, edits: Sequence[Edit], levels: Sequence[Optimizer]) -> list[Sighting]:
        model = self.apply(edits)
        outcomes = self.bench.runtime.map(lambda level: level.apply(model, self.must_pass, self.choice), levels)
        found = zip(levels, self.bench.judge(self.model, self.samples).examine(outcomes), strict=True)
        seen = ((level, mismatch) for level, mismatches in found for mismatch in mismatches)
        return [(level, s) for level, s in seen if not s.is_among(self.harmless)]

    def _fewest(self, edits: list[Edit]) -> list[Edit]:
        def is_enough(part: list[Edit]) -> bool:
            return bool(part) and not (
                self._sightings(part, self.levels[-1:]) or self._sightings(part, self.levels[:-1])
            )

        # A rule's sites are mostly all needed, which is quicker to see by leaving each out, side by side.
        if all(isinstance(edit, Rewrite) for edit in edits):
            spare = self.bench.runtime.map(lambda edit: is_enough([e for e in edits if e is not edit]), edits)
            if not any(spare):
                return edits
        return minimal(edits[::-1], is_enough)[::-1]  # of two cures for one site, the first found is the better

    def _isolate(self, edits: Sequence[Edit], level: Optimizer, mismatch: Mismatch) -> Fault | None:
        """None if the edited model differs from the original with no optimizer too."""
        hunt, model = Hunt(self.bench, level, self.choice, mismatch), self.apply(edits)
        is_optimizers = hunt.shows(Case(model, (mismatch.sample,) if mismatch.sample else ()))
        fault = isolate(hunt, model, self.levels[-1]) if is_optimizers else None
        self.found += [fault] if fault else []
        return fault

    def _cure(self, fault: Fault, rules: Sequence[Rule]) -> list[Edit]:
        """A rule keeps the fusion, so it comes first; then one fence; then several."""
        case = fault.case
        if not case.samples:
            return []
        for rule in rules:
            sites = list(rule.pattern(case.model, Evidence(self.bench.runtime, case.samples)))
            if (
                sites
                and self._cures(fault, [Rewrite(rule, site) for site in sites])
                and rule not in self.rules.values()
            ):
                everywhere = rule.pattern(self.model, Evidence(self.bench.runtime, self.must_pass))
                if rewrites := [Rewrite(rule, site) for site in everywhere]:
                    self.rules[fault] = rule
                    return list(rewrites)
        edges = fences.edges(case.model, fault.nodes)[:_MOST_EDGES]
        variants = list(fences.variants(case.model, edges))
        singles: Iterator[Edit] = (fence for variant in variants for fence in variant)
        while batch := list(islice(singles, self.bench.runtime.jobs)):
            moved = self.bench.runtime.map(lambda fence: self._moves(fault, [fence]), batch)
            if cure := next((fence for fence in compress(batch, moved) if self._cures(fault, [fence])), None):
                return [cure]
        for variant in variants:
            # Fences on constants can take away what an operator needs, so the inner edges are tried alone too.
            for group in (variant, variant[: len(variant) // 2]):
                if self._cures(fault, group):
                    return list(minimal(group[::-1], lambda part: self._cures(fault, part)))
        return []

    def _moves(self, fault: Fault, edits: Sequence[Edit]) -> bool:
        """Whether the edited case runs to another result. Most fences change nothing, which needs no judge to see."""
        case, hunt = fault.case, Hunt(self.bench, fault.optimizer, self.choice, fault.mismatch)
        mended = Case(edited(case.model, edits), case.samples)
        before, after = (hunt.apply(one).outputs(case.samples[0]) for one in (case, mended))
        return after is not None and (not before or bool(worst_output(before, after)[1]))

    def _cures(self, fault: Fault, edits: Sequence[Edit]) -> bool:
        if not self._moves(fault, edits):
            return False
        mended = Case(edited(fault.case.model, edits), fault.case.samples)
        for level in dict.fromkeys([fault.optimizer, self.levels[-1]]):
            hunt = Hunt(self.bench, level, self.choice, fault.mismatch)
            outcome = hunt.apply(mended)
            if outcome.outputs(mended.samples[0]) is None or hunt.judge(fault.case).mismatches(outcome):
                return False
        return hunt.runs_unoptimized(mended)
