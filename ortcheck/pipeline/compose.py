"""Combines the checks' remedies into one fix.

A remedy is applied, and the checks run on the result, which is called a draft. If they find another error, that error's
remedy is applied on top, until a draft passes or no remedy is left.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Remedy
from ortcheck.errors import UncheckedError
from ortcheck.pipeline.proof import Draft, Proof, apply, prove, remaining_problems

_MAX_DRAFTS = 8  # bounds the time spent on one fix, as the checks run again on every draft


def edits_model(remedy: Remedy) -> bool:
    """Return True if the remedy is an edited model."""
    return remedy.model is not None


def sets_options(remedy: Remedy) -> bool:
    """Return True if the remedy is a set of session options."""
    return remedy.options is not None


@dataclass
class Composer:
    """A depth-first search for a sequence of remedies that passes verification."""

    original: Draft
    accepts: Callable[[Remedy], bool]
    """The filter that selects which remedies may be used."""
    drafts: list[Draft] = field(default_factory=list)
    failed: list[Proof] = field(default_factory=list)
    """The verifications that rejected a draft."""
    rejection_reasons: list[str] = field(default_factory=list)
    """The reason why each failed attempt was rejected, in order."""

    def compose(self) -> Proof | None:
        """Try the remedies for the original's errors. Return the first successful verification, or None."""
        return self._try_remedies(self.original)

    def compose_from(self, remedy: Remedy) -> Proof | None:
        """Apply `remedy` and any further remedies needed. Return the first successful verification, or None."""
        return self._try_remedy(self.original, None, remedy)

    def _try_remedies(self, draft: Draft) -> Proof | None:
        """Try each remedy for the draft's errors in turn. Return the first successful verification, or None."""
        for check, remedy in self._remedies(draft):
            if proof := self._try_remedy(draft, check, remedy):
                return proof
        return None

    def _remedies(self, draft: Draft) -> Iterator[tuple[Check, Remedy]]:
        """Yield each usable remedy for the draft's errors, with the check that proposed it."""
        for check in draft.checks:
            result = draft.results.by_check.get(check)
            if result is None or not result.errors or check.converts:
                continue
            try:
                for remedy in filter(self.accepts, result.remedies()):
                    # While the unoptimized model is wrong, a remedy that preserves its results fixes nothing.
                    if remedy.changes_results or not draft.results.is_baseline_wrong:
                        yield check, remedy
            except UncheckedError as error:
                self.rejection_reasons.append(str(error).rstrip("."))

    def _try_remedy(self, draft: Draft, check: Check | None, remedy: Remedy) -> Proof | None:
        """Apply a remedy to a draft, then any further remedies that the result needs, and verify the outcome.

        If no further remedy succeeds, the new draft is verified as it is. Return None if it is rejected or the limit on
        drafts is reached. `check` is the check that proposed the remedy, if any.
        """
        if len(self.drafts) == _MAX_DRAFTS:
            return None
        try:
            edited = apply(draft, remedy)
            self.drafts.append(edited)
            if check and _changes_nothing(draft, edited, check):
                self.rejection_reasons.append(f"it still has the error ({remaining_problems(edited)[0]})")
                return None
            if proof := self._try_remedies(edited):
                return proof
            proof = prove(self.original, edited)
        except UncheckedError as error:
            self.rejection_reasons.append(str(error).rstrip("."))
            return None
        if proof.rejection_reason is None:
            return proof
        self.failed.append(proof)
        self.rejection_reasons.append(proof.rejection_reason)
        return None


def _changes_nothing(before: Draft, after: Draft, check: Check) -> bool:
    """Return True if every error that `check` found in the draft `before` is still there in the draft `after`."""
    result = after.results.by_check.get(check)
    left = [(error.kind, error.nodes, error.message) for error in result.errors] if result else []
    return all((error.kind, error.nodes, error.message) in left for error in before.results.by_check[check].errors)


def discovered(original: Draft, drafts: Sequence[Draft]) -> list[CheckResult]:
    """Return the errors in `drafts` that have culprits which the original's errors do not have.

    The drafts must hold the user's model unedited, so that these are errors of that model. They show only on the
    additional samples that verification uses.
    """
    known: set[str] = set()
    for error in original.results.errors:
        known.update(error.culprits)
    found = []
    for draft in drafts:
        for result in draft.results.all:
            new = [error for error in result.errors if not known.issuperset(error.culprits)]
            for error in new:
                known.update(error.culprits)
            if new:
                found.append(CheckResult(findings=new, reproducers=result.reproducers))
    return found
