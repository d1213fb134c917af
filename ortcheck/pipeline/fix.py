"""Finds, verifies and writes the fixes for the errors of all checks.

There are three kinds of fix. One fixed model holds the edits of all checks, and should pass the same ortcheck command
that wrote it. Session options fix the user's model without editing it. An offline tool's fixed output is made from the
fixed model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.base import Check
from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.graph.load import load
from ortcheck.graph.save import move
from ortcheck.pipeline import offer, running
from ortcheck.pipeline.compose import Composer, discovered, edits_model, sets_options
from ortcheck.pipeline.conversions import convert
from ortcheck.pipeline.proof import Draft, Proof, apply, prove, remaining_problems
from ortcheck.results import Finding, Fix, Stage


@dataclass
class Fixes:
    """The fixes that were verified and written, and notes for the report."""

    proved: list[Fix] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    discovered: list[CheckResult] = field(default_factory=list)
    """Errors of the user's model that showed only on the samples added for verification."""


def fix(original: Draft) -> Fixes:
    """Find, verify and write every fix for the errors of the user's model."""
    task = original.task
    task.progress("building and verifying a fix")
    by_edits = Composer(original, edits_model)
    by_options = Composer(original, sets_options)
    # The two searches run in parallel, because writing a model and reading it back leaves the other cores idle.
    model, session = task.runtime.map(Composer.compose, [by_edits, by_options])

    fixes = Fixes(discovered=discovered(original, by_options.drafts))
    if model is None and by_edits.rejection_reasons:
        fixes.notes.append(
            f"No fixed model was written, because it failed verification: {by_edits.rejection_reasons[0]}."
        )
    if session is None and by_options.rejection_reasons:
        fixes.notes.append(
            f"No session options were written, because they failed verification: {by_options.rejection_reasons[0]}."
        )
    if model is None and not by_edits.rejection_reasons and session and not task.shipped:
        fixes.notes.append("No edit of the model was found that fixes the error, so use the session options.")

    source = model.draft if model else original
    conversions = {check: convert(original, source, check) for check in original.checks if check.converts}
    # The user's command includes the conversions, so each fix must list those that still fail.
    if model:
        unfixed = list(model.unfixed)
        for conversion in conversions.values():
            unfixed += conversion.left
        model = replace(model, unfixed=unfixed)
    if session:
        session = replace(session, unfixed=[*session.unfixed, *remaining_problems(original, list(conversions))])
    fixes.proved, notes = offer.own(original, model, session)
    fixes.notes += notes

    for check, conversion in conversions.items():
        fixes.discovered += conversion.discovered
        if proof := conversion.proof:
            fixes.proved.append(offer.converted(source, proof))
            for remedy in proof.draft.remedies:
                fixes.notes += remedy.notes
        elif rejection_reason := conversion.rejection_reason:
            fixes.notes.append(
                f"No fixed model was written for {check.name}, because it failed verification: {rejection_reason}."
            )
    return fixes


def prove_remedy(task: Task, remedy: Remedy) -> Proof:
    """Apply one remedy and verify it with only the levels check. Nothing is written to the results folder."""
    checks: list[Check] = []
    for kind in running.CHECKS:
        if kind.covers_conversions:
            checks += kind.select(task)
    original = Draft(task, checks)
    draft = apply(original, remedy)
    if draft.results.errors:
        return Proof(draft, remaining_problems(draft)[0])
    return prove(original, draft)


def verify_on_other_runtime(task: Task, path: Path, errors: Sequence[Finding]) -> list[str] | None:
    """Verify on the task's runtime a model that was fixed for another runtime, and edit the file further if needed.

    `errors` are the original model's errors on this runtime. Return the descriptions of the additional edits, which are
    saved to `path`, or None if the model cannot be made to pass.
    """
    changes_results = any(error.stage in (Stage.MODEL, Stage.REFERENCE) for error in errors)
    checks: list[Check] = []
    for kind in running.CHECKS:
        if not kind.converts:
            checks += kind.select(task)
    remedy = Remedy(
        load(path, task.runtime.folder),
        requirement=None if changes_results else same_results(task),
        changes_results=changes_results,
        changes_declarations=changes_results,
    )
    original = Draft(task, checks, Results({"an earlier check": CheckResult(findings=errors)}))
    proof = Composer(original, edits_model).compose_from(remedy)
    if proof is None or proof.unfixed:
        return None
    edits = []
    for added in proof.draft.remedies:
        edits += added.description.edits
    if edits and proof.draft.path:
        move(proof.draft.path, path.parent)
    return edits
