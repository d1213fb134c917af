"""Makes the fixed form of a tool's or float16's result, from the best model that there is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.errors import UncheckedError
from ortcheck.pipeline import running
from ortcheck.pipeline.compose import Composer, discovered, edits_model
from ortcheck.pipeline.proof import Draft, Proof, what_is_left
from ortcheck.runtime.trial import Sample

_MAX_ATTEMPTS = 3  # each searches anew, with the samples that the last one got wrong


@dataclass(frozen=True)
class ConversionOutcome:
    """What came of converting one model."""

    left: list[str] = field(default_factory=list)
    """What is wrong with the plain conversion, or unchecked."""
    proof: Proof | None = None
    """The fixed conversion, if one was needed and could be proved."""
    objection: str | None = None
    """Why it could not."""
    discovered: list[CheckResult] = field(default_factory=list)


def convert(original: Draft, source: Draft, check: Check) -> ConversionOutcome:
    """Fix a conversion of `source`, which is the fixed model or else the original."""
    first = original.results.by_check.get(check)
    had_errors = bool(first and first.errors)
    # A fixed model is converted again only where that could change the verdict.
    if not had_errors and (source is original or (first and not check.is_requested)):
        return ConversionOutcome(what_is_left(source, [check]) if source is original else [])
    try:
        start = _checked(replace(source, checks=original.checks, remedies=(), path=None), check)
    except UncheckedError as error:
        return ConversionOutcome([f"{check.name} was not checked"], objection=str(error).rstrip("."))

    result = start.results.by_check.get(check)
    plain = ConversionOutcome(what_is_left(start, [check]))
    if result is None or not (had_errors or result.errors):
        return plain
    try:
        proof, objection, last = _search(start, check)
    except UncheckedError as error:
        return replace(plain, objection=str(error).rstrip("."))
    if proof is None:
        return replace(plain, objection=objection)
    return replace(plain, proof=proof, discovered=discovered(original, [last]) if source is original else [])


def _search(start: Draft, check: Check) -> tuple[Proof | None, str | None, Draft]:
    """Return the first proof that holds or else the first objection, and the draft that was converted last."""
    objections: list[str] = []
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        result = start.results.by_check.get(check)
        composer = Composer(start, edits_model)
        for remedy in result.remedies() if result else ():
            if proof := composer.compose_from(remedy):
                return proof, None, start
        objections += composer.objections
        seen = start.task.sampling.drawn.accepted
        new = [sample for failed in composer.failed for sample in failed.failed_samples if sample not in seen]
        if not new or attempt == _MAX_ATTEMPTS:
            break
        start = _checked(_with_samples(start, new, check), check)
    return None, next(iter(objections), None), start


def _checked(draft: Draft, check: Check) -> Draft:
    """Run one more check on a draft, unless it has that result."""
    if check in draft.results.by_check:
        return draft
    return replace(draft, results=running.run(draft.task, [check], draft.results.by_check))


def _with_samples(draft: Draft, samples: Sequence[Sample], check: Check) -> Draft:
    """Add samples to a draft, and forget the result of the check that must see them."""
    task = draft.task
    sampling = task.sampling.for_equivalent(task.model, samples)
    others = {other: result for other, result in draft.results.by_check.items() if other is not check}
    return replace(draft, task=task.for_proof(sampling), results=Results(others))
