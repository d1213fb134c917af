"""Find all faults of a model across optimization levels.

One fault can hide another, so the search works in rounds: compare with the baseline, isolate one mismatch, disable its
culprits, and compare again, until no mismatch is left.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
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
from ortcheck.isolate.severity import Policy, isolate_with_severity
from ortcheck.progress import Progress, silent
from ortcheck.results import Level, Origin, Stage
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

logger = logging.getLogger(__name__)

# Bounds the run time, since each fault takes many trials. If mismatches remain, one is reported without a cause.
_MAX_FAULTS_ISOLATED = 12


@dataclass(frozen=True)
class Search:
    """The result of `find_faults`: the faults, the comparisons behind them, and what was left undecided."""

    judgements: list[Judgement]
    """The comparison result for each candidate before any step was disabled, lowest level first."""
    policy: Policy
    faults: list[Fault]
    mismatches: list[Mismatch]
    """The mismatches in `judgements`, except where the baseline's own results vary between runs."""
    harmless: list[Mismatch]
    """The mismatches in graph regions that turned out not to change any output."""
    inconclusive: dict[Sample, str]
    """The samples on which some comparison was inconclusive, each with the reason."""
    skipped: list[Sample]
    """The samples that were not compared because the search stopped early. Edge-case samples are not listed."""
    interruption: str | None
    """The error that stopped the search early, or None if there was none."""
    excused: Sequence[Fault] = ()
    """The differences in which the baseline is, or may be, the wrong side. A repair must not target them."""

    @property
    def comparison(self) -> Comparison:
        """The comparison for the candidate with the highest optimization level."""
        return self.judgements[-1].comparison

    @property
    def candidates(self) -> list[Variant]:
        """The candidates that were compared, lowest optimization level first."""
        return [judgement.comparison.candidate for judgement in self.judgements]

    @property
    def model(self) -> Model:
        """The model that the candidates run."""
        return self.comparison.candidate.model

    @property
    def unoptimized(self) -> Model:
        """The unoptimized graph against which fusions are counted.

        A non-CPU execution provider changes the graph even with optimization disabled, so its own unoptimized graph is
        used if there is one.
        """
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
        """Whether the faults found so far settle the verdict, even if the search is incomplete."""
        return self.policy.decides(self.faults)

    @property
    def tolerated(self) -> list[Fault]:
        """The deliberate accuracy-for-speed trade-offs that are only warnings.

        They are switched off while a fix is verified, so that they cannot hide another fault.
        """
        return [fault for fault in self.faults if fault.is_trade_off and not fault.is_error]

    def candidate_at(self, level: Level) -> Variant:
        """Return the candidate with this optimization level, for example the level of a fault's mismatch."""
        return next(candidate for candidate in self.candidates if candidate.level is level)

    def repaired(self, variant: V) -> V:
        """Return a copy of the variant configured to avoid the errors and the tolerated trade-offs that were found."""
        return without_faults(variant, [*self.tolerated, *self.errors])

    def why_incomplete(self) -> str | None:
        """Return why the search may have missed a fault on the samples that it compared, or None if it cannot have.

        This may run more trials.
        """
        return self.interruption or next(filter(None, map(why_untested, self.judgements)), None)


def without_faults(variant: V, faults: Iterable[Fault]) -> V:
    """Return a copy of the variant configured to avoid each of the faults, as `Fault.removed_from` does."""
    for fault in faults:
        variant = fault.removed_from(variant)
    return variant


def find_faults(
    comparisons: Sequence[Comparison],
    policy: Policy,
    progress: Progress = silent,
    inconclusive: Mapping[Sample, str] | None = None,
) -> Search:
    """Run the comparisons, trace each mismatch to its cause, and return the faults as a `Search`.

    The comparisons must differ only in the candidate's optimization level, lowest first. `progress` receives status
    messages. `inconclusive` holds the samples already known to be inconclusive, each with the reason.
    """
    return _Searcher(comparisons, policy, progress, dict(inconclusive or {})).run()


class _Searcher:
    """The mutable state of one call to `find_faults`."""

    def __init__(
        self, comparisons: Sequence[Comparison], policy: Policy, progress: Progress, inconclusive: dict[Sample, str]
    ) -> None:
        self._policy = policy
        self._progress = progress
        self._doubts = inconclusive
        self._comparison = comparisons[-1]
        self._given_by_level = {comparison.candidate.level: comparison.candidate for comparison in comparisons}
        self._repaired_by_level = self._given_by_level
        """The candidates, configured to avoid the faults found so far."""
        self._unrepeatable: list[Mismatch] = []
        """The mismatches at which the baseline's own results vary between runs."""
        self._open: list[Mismatch] = []
        """The mismatches of the current candidates that are not explained yet."""
        self._unavoidable: list[Mismatch] = []
        self._harmless: list[Mismatch] = []
        self._faults: list[Fault] = []
        self._isolated = 0
        self._skipped: list[Sample] = []
        """The samples not compared yet, because a comparison stopped early at a clear mismatch."""
        self._interruption: str | None = None

    def run(self) -> Search:
        """Explain mismatches one at a time until none is left or the search must stop, and return the result."""
        judgements = self._compare(self._given_by_level.values(), self._comparison.samples)
        self._open = first_mismatches = mismatches_of(judgements)
        while True:
            self._open = [mismatch for mismatch in self._open if not self._is_explained(mismatch)]
            if self._interruption or self._isolated == _MAX_FAULTS_ISOLATED:
                break
            if self._open:
                self._explain(min(self._open, key=_priority))
            elif self._skipped and not self._is_decided:
                skipped = self._skipped
                self._open = mismatches_of(self._compare(self._repaired_by_level.values(), skipped))
                if self._skipped == skipped and all(map(self._is_explained, self._open)):
                    self._open = []
                    break  # a candidate that cannot load skips every sample again
            else:
                break
        self._give_up(self._open)
        return Search(
            judgements,
            self._policy,
            self._faults,
            [mismatch for mismatch in first_mismatches if mismatch not in self._unrepeatable],
            self._harmless,
            self._doubts,
            self._skipped,
            self._interruption,
        )

    @property
    def _is_decided(self) -> bool:
        """Whether the faults found so far settle the verdict, so that no further sample can change it."""
        return self._policy.decides(self._faults)

    def _compare(self, candidates: Iterable[Variant], samples: Sequence[Sample]) -> list[Judgement]:
        """Compare each candidate with the baseline, and record the inconclusive and the skipped samples."""
        judgements = compare_all(self._comparison.with_samples(samples).against_each(candidates), stop_early=True)
        skipped: set[Sample] = set()
        for judgement in judgements:
            self._doubts |= judgement.inconclusive
            skipped.update(judgement.skipped)
        self._skipped = [sample for sample in self._skipped if sample not in samples]
        self._skipped += [sample for sample in samples if sample in skipped and sample.origin is not Origin.EDGE]
        return judgements

    def _is_explained(self, mismatch: Mismatch) -> bool:
        """Return True if the mismatch resembles one that was already found harmless or unavoidable.

        A result from an edge-case sample does not carry over to an ordinary sample.
        """

        def covering(settled: list[Mismatch]) -> list[Mismatch]:
            return [old for old in settled if mismatch.is_on_edge_sample or not old.is_on_edge_sample]

        return mismatch.is_excused_by(covering(self._harmless)) or any(
            map(mismatch.resembles, covering(self._unavoidable))
        )

    def _explain(self, mismatch: Mismatch) -> None:
        """Isolate one mismatch, record its fault, and reconfigure the candidates to avoid that fault if possible."""
        candidate = self._repaired_by_level[mismatch.level]
        highest = self._repaired_by_level[self._comparison.candidate.level]
        where = candidate.level if candidate.stage is Stage.SESSION else candidate.stage
        self._progress(f"finding the cause of a mismatch ({where})")
        try:
            fault = isolate_with_severity(
                self._comparison.against(candidate), mismatch, highest, self._policy, self._progress
            )
        except UnrepeatableBaselineError as error:
            self._mark_inconclusive(mismatch, str(error))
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
            self._open = []  # most open mismatches are this same fault, so do not report them separately

    def _at_all_its_sites(self, fault: Fault) -> Fault:
        """Extend an execution provider's fault to every open mismatch that involves the same operator types.

        One wrong kernel is then reported once, however many nodes use it.
        """
        model, mismatch = self._comparison.candidate.model, fault.mismatch
        operators = tags.operators(model.proto, mismatch.nodes)
        alike = []
        for other in self._open:
            is_comparable = other.level == mismatch.level and other.is_on_edge_sample == mismatch.is_on_edge_sample
            if other.nodes and is_comparable and tags.operators(model.proto, other.nodes) == operators:
                alike.append(other)
        self._unavoidable += alike
        other_sites = [other.nodes for other in alike if other.nodes.isdisjoint(fault.nodes)]
        nodes = fault.nodes.union(*other_sites)
        return replace(fault, nodes=nodes, nodes_for_cpu=tags.labels(model.proto, nodes))

    def _mark_inconclusive(self, mismatch: Mismatch, reason: str) -> None:
        """Drop this mismatch and similar ones, and mark their samples inconclusive unless the error is negligible.

        This is for mismatches at which the baseline's own results vary between runs.
        """
        alike = []
        for other in self._open:
            if other.resembles(mismatch) and bool(other.nodes) == bool(mismatch.nodes):
                alike.append(other)
        for other in alike:
            if other.sample and other.effect.size > NEGLIGIBLE:
                self._doubts[other.sample] = reason
        self._unrepeatable += alike
        self._open = [other for other in self._open if other not in alike]

    def _switch_off(self, fault: Fault) -> Fault:
        """Reconfigure the candidates to avoid the fault, compare again, and return the updated fault.

        Other mismatches that disappear too were the same fault at other places, so their nodes are added to the fault.
        """
        mismatch = fault.mismatch
        samples = self._comparison.samples
        if mismatch.is_on_edge_sample:
            # Edge-case samples are handled last, so the samples that already agree need not run again.
            mismatching = {other.sample for other in self._open}
            samples = [sample for sample in samples if sample in mismatching]

        left = self._left_without(fault, samples)
        if not fault.setting and any(map(mismatch.recurs_as, left)):
            # Disabling the culprits repaired the reproducer but not the whole model, so blame again on the whole model.
            candidate = self._repaired_by_level[mismatch.level]
            oracle = Oracle(self._comparison.against(candidate), mismatch)
            if culprits := blame(oracle, Case.of(candidate.model, mismatch)):
                fault = replace(fault, culprits=tuple(culprits))
                left = self._left_without(fault, samples)

        other_sites = []
        for old in self._open:
            is_gone = old.level is mismatch.level and not any(map(old.resembles, left))
            if is_gone and old.nodes.isdisjoint(fault.nodes | mismatch.nodes):
                other_sites.append(old.nodes)
        self._repaired_by_level = {
            level: fault.removed_from(candidate) for level, candidate in self._repaired_by_level.items()
        }
        self._open = left
        return replace(fault, nodes=fault.nodes.union(*other_sites))

    def _left_without(self, fault: Fault, samples: Sequence[Sample]) -> list[Mismatch]:
        """Return the mismatches that remain when the candidates are configured to avoid this fault.

        To save trials, the lower levels are skipped if the highest level showed every open mismatch and is now correct.
        """
        candidates = [fault.removed_from(candidate) for candidate in self._repaired_by_level.values()]
        at_highest = [mismatch for mismatch in self._open if mismatch.level is candidates[-1].level]
        highest_shows_all = all(any(map(mismatch.resembles, at_highest)) for mismatch in self._open)
        if highest_shows_all and not mismatches_of(self._compare(candidates[-1:], samples)):
            return []
        return mismatches_of(self._compare(candidates, samples))

    def _record(self, fault: Fault) -> None:
        """Add a fault to the list, or merge it into an earlier fault that has the same cause."""
        for place, old in enumerate(self._faults):
            if self._belongs_to(old, fault):
                more_culprits = fault.culprits if fault.can_switch_off else ()
                culprits = tuple(dict.fromkeys(old.culprits + more_culprits))
                self._faults[place] = replace(old, culprits=culprits, nodes=old.nodes | fault.nodes)
                return
        self._faults.append(fault)

    def _belongs_to(self, old: Fault, new: Fault) -> bool:
        """Return True if the fault `new` should be merged into the earlier fault `old`.

        That is so if both have the same culprits, or if `new` is at the same nodes and does not occur with the original
        candidate, so that it appeared only once `old` was avoided.
        """
        if (old.is_error, old.setting) != (new.is_error, new.setting):
            return False
        if old.provider != new.provider or old.nodes_for_cpu or new.nodes_for_cpu:
            return False
        if old.culprits == new.culprits:
            return True
        as_given = Oracle(self._comparison.against(self._given_by_level[new.mismatch.level]), new.mismatch)
        return not old.nodes.isdisjoint(new.nodes) and not as_given.shows(new.case)

    def _give_up(self, unexplained: Sequence[Mismatch]) -> None:
        """Record the highest-priority unexplained mismatch, if any, as a fault with no known cause."""
        if unexplained:
            mismatch = min(unexplained, key=_priority)
            logger.debug("left unexplained: %s", mismatch)
            case = Case.of(self._comparison.candidate.model, mismatch)
            is_error = self._policy.is_error(mismatch)
            self._faults.append(Fault(mismatch, case, mismatch.nodes, can_switch_off=False, is_error=is_error))


def _priority(mismatch: Mismatch) -> tuple[bool, int, float]:
    """Return a sort key that puts ordinary samples first, then lower optimization levels, then larger errors."""
    return mismatch.is_on_edge_sample, list(Level).index(mismatch.level), -min(mismatch.effect.size, GROSS)
