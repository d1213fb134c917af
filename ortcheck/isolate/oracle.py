"""The question that every search asks: does this model still go wrong in the same way?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import VISIBLE, compare_outputs
from ortcheck.compare.mismatch import Mismatch
from ortcheck.isolate.case import Case
from ortcheck.results import Kind
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Values
from ortcheck.variants.variant import Variant

_MIN_WAIT_FOR_A_HANG = 3  # seconds


@dataclass(frozen=True)
class Oracle:
    """Asks a comparison again of other cases, or with steps left out, and looks for one mismatch in the answer."""

    comparison: Comparison
    mismatch: Mismatch

    @property
    def runtime(self) -> Runtime:
        """For trials that are no comparison, such as probes."""
        return self.comparison.runtime

    @property
    def candidate(self) -> Variant:
        """What goes wrong."""
        return self.comparison.candidate

    def against(self, candidate: Variant) -> "Oracle":
        """The same mismatch, sought under another candidate."""
        return replace(self, comparison=self.comparison.against(candidate))

    def comparison_for(self, case: Case, without: Iterable[str] = ()) -> Comparison:
        """The comparison as it is asked of a case."""
        comparison = self.comparison.against(self.candidate.without(without)).on(case.model).with_samples(case.samples)
        if self.mismatch.nodes:  # the user's tolerance is for the whole model's outputs, not for those of a piece
            comparison = replace(comparison, tolerance=None)
        if self.mismatch.kind is Kind.HANG:  # a search meets its hang many times, on a far smaller model
            limit = self.runtime.timeout
            comparison = replace(comparison, timeout=min(limit, max(limit / 10, _MIN_WAIT_FOR_A_HANG)))
        return comparison

    def run(self, case: Case, without: Iterable[str] = ()) -> Outcome:
        """The candidate's run of a case."""
        return self.comparison_for(case, without).run_candidate()

    def run_baseline(self, case: Case) -> Outcome:
        """The reference's run of a case."""
        return self.comparison_for(case).run_baseline()

    def is_valid(self, case: Case) -> bool:
        """Whether the reference runs it. A case that fails there shows nothing."""
        return _first_failure(self.run_baseline(case)) is None

    def mismatches(self, case: Case, without: Iterable[str] = ()) -> list[Mismatch]:
        """All that a case has, like ours or not."""
        return compare(self.comparison_for(case, without)).mismatches

    def shows(self, case: Case, without: Iterable[str] = ()) -> bool:
        """Whether the case has our mismatch."""
        failure = _first_failure(self.run(case, without))
        if self.mismatch.failure:
            is_same = failure is not None and failure.signature == self.mismatch.failure.signature
            return is_same and self.is_valid(case)
        if failure or not self.is_valid(case):
            return False
        return any(map(self.mismatch.resembles, self.mismatches(case, without)))

    def output_error(self, case: Case) -> float:
        """How far the candidate's outputs are from the reference's. Far cheaper than `shows`, which judges regions."""
        if self.mismatch.failure:
            return math.inf if self.shows(case) else 0
        outcomes = self.runtime.map(lambda run: run(case), [self.run_baseline, self.run])
        want, got = (outcome.outputs(case.samples[0]) for outcome in outcomes)
        return self._distance(want, got)

    def depends_on(self, culprits: Sequence[str], case: Case, least_error: float) -> bool:
        """Whether leaving out the culprits ends the failure, or moves the outputs by more than `least_error`."""
        if self.mismatch.failure:
            return not self.shows(case, culprits)
        with_them = self.run(case).outputs(case.samples[0])
        without_them = self.run(case, culprits).outputs(case.samples[0])
        return self._distance(without_them, with_them) > least_error

    def _distance(self, want: Values | None, got: Values | None) -> float:
        if want is None or got is None:
            return 0
        differences = compare_outputs(want, got).values()
        if any(difference.size == math.inf for difference in differences):
            return math.inf
        # A fault that any simple comparison sees must stay so in its reproducer, and not slip behind a huge value.
        if self.mismatch.effect.overall > VISIBLE:
            return max((difference.overall for difference in differences), default=0)
        return max((difference.peak for difference in differences), default=0)


def _first_failure(outcome: Outcome) -> Failure | None:
    failures = (result for result in outcome.runs.values() if isinstance(result, Failure))
    return outcome.failure or next(failures, None)
