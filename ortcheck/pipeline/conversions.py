"""Fixes a converted model: the output of an offline tool or of the float16 converter.

The conversion starts from the fixed model if there is one, and otherwise from the user's model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.errors import UncheckedError
from ortcheck.pipeline import running
from ortcheck.pipeline.compose import Composer, discovered, edits_model
from ortcheck.pipeline.proof import Draft, Proof, remaining_problems
from ortcheck.runtime.trial import Sample

# Each attempt repeats the whole search, adding the samples that the previous attempt's fix got wrong.
_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class ConversionOutcome:
    """The result of converting one model and trying to fix the conversion."""

    left: list[str] = field(default_factory=list)
    """Descriptions of what is wrong or unchecked in the unfixed conversion."""
    proof: Proof | None = None
    """The verified fix of the conversion. None if no fix was needed or none passed verification."""
    rejection_reason: str | None = None
    """The reason why no fix passed verification."""
    discovered: list[CheckResult] = field(default_factory=list)
    """Errors in the conversion of the user's model that showed only on the samples added for verification."""


def convert(original: Draft, source: Draft, check: Check) -> ConversionOutcome:
    """Run the conversion that `check` tests on `source`, and try to fix its errors.

    `source` is the fixed model if there is one, and otherwise `original`.
    """
    first = original.results.by_check.get(check)
    had_errors = bool(first and first.errors)
    # A fixed model is converted again only where that could change the verdict.
    if not had_errors and (source is original or (first and not check.is_requested)):
        return ConversionOutcome(remaining_problems(source, [check]) if source is original else [])
    try:
        start = _checked(replace(source, checks=original.checks, remedies=(), path=None), check)
    except UncheckedError as error:
        return ConversionOutcome([f"{check.name} was not checked"], rejection_reason=str(error).rstrip("."))

    result = start.results.by_check.get(check)
    plain = ConversionOutcome(remaining_problems(start, [check]))
    if result is None or not (had_errors or result.errors):
        return plain
    try:
        proof, rejection_reason, last = _search(start, check)
    except UncheckedError as error:
        return replace(plain, rejection_reason=str(error).rstrip("."))
    if proof is None:
        return replace(plain, rejection_reason=rejection_reason)
    return replace(plain, proof=proof, discovered=discovered(original, [last]) if source is original else [])


def _search(start: Draft, check: Check) -> tuple[Proof | None, str | None, Draft]:
    """Search for a verified fix of the conversion, retrying with the samples that each rejected fix got wrong.

    Return the successful verification or None, the first reason for a rejection if none succeeded, and the draft that
    was converted last.
    """
    rejection_reasons: list[str] = []
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        result = start.results.by_check.get(check)
        composer = Composer(start, edits_model)
        for remedy in result.remedies() if result else ():
            if proof := composer.compose_from(remedy):
                return proof, None, start
        rejection_reasons += composer.rejection_reasons
        seen = start.task.sampling.drawn.accepted
        new = []
        for failed in composer.failed:
            new += [sample for sample in failed.failed_samples if sample not in seen]
        if not new or attempt == _MAX_ATTEMPTS:
            break
        start = _checked(_with_samples(start, new, check), check)
    return None, next(iter(rejection_reasons), None), start


def _checked(draft: Draft, check: Check) -> Draft:
    """Return the draft with the result of `check` added. The check runs only if the draft lacks that result."""
    if check in draft.results.by_check:
        return draft
    return replace(draft, results=running.run(draft.task, [check], dict(draft.results.by_check)))


def _with_samples(draft: Draft, samples: Sequence[Sample], check: Check) -> Draft:
    """Return the draft with `samples` added and the result of `check` removed, so that the check runs again."""
    task = draft.task
    sampling = task.sampling.for_equivalent(task.model, samples)
    others = {other: result for other, result in draft.results.by_check.items() if other is not check}
    return replace(draft, task=task.for_proof(sampling), results=Results(others))
