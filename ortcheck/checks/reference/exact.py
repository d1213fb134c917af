"""Finds where a file parts from its reference, if it is meant to give the same results."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from ortcheck.checks.reference import failing
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.checks.reference.replacement import with_reference_nodes
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.compare.mismatch import Mismatch
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import minimal
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten

logger = logging.getLogger(__name__)

_MAX_ROUNDS = 12
_CANCELLING = (2, 3, 4)  # regions in a row
_MAX_STRETCHES = 24
_MARGIN_ON_REST = 4  # times the error that is left with every wrong region replaced


@dataclass(frozen=True)
class Traced:
    """What came of following the differences to their sources."""

    divergences: list[Divergence] = field(default_factory=list)
    """One for each region."""
    repaired: Model | None = None
    """The converted model with those regions replaced, if it then agrees with the reference."""
    doubts: dict[Sample, str] = field(default_factory=dict)
    """The samples on which it cannot be told whether they agree, with the reason."""
    notes: list[str] = field(default_factory=list)


def trace(files: Files) -> Traced:
    """Find the regions that explain one sample, graft the reference's in, and look again."""
    divergences: list[Divergence] = []
    try:
        for _ in range(_MAX_ROUNDS):
            found, doubts = _next_divergences(files)
            if not found:
                return Traced(divergences, files.converted, doubts)
            if (
                divergences
                and found[0].mismatch.failure
                and found[0].mismatch.failure == divergences[-1].mismatch.failure
            ):
                break
            divergences += found
            if found[0].pairing is None:
                break
            files = files.on(
                with_reference_nodes(found[0].pairing, [end for divergence in found for end in divergence.ends])
            )
    except UncheckedError as error:
        if not divergences:
            raise
        return Traced(divergences, notes=[f"The search in the reference stopped early: {error}"])
    return Traced(divergences)


def first_on_edge_samples(files: Files) -> list[Divergence]:
    """For files that agree on the other samples. It is for a warning, so one round will do."""
    with contextlib.suppress(UncheckedError):
        return _next_divergences(files, on_edge_samples=True)[0]
    return []


def _next_divergences(files: Files, *, on_edge_samples: bool = False) -> tuple[list[Divergence], dict[Sample, str]]:
    """Return the wrong regions of the worst sample that has any, which share one pairing. Or else the doubts."""
    suspicions = files.by_outputs().mismatches
    if on_edge_samples:
        suspicions = [mismatch for mismatch in suspicions if mismatch.is_on_edge_sample]
    for mismatch in suspicions:
        if mismatch.failure:
            return [failing.locate(files, mismatch)], {}
    if not suspicions:
        return [], {}

    # The less a sample is spoilt, the more tensors pair by their values.
    errors = {mismatch.sample: mismatch.effect.size for mismatch in suspicions if mismatch.sample}
    pairing = Pairing.of_equals(*files.sides(min(files.samples, key=lambda sample: errors.get(sample, 0))))
    regions = _PairedRegions.of(files, pairing.with_guesses(files.converted.index.outputs))
    samples = sorted(errors, key=lambda sample: -errors[sample])
    doubts: dict[Sample, str] = {}
    while samples:
        judgement = regions.judge(samples)
        doubts |= judgement.doubts
        if not judgement.mismatches:
            break
        sample = judgement.mismatches[0].sample
        assert sample
        if found := _explain(regions, pairing, sample):
            return found, {}
        samples.remove(sample)
    return [], doubts


@dataclass(frozen=True)
class _Wrong:
    """The pairs that the judge upheld, and the wrong regions between them."""

    pairing: Pairing
    by_end: dict[str, Mismatch]

    @property
    def size(self) -> int:
        """The nodes in those regions, in both files."""
        models = self.pairing.aligned, self.pairing.converted.model
        return sum(len(self.pairing.nodes(model, self.by_end)) for model in models)


@dataclass(frozen=True)
class _PairedRegions:
    """Judges the regions between the paired tensors, as for an optimization level."""

    files: Files
    pairing: Pairing
    comparison: Comparison

    @classmethod
    def of(cls, files: Files, pairing: Pairing) -> "_PairedRegions":
        logger.debug("%d tensors are paired", len(pairing.pairs))
        variants = AsWritten(files.runtime, pairing.aligned), AsWritten(files.runtime, files.converted)
        return cls(files, pairing, Comparison(*variants, (), files.tolerance))

    def judge(self, samples: Sequence[Sample]) -> Judgement:
        return compare(self.comparison.with_samples(samples), stop_early=True)

    def wrong(self, sample: Sample) -> _Wrong:
        mismatches = self.judge([sample]).mismatches
        results = self.comparison.memo.results.get((self.pairing.aligned, self.files.converted, sample))
        if not (results and results.wrong):
            return _Wrong(self.pairing, {})
        dropped = self.pairing.pairs.keys() - results.regions.cuts - self.files.converted.index.inputs.keys()
        return _Wrong(self.pairing.without(dropped), {mismatch.tensor: mismatch for mismatch in mismatches})


def _explain(regions: _PairedRegions, equals: Pairing, sample: Sample) -> list[Divergence]:
    """The wrong regions that matter on a sample that the judge rejects. Empty if its outputs are right after all."""
    files = regions.files
    wrong = regions.wrong(sample)
    if not wrong.by_end:  # the guesses may have kept the regions from running
        wrong = _PairedRegions.of(files, equals).wrong(sample)
    if not wrong.by_end:
        return [Divergence(regions.judge([sample]).mismatches[0])]

    # After a faint fault, tensors pair as equal again, so its region is wide and has had no guesses yet.
    wrong = _narrower(files, sample, wrong, wrong.pairing.with_guesses(wrong.by_end, never=regions.pairing.pairs))
    # Where layers change their input but little, near values are a poor guide.
    wrong = _narrower(files, sample, wrong, wrong.pairing.with_guesses(wrong.by_end, by_values=False))

    ends = list(wrong.by_end)
    with contextlib.suppress(UncheckedError):  # nodes that cannot be grafted are wrong all the same
        ends = _needed(files.with_samples([sample]), wrong.pairing, ends)
    return [Divergence(wrong.by_end[end], wrong.pairing, [end]) for end in ends]


def _narrower(files: Files, sample: Sample, known: _Wrong, finer: Pairing) -> _Wrong:
    """What a finer pairing shows, if that blames fewer nodes."""
    if finer.pairs == known.pairing.pairs:
        return known
    found = _PairedRegions.of(files, finer).wrong(sample)
    return found if 0 < found.size < known.size else known


def _needed(files: Files, pairing: Pairing, ends: list[str]) -> list[str]:
    """The fewest regions that bring the outputs as near as all of them do.

    The others differ to no effect, as scores do that are shifted before a Softmax, or come from a wrong guess.
    """

    def judgement_with(replacements: Collection[str]) -> Judgement:
        return files.on(with_reference_nodes(pairing, replacements)).by_outputs()

    rest = judgement_with(ends).worst_output_error()
    if rest > VISIBLE and not files.tolerance:
        return ends

    def is_enough(replacements: Collection[str]) -> bool:
        judgement = judgement_with(replacements)
        is_as_near = not files.tolerance and judgement.worst_output_error() <= _MARGIN_ON_REST * rest
        return is_as_near or not judgement.mismatches

    if is_enough([]):
        return []
    if not is_enough(ends):
        return ends
    if is_enough(ends[:1]):
        return ends[:1]
    return _without_cancelling(minimal(ends, is_enough), is_enough)


def _without_cancelling(ends: list[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """One layer may permute channels, and the next put them back. Such regions can only be dropped together."""
    stretches = [ends[start : start + size] for size in _CANCELLING for start in range(len(ends) - size + 1)]
    for stretch in stretches[:_MAX_STRETCHES]:
        rest = [end for end in ends if end not in stretch]
        if len(rest) == len(ends) - len(stretch) and is_enough(rest):
            ends = rest
    return ends
