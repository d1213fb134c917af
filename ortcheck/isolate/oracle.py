"""Test whether a smaller model, or a candidate with steps disabled, still shows a given mismatch.

Locating, blaming and reducing are all searches over this one test.
"""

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

_MIN_WAIT_FOR_A_HANG = 3  # seconds; with a shorter timeout, a slow run could be mistaken for a hang


@dataclass(frozen=True)
class Oracle:
    """A comparison and one of its mismatches, with methods that test whether other cases show that mismatch."""

    comparison: Comparison
    mismatch: Mismatch

    @property
    def runtime(self) -> Runtime:
        """The baseline's runtime, for trials outside the comparison, such as reading intermediate tensors."""
        return self.comparison.runtime

    @property
    def candidate(self) -> Variant:
        """The way of running the model that showed the mismatch."""
        return self.comparison.candidate

    def against(self, candidate: Variant) -> "Oracle":
        """Return an oracle that looks for the same mismatch with a different candidate."""
        return replace(self, comparison=self.comparison.against(candidate))

    def comparison_for(self, case: Case, without: Iterable[str] = ()) -> Comparison:
        """Build the comparison for a case's model and sample, with the steps in `without` disabled."""
        comparison = self.comparison.against(self.candidate.without(without)).on(case.model).with_samples(case.samples)
        if self.mismatch.nodes:  # the user's tolerance is for the whole model's outputs, not for those of a piece
            comparison = replace(comparison, tolerance=None)
        if self.mismatch.kind is Kind.HANG:
            # Shorten the timeout: a search hits the hang many times, and mostly on much smaller models.
            limit = self.runtime.timeout
            comparison = replace(comparison, timeout=min(limit, max(limit / 10, _MIN_WAIT_FOR_A_HANG)))
        return comparison

    def run(self, case: Case, without: Iterable[str] = ()) -> Outcome:
        """Run the candidate on a case, with the steps in `without` disabled, and return the outcome."""
        return self.comparison_for(case, without).run_candidate()

    def run_baseline(self, case: Case) -> Outcome:
        """Run the baseline on a case and return the outcome."""
        return self.comparison_for(case).run_baseline()

    def is_valid(self, case: Case) -> bool:
        """Return True if the baseline runs the case. A case that fails there says nothing about the candidate."""
        return _first_failure(self.run_baseline(case)) is None

    def mismatches(self, case: Case, without: Iterable[str] = ()) -> list[Mismatch]:
        """Return every mismatch on a case with the steps in `without` disabled, not only the one being isolated."""
        return compare(self.comparison_for(case, without)).mismatches

    def shows(self, case: Case, without: Iterable[str] = ()) -> bool:
        """Return True if the case reproduces this oracle's mismatch with the steps in `without` disabled."""
        failure = _first_failure(self.run(case, without))
        if self.mismatch.failure:
            is_same = failure is not None and failure.signature == self.mismatch.failure.signature
            return is_same and self.is_valid(case)
        if failure or not self.is_valid(case):
            return False
        return any(map(self.mismatch.resembles, self.mismatches(case, without)))

    def output_error(self, case: Case) -> float:
        """Return the largest relative error between the candidate's and the baseline's outputs on a case.

        This is much cheaper than `shows`, which compares graph regions. If the mismatch is a failure, the result is
        infinity when the failure reproduces and 0 otherwise.
        """
        if self.mismatch.failure:
            return math.inf if self.shows(case) else 0
        outcomes = self.runtime.map(lambda run: run(case), [self.run_baseline, self.run])
        want, got = (outcome.outputs(case.samples[0]) for outcome in outcomes)
        return self._distance(want, got)

    def depends_on(self, culprits: Sequence[str], case: Case, least_error: float) -> bool:
        """Return True if disabling the culprits removes the failure, or changes the outputs by over `least_error`."""
        if self.mismatch.failure:
            return not self.shows(case, culprits)
        with_them = self.run(case).outputs(case.samples[0])
        without_them = self.run(case, culprits).outputs(case.samples[0])
        return self._distance(without_them, with_them) > least_error

    def _distance(self, want: Values | None, got: Values | None) -> float:
        """Return the largest relative error between two sets of outputs, or 0 if either run failed."""
        if want is None or got is None:
            return 0
        differences = compare_outputs(want, got).values()
        if any(difference.size == math.inf for difference in differences):
            return math.inf
        # If a plain comparison could see the original error, measure against the largest value, as that comparison
        # would. Otherwise a reproducer could be accepted in which one huge value hides the error.
        if self.mismatch.effect.overall > VISIBLE:
            return max((difference.overall for difference in differences), default=0)
        return max((difference.peak for difference in differences), default=0)


def _first_failure(outcome: Outcome) -> Failure | None:
    """Return the outcome's load failure, or else its first run failure, or None if nothing failed."""
    failures = (result for result in outcome.runs.values() if isinstance(result, Failure))
    return outcome.failure or next(failures, None)
