"""Puts the checks' remedies together into fixes. This is the only place that writes one.

A remedy is applied, and the checks run on the result. If they find a further error, its remedy goes on top, until a
draft passes or no remedy is left. So one fixed model holds the edits of all checks, and passes the command that wrote
it. A tool's file is then made from that model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.base import Check
from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load
from ortcheck.graph.save import move
from ortcheck.pipeline import offer, running
from ortcheck.pipeline.proof import Draft, Proof, apply, prove, what_is_left
from ortcheck.results import Finding, Fix, Stage
from ortcheck.runtime.trial import Sample

_MAX_DRAFTS = 8  # for one fix; each takes a check of its own
_MAX_CONVERSIONS = 3  # each is searched anew, with the samples that the last one got wrong


@dataclass
class Fixes:
    """The fixes that were proved and written."""

    proved: list[Fix] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    discovered: list[CheckResult] = field(default_factory=list)
    """Errors of the user's model that only the new samples of a proof showed."""


def fix(original: Draft) -> Fixes:
    """Find, prove and write every fix for the errors of the user's model."""
    task = original.task
    task.progress("repairing, and proving the repair")
    by_edits = _Composer(original, lambda remedy: remedy.model is not None)
    by_options = _Composer(original, lambda remedy: remedy.options is not None)
    # Side by side, as writing a model and reading it back leaves the other cores idle.
    model, session = task.runtime.map(_Composer.compose, [by_edits, by_options])

    fixes = Fixes(discovered=_discovered(original, by_options.drafts))
    if model is None and by_edits.objections:
        fixes.notes.append(f"No fixed model was written, as the proof failed: {by_edits.objections[0]}.")
    if session is None and by_options.objections:
        fixes.notes.append(f"No session options were written, as the proof failed: {by_options.objections[0]}.")
    if model is None and not by_edits.objections and session and not task.shipped:
        fixes.notes.append("No edit of the model could be proved to cure it.")

    source = model.draft if model else original
    converted = Fixes()
    for check in (check for check in original.checks if check.converts):
        of_source = _convert(original, source, check, converted)
        # The conversion is part of the command, so each fix says whether that still fails on it.
        if model:
            model = replace(model, unfixed=[*model.unfixed, *what_is_left(of_source, [check])])
        if session:
            session = replace(session, unfixed=[*session.unfixed, *what_is_left(original, [check])])
    fixes.proved, notes = offer.own(original, model, session)
    fixes.proved += converted.proved
    fixes.notes += notes + converted.notes
    fixes.discovered += converted.discovered
    return fixes


def prove_remedy(task: Task, remedy: Remedy) -> Proof:
    """Prove one remedy, with the check of the levels alone. Nothing is written to the results folder."""
    original = Draft(task, [check for kind in running.CHECKS if kind.covers_conversions for check in kind.select(task)])
    draft = apply(original, remedy)
    if draft.results.errors:
        return Proof(draft, what_is_left(draft)[0])
    return prove(original, draft)


def adopt(task: Task, path: Path, errors: Sequence[Finding]) -> list[str] | None:
    """Prove another runtime's fixed model on this one, and edit the file further where it needs that.

    `errors` are those of the original on this runtime. Return the new edits, or None unless the file then passes.
    """
    changes_results = any(error.stage in (Stage.MODEL, Stage.REFERENCE) for error in errors)
    checks = [check for kind in running.CHECKS if not kind.converts for check in kind.select(task)]
    remedy = Remedy(
        load(path, task.runtime.folder),
        requirement=None if changes_results else same_results(task),
        changes_results=changes_results,
        changes_declarations=changes_results,
    )
    original = Draft(task, checks, Results({"an earlier check": CheckResult(findings=errors)}))
    proof = _Composer(original, lambda remedy: remedy.model is not None).compose_from(remedy)
    if proof is None or proof.unfixed:
        return None
    edits = [edit for added in proof.draft.remedies for edit in added.description.edits]
    if edits and proof.draft.path:
        move(proof.draft.path, path.parent)
    return edits


@dataclass
class _Composer:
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


def _convert(original: Draft, source: Draft, check: Check, fixes: Fixes) -> Draft:
    """Add the fixed form of a conversion to `fixes`, if one is needed. `source` is the best model to make it from.

    Return `source` with the result of its plain conversion.
    """
    first = original.results.by_check.get(check)
    had_errors = bool(first and first.errors)
    if not had_errors and (source is original or (first and not check.is_requested)):
        return source
    checked = source
    objections: list[str] = []
    start = replace(source, remedies=(), path=None)
    try:
        for _ in range(_MAX_CONVERSIONS):
            start = _with_result_of(start, check, original.checks)
            checked = checked if check in checked.results.by_check else start
            result = start.results.by_check.get(check)
            if result is None or not (had_errors or result.errors):
                return checked
            composer = _Composer(start, lambda remedy: remedy.model is not None)
            if proof := next(filter(None, map(composer.compose_from, result.remedies())), None):
                # The optimizers' faults are judged on the converted file itself. It inherits any other.
                inherited = [one for one in source.checks if not (one.converts or one.covers_conversions)]
                others = what_is_left(source, inherited)
                fixes.proved.append(offer.converted(source, replace(proof, unfixed=[*others, *proof.unfixed])))
                fixes.notes += [note for remedy in proof.draft.remedies for note in remedy.notes]
                fixes.discovered += _discovered(original, [start]) if source is original else []
                return checked
            objections += composer.objections
            seen = start.task.sampling.drawn.accepted
            new = [sample for failed in composer.failed for sample in failed.failed_samples if sample not in seen]
            if not new:
                break
            start = _with_samples(start, new, check)
    except UncheckedError as error:
        objections.append(str(error).rstrip("."))
    if objections:
        fixes.notes.append(f"No fixed model was written for {check.name}, as the proof failed: {objections[0]}.")
    return checked


def _with_result_of(draft: Draft, check: Check, checks: Sequence[Check]) -> Draft:
    """Run one more check on a draft, unless it has that result."""
    if check in draft.results.by_check:
        return draft
    return replace(draft, checks=checks, results=running.run(draft.task, [check], draft.results.by_check))


def _with_samples(draft: Draft, samples: Sequence[Sample], check: Check) -> Draft:
    """Add samples to a draft, and forget the result of the check that must see them."""
    task = draft.task
    sampling = task.sampling.for_equivalent(task.model, samples)
    others = {other: result for other, result in draft.results.by_check.items() if other is not check}
    return replace(draft, task=task.for_proof(sampling), results=Results(others))


def _discovered(original: Draft, drafts: Sequence[Draft]) -> list[CheckResult]:
    """Collect the errors with new culprits from drafts that are the user's model, unedited."""
    known = {culprit for error in original.results.errors for culprit in error.culprits}
    found = []
    for result in (result for draft in drafts for result in draft.results.all):
        if new := [error for error in result.errors if not known.issuperset(error.culprits)]:
            known.update(culprit for error in new for culprit in error.culprits)
            found.append(CheckResult(findings=new, reproducers=result.reproducers))
    return found
