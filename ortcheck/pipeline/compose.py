"""Puts the checks' remedies together, until a draft passes or no remedy is left.

A remedy is applied, and the checks run on the result. If they find a further error, its remedy goes on top.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Remedy
from ortcheck.errors import UncheckedError
from ortcheck.pipeline.proof import Draft, Proof, apply, prove, what_is_left

_MAX_DRAFTS = 8  # for one fix; each takes a check of its own


def edits_model(remedy: Remedy) -> bool:
    """Pick the remedies for a fixed model."""
    return remedy.model is not None


def sets_options(remedy: Remedy) -> bool:
    """Pick the remedies for `session.json`."""
    return remedy.options is not None


@dataclass
class Composer:
    """Searches for the remedies that together leave the fewest errors."""

    original: Draft
    accepts: Callable[[Remedy], bool]
    drafts: list[Draft] = field(default_factory=list)
    failed: list[Proof] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)

    def compose(self) -> Proof | None:
        """Return the first proof that holds, starting from the original's own errors."""
        return self._continued(self.original)

    def compose_from(self, remedy: Remedy) -> Proof | None:
        """The same, starting with this remedy."""
        return self._with(self.original, None, remedy)

    def _continued(self, draft: Draft) -> Proof | None:
        for check, remedy in self._remedies(draft):
            if proof := self._with(draft, check, remedy):
                return proof
        return None

    def _remedies(self, draft: Draft) -> Iterator[tuple[Check, Remedy]]:
        for check in draft.checks:
            result = draft.results.by_check.get(check)
            if result is None or not result.errors or check.converts:
                continue
            try:
                for remedy in filter(self.accepts, result.remedies()):
                    if remedy.changes_results or not draft.results.is_baseline_wrong:
                        yield check, remedy
            except UncheckedError as error:
                self.objections.append(str(error).rstrip("."))

    def _with(self, draft: Draft, check: Check | None, remedy: Remedy) -> Proof | None:
        """Apply a remedy and whatever the result needs in turn. If no further remedy holds, prove it as it is."""
        if len(self.drafts) == _MAX_DRAFTS:
            return None
        try:
            edited = apply(draft, remedy)
            self.drafts.append(edited)
            if check and _changes_nothing(draft, edited, check):
                self.objections.append(f"it still has the error ({what_is_left(edited)[0]})")
                return None
            if proof := self._continued(edited):
                return proof
            proof = prove(self.original, edited)
        except UncheckedError as error:
            self.objections.append(str(error).rstrip("."))
            return None
        if proof.objection is None:
            return proof
        self.failed.append(proof)
        self.objections.append(proof.objection)
        return None


def _changes_nothing(before: Draft, after: Draft, check: Check) -> bool:
    """Return True if each error of a check is there again after its remedy."""
    result = after.results.by_check.get(check)
    left = [(error.kind, error.nodes, error.message) for error in result.errors] if result else []
    return all((error.kind, error.nodes, error.message) in left for error in before.results.by_check[check].errors)


def discovered(original: Draft, drafts: Sequence[Draft]) -> list[CheckResult]:
    """Collect the errors with new culprits from drafts that are the user's model, unedited."""
    known = {culprit for error in original.results.errors for culprit in error.culprits}
    found = []
    for result in (result for draft in drafts for result in draft.results.all):
        if new := [error for error in result.errors if not known.issuperset(error.culprits)]:
            known.update(culprit for error in new for culprit in error.culprits)
            found.append(CheckResult(findings=new, reproducers=result.reproducers))
    return found
