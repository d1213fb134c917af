"""Finds, proves and writes the fixes of every check.

One fixed model holds the edits of all checks, and passes the command that wrote it. Session options are the other way
to fix the user's model. A tool's file is made from the fixed model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.graph.load import load
from ortcheck.graph.save import move
from ortcheck.pipeline import offer, running
from ortcheck.pipeline.compose import Composer, discovered, edits_model, sets_options
from ortcheck.pipeline.conversions import convert
from ortcheck.pipeline.proof import Draft, Proof, apply, prove, what_is_left
from ortcheck.results import Finding, Fix, Stage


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
    by_edits = Composer(original, edits_model)
    by_options = Composer(original, sets_options)
    # Side by side, as writing a model and reading it back leaves the other cores idle.
    model, session = task.runtime.map(Composer.compose, [by_edits, by_options])

    fixes = Fixes(discovered=discovered(original, by_options.drafts))
    if model is None and by_edits.objections:
        fixes.notes.append(f"No fixed model was written, as the proof failed: {by_edits.objections[0]}.")
    if session is None and by_options.objections:
        fixes.notes.append(f"No session options were written, as the proof failed: {by_options.objections[0]}.")
    if model is None and not by_edits.objections and session and not task.shipped:
        fixes.notes.append("No edit of the model could be proved to cure it.")

    source = model.draft if model else original
    conversions = {check: convert(original, source, check) for check in original.checks if check.converts}
    # A conversion is part of the command, so each fix says whether that still fails.
    if model:
        model = replace(model, unfixed=[*model.unfixed, *(left for one in conversions.values() for left in one.left)])
    if session:
        session = replace(session, unfixed=[*session.unfixed, *what_is_left(original, list(conversions))])
    fixes.proved, notes = offer.own(original, model, session)
    fixes.notes += notes

    for check, conversion in conversions.items():
        fixes.discovered += conversion.discovered
        if proof := conversion.proof:
            fixes.proved.append(offer.converted(source, proof))
            fixes.notes += [note for remedy in proof.draft.remedies for note in remedy.notes]
        elif objection := conversion.objection:
            fixes.notes.append(f"No fixed model was written for {check.name}, as the proof failed: {objection}.")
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
    proof = Composer(original, edits_model).compose_from(remedy)
    if proof is None or proof.unfixed:
        return None
    edits = [edit for added in proof.draft.remedies for edit in added.description.edits]
    if edits and proof.draft.path:
        move(proof.draft.path, path.parent)
    return edits
