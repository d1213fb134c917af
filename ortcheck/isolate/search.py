"""Finds every fault of some candidates: compare, isolate one mismatch, switch its culprits off, and compare again."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ortcheck.compare.comparison import Comparison, Judgement, mismatches_of
from ortcheck.compare.judge import compare_all, why_untested
from ortcheck.compare.metrics.difference import GROSS
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.blame import blame
from ortcheck.isolate.case import Case
from ortcheck.isolate.fault import Fault, UnrepeatableBaselineError, V
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.severity import Policy, isolate_and_weigh
from ortcheck.results import Level, Origin, Stage
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

logger = logging.getLogger(__name__)

Progress = Callable[[str], None]
_MAX_FAULTS_ISOLATED = 12


@dataclass(frozen=True)
class Search:
    """What `find_faults` found."""

    judgements: list[Judgement]
    """Of each candidate as the user would run it, the lowest level first."""
    policy: Policy
    faults: list[Fault]
    mismatches: list[Mismatch]
    """Those of `judgements`, less the ones that rest on a reference which does not repeat."""
    harmless: list[Mismatch]
    """Wrong regions that turned out to move no output."""
    doubts: dict[Sample, str]
    """The samples on which some run was neither right nor wrong, with the reason."""
    skipped: list[Sample]
    """The samples that the search did not come to, edge samples aside."""
    interruption: str | None
    """Why the search could not go on to its end."""
    excused: Sequence[Fault] = ()
    """The differences in which the baseline is, or may be, the wrong side. A repair must leave them alone."""

    @property
    def comparison(self) -> Comparison:
        """The one with the highest candidate."""
        return self.judgements[-1].comparison

    @property
    def candidates(self) -> list[Variant]:
        """The lowest level first."""
        return [judgement.comparison.candidate for judgement in self.judgements]

    @property
    def model(self) -> Model:
        """The one that the candidates run."""
        return self.comparison.candidate.model

    @property
    def unoptimized(self) -> Model:
        """The graph that fusions are counted against. Another provider makes changes of its own at every level."""
        lowest = self.judgements[0]
        graph = lowest.candidate.graph if lowest.comparison.candidate.level is Level.DISABLE else None
        if self.comparison.candidate.is_on_cpu or graph is None:
            graph = lowest.baseline.graph
        return graph or self.model

    @property
    def errors(self) -> list[Fault]:
        """The faults that fail the check."""
        return [fault for fault in self.faults if fault.is_error]

    @property
    def is_decided(self) -> bool:
        """Whether the verdict no longer depends on how complete the search was."""
        return self.policy.decides(self.faults)

    @property
    def tolerated(self) -> list[Fault]:
        """The trade-offs that are only warnings. Proofs remove them, so that they hide nothing."""
        return [fault for fault in self.faults if fault.is_trade_off and not fault.is_error]

    def candidate_at(self, level: Level) -> Variant:
        """A fault's candidate is the one at its mismatch's level."""
        return next(candidate for candidate in self.candidates if candidate.level is level)

    def repaired(self, variant: V) -> V:
        """Without the errors and the tolerated trade-offs."""
        return without_faults(variant, [*self.tolerated, *self.errors])

    def why_incomplete(self) -> str | None:
        """Return why the search may have missed a fault on the samples that it judged. It may take trials."""
        return self.interruption or next(filter(None, map(why_untested, self.judgements)), None)


def without_faults(variant: V, faults: Iterable[Fault]) -> V:
    """The variant with each fault's setting, or else without its culprits."""
    for fault in faults:
        variant = fault.removed_from(variant)
    return variant


def find_faults(
    comparisons: Sequence[Comparison],
    policy: Policy,
    progress: Progress = lambda _: None,
    doubts: Mapping[Sample, str] | None = None,
) -> Search:
    """The comparisons differ only in their candidate's level, the lowest first. `doubts` are those known already."""
    return _Searcher(comparisons, policy, progress, dict(doubts or {})).run()


class _Searcher:
    """The state of one search, as its rounds go by."""

    def __init__(
        self, comparisons: Sequence[Comparison], policy: Policy, progress: Progress, doubts: dict[Sample, str]
    ) -> None:
        self._policy = policy
        self._progress = progress
        self._doubts = doubts
        self._comparison = comparisons[-1]
        self._given_by_level = {comparison.candidate.level: comparison.candidate for comparison in comparisons}
        self._repaired_by_level = self._given_by_level
        """With the faults found so far switched off."""
        self._unsound: list[Mismatch] = []
        """Mismatches that rest on a reference which does not repeat."""
        self._open: list[Mismatch] = []
        """What the present candidates still get wrong, and is not yet explained."""
        self._unavoidable: list[Mismatch] = []
        self._harmless: list[Mismatch] = []
        self._faults: list[Fault] = []
        self._isolated = 0
        self._skipped: list[Sample] = []
        """The samples that the last comparison left out, after a visible mismatch."""
        self._interruption: str | None = None

    def run(self) -> Search:
        judgements = self._compare(self._given_by_level.values(), self._comparison.samples)
        self._open = first_mismatches = mismatches_of(judgements)
        while True:
            self._open = [mismatch for mismatch in self._open if not self._is_explained(mismatch)]
            if self._interruption or self._isolated == _MAX_FAULTS_ISOLATED:
                break
            if self._open:
                self._explain(min(self._open, key=_priority))
            elif self._skipped and not self._is_decided:
                self._open = mismatches_of(self._compare(self._repaired_by_level.values(), self._skipped))
            else:
                break
        self._give_up(self._open)
        return Search(
            judgements,
            self._policy,
            self._faults,
            [mismatch for mismatch in first_mismatches if mismatch not in self._unsound],
            self._harmless,
            self._doubts,
            self._skipped,
            self._interruption,
        )

    @property
    def _is_decided(self) -> bool:
        """Return True if no further sample can change the verdict."""
        return self._policy.decides(self._faults)

    def _compare(self, candidates: Iterable[Variant], samples: Sequence[Sample]) -> list[Judgement]:
        judgements = compare_all(self._comparison.with_samples(samples).against_each(candidates), stop_early=True)
        for judgement in judgements:
            self._doubts |= judgement.doubts
        skipped = {sample for judgement in judgements for sample in judgement.skipped}
        self._skipped = [sample for sample in self._skipped if sample not in samples]
        self._skipped += [sample for sample in samples if sample in skipped and sample.origin is not Origin.EDGE]
        return judgements

    def _is_explained(self, mismatch: Mismatch) -> bool:
        """What was settled on an edge sample does not settle the same on an ordinary one."""

        def covering(settled: list[Mismatch]) -> list[Mismatch]:
            return [old for old in settled if mismatch.is_on_edge_sample or not old.is_on_edge_sample]

        return mismatch.is_among(covering(self._harmless)) or any(map(mismatch.resembles, covering(self._unavoidable)))

    def _explain(self, mismatch: Mismatch) -> None:
        """One round: isolate a mismatch, record its fault, and go on without that fault if it can be avoided."""
        candidate = self._repaired_by_level[mismatch.level]
        highest = self._repaired_by_level[self._comparison.candidate.level]
        where = candidate.level if candidate.stage is Stage.SESSION else candidate.stage
        self._progress(f"finding what goes wrong at {where}")
        try:
            fault = isolate_and_weigh(self._comparison.against(candidate), mismatch, highest, self._policy)
        except UnrepeatableBaselineError as error:
            self._doubt(mismatch, str(error))
            return
        except UncheckedError as error:
            self._interruption = str(error)
            return
        if fault is None:
            self._harmless.append(mismatch)
            return
        self._isolated += 1
        try:
            if fault.is_avoidable:
                fault = self._switch_off(fault)
            else:
                self._unavoidable.append(mismatch)
                if fault.provider:
                    fault = self._at_all_its_sites(fault)
            self._record(fault)
        except UncheckedError as error:
            self._interruption = str(error)
            self._faults.append(fault)
            self._open = []  # most of them are this very fault, so none is reported beside it

    def _at_all_its_sites(self, fault: Fault) -> Fault:
        """A provider's wrong kernel is one fault, wherever the same operators were seen to be wrong."""
        model, mismatch = self._comparison.candidate.model, fault.mismatch
        operators = tags.operators(model.proto, mismatch.nodes)
        alike = [
            other
            for other in self._open
            if other.nodes
            and (other.level, other.is_on_edge_sample) == (mismatch.level, mismatch.is_on_edge_sample)
            and tags.operators(model.proto, other.nodes) == operators
        ]
        self._unavoidable += alike
        nodes = fault.nodes.union(*(other.nodes for other in alike if other.nodes.isdisjoint(fault.nodes)))
        return replace(fault, nodes=nodes, nodes_for_cpu=tags.labels(model.proto, nodes))

    def _doubt(self, mismatch: Mismatch, reason: str) -> None:
        """Turn all that rests on the same unsound part of the reference from mismatches into doubts."""
        alike = [
            other for other in self._open if other.resembles(mismatch) and bool(other.nodes) == bool(mismatch.nodes)
        ]
        for other in alike:
            if other.sample and other.effect.size > NEGLIGIBLE:
                self._doubts[other.sample] = reason
        self._unsound += alike
        self._open = [other for other in self._open if other not in alike]

    def _switch_off(self, fault: Fault) -> Fault:
        """Go on without the fault. What goes with it was the same fault at other sites, and joins its nodes."""
        mismatch = fault.mismatch
        samples = self._comparison.samples
        if mismatch.is_on_edge_sample:  # these come last, so the samples that are right have nothing more to tell
            troubled = {other.sample for other in self._open}
            samples = [sample for sample in samples if sample in troubled]

        left = self._left_without(fault, samples)
        if not fault.setting and any(map(mismatch.recurs_as, left)):
            # The small model had a cure that the whole one does not.
            candidate = self._repaired_by_level[mismatch.level]
            oracle = Oracle(self._comparison.against(candidate), mismatch)
            if culprits := blame(oracle, Case.of(candidate.model, mismatch)):
                fault = replace(fault, culprits=tuple(culprits))
                left = self._left_without(fault, samples)

        gone = [old for old in self._open if old.level is mismatch.level and not any(map(old.resembles, left))]
        other_sites = [old.nodes for old in gone if old.nodes.isdisjoint(fault.nodes | mismatch.nodes)]
        self._repaired_by_level = {
            level: fault.removed_from(candidate) for level, candidate in self._repaired_by_level.items()
        }
        self._open = left
        return replace(fault, nodes=fault.nodes.union(*other_sites))

    def _left_without(self, fault: Fault, samples: Sequence[Sample]) -> list[Mismatch]:
        """The highest candidate alone tells whether anything is left, unless a lower one showed what it did not."""
        candidates = [fault.removed_from(candidate) for candidate in self._repaired_by_level.values()]
        at_highest = [mismatch for mismatch in self._open if mismatch.level is candidates[-1].level]
        highest_shows_all = all(any(map(mismatch.resembles, at_highest)) for mismatch in self._open)
        if highest_shows_all and not mismatches_of(self._compare(candidates[-1:], samples)):
            return []
        return mismatches_of(self._compare(candidates, samples))

    def _record(self, fault: Fault) -> None:
        """Add a fault to the list, or merge it into the earlier one that it belongs to."""
        for place, old in enumerate(self._faults):
            if self._belongs_to(old, fault):
                more_culprits = fault.culprits if fault.can_switch_off else ()
                culprits = tuple(dict.fromkeys(old.culprits + more_culprits))
                self._faults[place] = replace(old, culprits=culprits, nodes=old.nodes | fault.nodes)
                return
        self._faults.append(fault)

    def _belongs_to(self, old: Fault, new: Fault) -> bool:
        """Whether a fault has the culprits of an earlier one, or shows at its nodes only once that is switched off."""
        if (old.is_error, old.setting) != (new.is_error, new.setting):
            return False
        if old.provider != new.provider or old.nodes_for_cpu or new.nodes_for_cpu:
            return False
        if old.culprits == new.culprits:
            return True
        as_given = Oracle(self._comparison.against(self._given_by_level[new.mismatch.level]), new.mismatch)
        return not old.nodes.isdisjoint(new.nodes) and not as_given.shows(new.case)

    def _give_up(self, unexplained: Sequence[Mismatch]) -> None:
        """What was seen is a fault even without an explanation."""
        if unexplained:
            mismatch = min(unexplained, key=_priority)
            logger.debug("left unexplained: %s", mismatch)
            case = Case.of(self._comparison.candidate.model, mismatch)
            is_error = self._policy.is_error(mismatch)
            self._faults.append(Fault(mismatch, case, mismatch.nodes, can_switch_off=False, is_error=is_error))


def _priority(mismatch: Mismatch) -> tuple[bool, int, float]:
    """Ordinary samples, low levels and large errors come first."""
    return mismatch.is_on_edge_sample, list(Level).index(mismatch.level), -min(mismatch.effect.size, GROSS)
