"""Locates the regions where a model diverges from a reference that should give the same results.

Tensors that mean the same in both files are paired. A region is the set of nodes that compute one paired tensor, its
"end", from earlier paired tensors. Each region is compared with the reference's, allowing for rounding noise. A wrong
region is reported only if it must be replaced for the outputs to be correct.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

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

_MAX_ROUNDS = 12  # bounds the time spent on a model with many separate faults
_CANCELLING_RUN_LENGTHS = (2, 3, 4)  # how many consecutive regions are tested for differences that cancel
_MAX_CANCELLING_RUNS = 24  # each test runs the model
# Replacing some regions is as good as replacing all of them if it leaves at most this many times as much error.
_MARGIN_ON_REMAINING_ERROR = 4


@dataclass(frozen=True)
class Traced:
    """The result of tracing mismatched outputs back to the regions that cause them."""

    divergences: list[Divergence] = field(default_factory=list)
    """One entry for each wrong region."""
    repaired: Model | None = None
    """The converted model with the wrong regions replaced, or None if that did not make it match the reference."""
    inconclusive: dict[Sample, str] = field(default_factory=dict)
    """The samples on which the comparison is inconclusive, with the reason for each."""
    notes: list[str] = field(default_factory=list)


def trace(files: Files) -> Traced:
    """Find all regions in which the converted model diverges from the reference, and build the repaired model.

    Each round finds the regions that explain one sample, replaces them with the reference's nodes, and compares again.
    """
    divergences: list[Divergence] = []
    try:
        for _ in range(_MAX_ROUNDS):
            found, inconclusive = _next_divergences(files)
            if not found:
                return Traced(divergences, files.converted, inconclusive)
            failure = found[0].mismatch.failure
            if divergences and failure and failure == divergences[-1].mismatch.failure:
                break  # replacing the last region did not help
            divergences += found
            if found[0].pairing is None:
                break
            ends = list(chain.from_iterable(divergence.ends for divergence in found))
            files = files.on(with_reference_nodes(found[0].pairing, ends))
    except UncheckedError as error:
        if not divergences:
            raise
        return Traced(divergences, notes=[f"The comparison with the reference stopped early: {error}"])
    return Traced(divergences)


def first_on_edge_samples(files: Files) -> list[Divergence]:
    """Return the regions that make one edge-case sample wrong, for files that agree on all other samples.

    The result is only used for a warning, so further regions are not searched for. It is empty if the search fails.
    """
    with contextlib.suppress(UncheckedError):
        return _next_divergences(files, on_edge_samples=True)[0]
    return []


def _next_divergences(files: Files, *, on_edge_samples: bool = False) -> tuple[list[Divergence], dict[Sample, str]]:
    """Find the wrong regions of the worst sample that has any.

    Return those regions, which share one pairing, and an empty dict. If there are none, return an empty list and the
    inconclusive samples with their reasons.
    """
    suspicions = files.by_outputs().mismatches
    if on_edge_samples:
        suspicions = [mismatch for mismatch in suspicions if mismatch.is_on_edge_sample]
    for mismatch in suspicions:
        if mismatch.failure:
            return [failing.locate(files, mismatch)], {}
    if not suspicions:
        return [], {}

    # Pair the tensors on the sample with the smallest error, where most of them still have equal values.
    errors = {mismatch.sample: mismatch.effect.size for mismatch in suspicions if mismatch.sample}
    best_sample = min(files.samples, key=lambda sample: errors.get(sample, 0))
    pairing = Pairing.of_equals(*files.sides(best_sample))
    regions = _PairedRegions.of(files, pairing.with_guesses(files.converted.index.outputs))
    samples = sorted(errors, key=lambda sample: -errors[sample])
    inconclusive: dict[Sample, str] = {}
    while samples:
        judgement = regions.judge(samples)
        inconclusive |= judgement.inconclusive
        if not judgement.mismatches:
            break
        sample = judgement.mismatches[0].sample
        assert sample
        if found := _explain(regions, pairing, sample):
            return found, {}
        samples.remove(sample)
    return [], inconclusive


@dataclass(frozen=True)
class _WrongRegions:
    """The wrong regions on one sample, by end tensor, and the tensor pairs that the region comparison confirmed."""

    pairing: Pairing
    by_end: dict[str, Mismatch]

    @property
    def size(self) -> int:
        """The number of nodes in the wrong regions, counted over both files."""
        models = self.pairing.aligned, self.pairing.converted.model
        return sum(len(self.pairing.nodes(model, self.by_end)) for model in models)


@dataclass(frozen=True)
class _PairedRegions:
    """A region-by-region comparison of the two files, made the same way as for an optimization level."""

    files: Files
    pairing: Pairing
    comparison: Comparison

    @classmethod
    def of(cls, files: Files, pairing: Pairing) -> "_PairedRegions":
        """Set up the comparison of the regions between the tensors that `pairing` pairs."""
        logger.debug("%d tensors are paired", len(pairing.pairs))
        variants = AsWritten(files.runtime, pairing.aligned), AsWritten(files.runtime, files.converted)
        return cls(files, pairing, Comparison(*variants, (), files.tolerance))

    def judge(self, samples: Sequence[Sample]) -> Judgement:
        """Compare the regions on `samples`, stopping after the first sample with a visible mismatch."""
        return compare(self.comparison.with_samples(samples), stop_early=True)

    def wrong(self, sample: Sample) -> _WrongRegions:
        """Return the regions that are wrong on `sample`, and the pairing without the guesses that proved false."""
        mismatches = self.judge([sample]).mismatches
        results = self.comparison.memo.results.get((self.pairing.aligned, self.files.converted, sample))
        if not (results and results.wrong):
            return _WrongRegions(self.pairing, {})
        dropped = self.pairing.pairs.keys() - results.regions.cuts - self.files.converted.index.inputs.keys()
        return _WrongRegions(self.pairing.without(dropped), {mismatch.tensor: mismatch for mismatch in mismatches})


def _explain(regions: _PairedRegions, equals: Pairing, sample: Sample) -> list[Divergence]:
    """Return the wrong regions that affect the outputs on a sample that failed the region comparison.

    The list is empty if the outputs turn out to be correct. `equals` pairs only tensors with equal values, and is the
    fallback if the guessed pairs in `regions` locate nothing.
    """
    files = regions.files
    wrong = regions.wrong(sample)
    if not wrong.by_end:  # the guesses may have kept the regions from running
        wrong = _PairedRegions.of(files, equals).wrong(sample)
    if not wrong.by_end:
        return [Divergence(regions.judge([sample]).mismatches[0])]

    # After a small error, later tensors pair as equal again. The wrong region is then large, and no pairs have been
    # guessed inside it yet.
    wrong = _narrower(files, sample, wrong, wrong.pairing.with_guesses(wrong.by_end, never=regions.pairing.pairs))
    # Where layers barely change their input, similar values pair the wrong tensors. Try names and positions only.
    wrong = _narrower(files, sample, wrong, wrong.pairing.with_guesses(wrong.by_end, by_values=False))

    ends = list(wrong.by_end)
    with contextlib.suppress(UncheckedError):  # regions that cannot be replaced are still reported
        ends = _needed(files.with_samples([sample]), wrong.pairing, ends)
    return [Divergence(wrong.by_end[end], wrong.pairing, [end]) for end in ends]


def _narrower(files: Files, sample: Sample, known: _WrongRegions, finer: Pairing) -> _WrongRegions:
    """Return the wrong regions under the `finer` pairing if they have fewer nodes than `known`, or else `known`."""
    if finer.pairs == known.pairing.pairs:
        return known
    found = _PairedRegions.of(files, finer).wrong(sample)
    return found if 0 < found.size < known.size else known


def _needed(files: Files, pairing: Pairing, ends: list[str]) -> list[str]:
    """Return the fewest `ends` whose regions must be replaced to correct the outputs as well as replacing all does.

    The other regions come from a wrongly guessed pair, or differ without effect, like scores that are shifted before a
    Softmax.
    """

    def judgement_with(replacements: Collection[str]) -> Judgement:
        return files.on(with_reference_nodes(pairing, replacements)).by_outputs()

    remaining_error = judgement_with(ends).worst_output_error()
    if remaining_error > VISIBLE and not files.tolerance:
        return ends

    def is_enough(replacements: Collection[str]) -> bool:
        judgement = judgement_with(replacements)
        is_as_near = (
            not files.tolerance and judgement.worst_output_error() <= _MARGIN_ON_REMAINING_ERROR * remaining_error
        )
        return is_as_near or not judgement.mismatches

    if is_enough([]):
        return []
    if not is_enough(ends):
        return ends
    if is_enough(ends[:1]):
        return ends[:1]
    return _without_cancelling(minimal(ends, is_enough), is_enough)


def _without_cancelling(ends: list[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Return `ends` without any runs of consecutive regions whose differences cancel each other.

    One layer may permute channels and the next undo that, so these regions can only be dropped together. `is_enough`
    says whether replacing a list of regions corrects the outputs.
    """
    runs = []
    for length in _CANCELLING_RUN_LENGTHS:
        for start in range(len(ends) - length + 1):
            runs.append(ends[start : start + length])
    for run in runs[:_MAX_CANCELLING_RUNS]:
        rest = [end for end in ends if end not in run]
        # Skip a run that overlaps one that was dropped already.
        if len(rest) == len(ends) - len(run) and is_enough(rest):
            ends = rest
    return ends
