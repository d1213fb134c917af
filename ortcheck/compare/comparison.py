"""Defines a `Comparison` of two ways to run a model, and its result, a `Judgement`.

The baseline is the run that is taken as correct, normally the unoptimized model on the CPU. The candidate is the run
under test.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from ortcheck.compare import evidence
from ortcheck.compare.memo import Memo
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.compare.metrics.tolerance import Runs, Tolerance
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.variant import Variant


@dataclass(frozen=True, eq=False)
class Comparison:
    """A request to check that the candidate gives the same results as the baseline on some samples.

    Build related comparisons with the methods of this class, so that they share the cache of measurements.
    """

    baseline: Variant
    candidate: Variant
    samples: Sequence[Sample]
    """The input sets to compare on. A sample on which the baseline fails is ignored."""
    tolerance: Tolerance | None = None
    """A limit on the outputs' error. If None, each rewritten graph region is compared with its own rounding noise."""
    timeout: float | None = None
    """A time limit in seconds for running the candidate. If None, the runtime's own limit applies."""
    is_strict: bool = False
    """Whether float16 rounding that adds up on another provider is a mismatch on generated samples too."""
    memo: Memo = field(default_factory=Memo)

    @property
    def runtime(self) -> Runtime:
        """The runtime that runs the baseline, and any extra models that judging the comparison needs."""
        return self.baseline.runtime

    def against(self, candidate: Variant) -> "Comparison":
        """Return a copy of this comparison with a different candidate."""
        return replace(self, candidate=candidate)

    def against_each(self, candidates: Iterable[Variant]) -> list["Comparison"]:
        """Return a copy of this comparison for each candidate, to pass to `compare_all` or `find_faults`."""
        return [self.against(candidate) for candidate in candidates]

    def with_samples(self, samples: Iterable[Sample]) -> "Comparison":
        """Return a copy of this comparison that uses different samples."""
        return replace(self, samples=tuple(samples))

    def on(self, model: Model) -> "Comparison":
        """Return a copy in which baseline and candidate both run another model, such as a cut-down version."""
        return replace(self, baseline=self.baseline.on(model), candidate=self.candidate.on(model))

    def run_baseline(self) -> Outcome:
        """Run the baseline on the samples and return its outcome, without comparing anything."""
        return self.baseline.run(self.samples)

    def run_candidate(self) -> Outcome:
        """Run the candidate on the samples and return its outcome, without comparing anything."""
        return self.candidate.run(self.samples, self.timeout)


class Agreement(StrEnum):
    """The overall result of comparing a candidate with its baseline."""

    SAME = "same"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, eq=False)
class Judgement:
    """The result of a comparison, with the outcomes of the baseline and candidate runs that it is based on."""

    comparison: Comparison
    baseline: Outcome
    candidate: Outcome
    agreed: list[Sample]
    """The samples on which the candidate was found to be correct."""
    mismatches: list[Mismatch]
    """The wrong results and failures of the candidate, each with its location and size."""
    inconclusive: dict[Sample, str]
    """The samples whose result is inconclusive, each with the reason."""
    skipped: list[Sample]
    """The samples that were not judged, because the candidate does not load or the comparison stopped early."""
    measurements: list[Measurement]
    """The error of each rewritten graph region, on the first sample for which regions were measured."""
    is_by_outputs_alone: bool = False
    """Whether only outputs could be compared, because a graph was not saved or its regions did not run separately."""
    float16_rounding: Sequence[Mismatch] = ()
    """The differences beyond the limit that were accepted, as float16 rounding on a generated sample."""

    @property
    def agreement(self) -> Agreement:
        """The overall result across all samples. Any mismatch makes it `DIFFERENT`, even if others are inconclusive."""
        if self.mismatches:
            return Agreement.DIFFERENT
        doubt = evidence.why_inconclusive(self.inconclusive, self.baseline.accepted(self.comparison.samples))
        return Agreement.INCONCLUSIVE if doubt else Agreement.SAME

    @property
    def ordinary_outputs(self) -> Runs:
        """The outputs of baseline and candidate per sample, without failed, edge-case and inconclusive samples."""
        runs = {}
        for sample in self.comparison.samples:
            want, got = self.baseline.outputs(sample), self.candidate.outputs(sample)
            if want and got and sample.origin is not Origin.EDGE and sample not in self.inconclusive:
                runs[sample] = want, got
        return runs

    def outputs_beyond_tolerance(self) -> set[str]:
        """Return the outputs that exceed the tolerance in `ordinary_outputs`. Empty without a tolerance."""
        tolerance = self.comparison.tolerance
        if not tolerance:
            return set()
        return set[str]().union(*tolerance.rejected(self.ordinary_outputs).values())

    def worst_output_error(self) -> float:
        """Return the max error of any output on any sample, relative to that output's largest absolute value.

        The result is infinite if no sample ran on both sides, or if a shape, a type or an exactly compared element
        differs.
        """
        errors = []
        for sample in self.comparison.samples:
            want, got = self.baseline.outputs(sample), self.candidate.outputs(sample)
            if want and got:
                errors.append(worst_output(want, got)[1].size)
        return max(errors, default=math.inf)


def mismatches_of(judgements: Iterable[Judgement]) -> list[Mismatch]:
    """Return the mismatches of all the judgements as one list, in order."""
    return [mismatch for judgement in judgements for mismatch in judgement.mismatches]
