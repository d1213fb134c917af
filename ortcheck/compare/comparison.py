"""The one question, a `Comparison`, and its answer, a `Judgement`."""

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
    """Does the candidate give what the reference gives, on these samples?

    Derive a related comparison with the methods here: it then shares what has been measured.
    """

    baseline: Variant
    candidate: Variant
    samples: Sequence[Sample]
    """Those that the reference does not accept are passed over."""
    tolerance: Tolerance | None = None
    """With one, outputs decide. Without, each rewritten region is held against its own noise."""
    timeout: float | None = None
    """For the candidate's trials, in place of the runtime's."""
    memo: Memo = field(default_factory=Memo)

    @property
    def runtime(self) -> Runtime:
        """The one that runs the reference, and the judge's own trials."""
        return self.baseline.runtime

    def against(self, candidate: Variant) -> "Comparison":
        """With another candidate."""
        return replace(self, candidate=candidate)

    def against_each(self, candidates: Iterable[Variant]) -> list["Comparison"]:
        """One for each candidate, as `compare_all` and `find_faults` take them."""
        return [self.against(candidate) for candidate in candidates]

    def with_samples(self, samples: Iterable[Sample]) -> "Comparison":
        """On other samples."""
        return replace(self, samples=tuple(samples))

    def on(self, model: Model) -> "Comparison":
        """The same question about another model, such as a piece of this one."""
        return replace(self, baseline=self.baseline.on(model), candidate=self.candidate.on(model))

    def run_baseline(self) -> Outcome:
        """The reference's run alone, with nothing judged."""
        return self.baseline.run(self.samples)

    def run_candidate(self) -> Outcome:
        """The candidate's run alone, with nothing judged."""
        return self.candidate.run(self.samples, self.timeout)


class Agreement(StrEnum):
    """How a candidate stands to its reference."""

    SAME = "same"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, eq=False)
class Judgement:
    """The answer to a comparison, with the two runs that it rests on."""

    comparison: Comparison
    baseline: Outcome
    candidate: Outcome
    agreed: list[Sample]
    """The samples that were judged, and found right."""
    mismatches: list[Mismatch]
    """Where and by how much they differ."""
    doubts: dict[Sample, str]
    """The samples that are neither right nor wrong, each with the reason."""
    skipped: list[Sample]
    """The samples that were not judged, as the candidate does not load or the judge stopped early."""
    measurements: list[Measurement]
    """Of each rewritten region, on the first sample whose regions were judged."""
    is_by_outputs_alone: bool = False
    """Whether regions were wanted, and a graph could not be saved or its regions could not be run apart."""

    @property
    def agreement(self) -> Agreement:
        """Sum up the samples. A mismatch outweighs any doubt."""
        if self.mismatches:
            return Agreement.DIFFERENT
        doubt = evidence.decisive_doubt(self.doubts, self.baseline.accepted(self.comparison.samples))
        return Agreement.INCONCLUSIVE if doubt else Agreement.SAME

    @property
    def usual_runs(self) -> Runs:
        """The outputs of both variants, on the samples that both ran and that are neither edge samples nor in doubt."""
        runs = {}
        for sample in self.comparison.samples:
            want, got = self.baseline.outputs(sample), self.candidate.outputs(sample)
            if want and got and sample.origin is not Origin.EDGE and sample not in self.doubts:
                runs[sample] = want, got
        return runs

    def outputs_beyond_tolerance(self) -> set[str]:
        """Return the outputs that the comparison's tolerance rejects on any of `usual_runs`."""
        tolerance = self.comparison.tolerance
        return set[str]().union(*tolerance.rejected(self.usual_runs).values()) if tolerance else set()

    def worst_output_error(self) -> float:
        """As a share of that output's peak, over the samples that both variants ran. Infinite if there is none."""
        errors = []
        for sample in self.comparison.samples:
            want, got = self.baseline.outputs(sample), self.candidate.outputs(sample)
            if want and got:
                errors.append(worst_output(want, got)[1].size)
        return max(errors, default=math.inf)


def mismatches_of(judgements: Iterable[Judgement]) -> list[Mismatch]:
    """Those of several candidates, in order."""
    return [mismatch for judgement in judgements for mismatch in judgement.mismatches]
