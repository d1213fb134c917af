"""Combines one model's results from several runtimes: one fixed model for all, and which releases have the fault."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ortcheck.batch import jobs
from ortcheck.batch.jobs import Job
from ortcheck.errors import UncheckedError
from ortcheck.progress import Progress
from ortcheck.report.render import words
from ortcheck.results import FIXED_MODEL, Fix, Result, Stage, Verdict

_MAX_ROUNDS = 3  # each round verifies the model on every runtime; an edit for one runtime needs another round
_FAILING = (Verdict.FAULT, Verdict.BROKEN)
# The stages whose findings are fixed in the user's model itself, and not in the output of a tool.
_ABOUT_THE_FILE = (Stage.SESSION, Stage.MODEL, Stage.FUSION, Stage.REFERENCE)


class DoneJob(NamedTuple):
    """A finished job (one model on one runtime) and its result."""

    job: Job
    result: Result


def skip_unable_releases(checks: Sequence[DoneJob]) -> tuple[list[DoneJob], list[Result]]:
    """Set aside the releases of an `--ort` range that lack a feature that the model needs.

    Return the jobs that count, and the results of the skipped releases. If every job would be skipped, none is.
    """
    kept = []
    skipped = []
    for check in checks:
        if check.job.target.in_range and check.result.lacks:
            skipped.append(check.result)
        else:
            kept.append(check)
    if not kept:  # with no results left, the run would pass
        return list(checks), []
    return kept, skipped


def share_fix(checks: Sequence[DoneJob], progress: Progress) -> list[Result]:
    """Return one model's results, with a single fixed model for all runtimes if one can be verified on all.

    Otherwise each runtime keeps its own fixed model.
    """
    results = [check.result for check in checks]
    judged = [check for check in checks if check.result.verdict != Verdict.UNCHECKED]
    start = _first_fixed_model(results)
    if start is None or len(judged) < 2:
        return results

    from ortcheck.graph.save import discard  # imported late, because it imports onnx, which is slow

    root = checks[0].job.root
    name = Path(checks[0].job.model_folder, FIXED_MODEL).as_posix()
    for part in (root / str(start.model)).parent.glob(f"{FIXED_MODEL}*"):  # with its external data
        shutil.copy(part, (root / name).parent)

    added_edits = _prove_on_all(root, name, judged, progress)
    if added_edits is None:
        discard(root / name)
        return [_with_unshared_note(result) for result in results]
    edits = [*start.edits, *added_edits]
    versions = [check.result.runtime.version for check in judged]
    return [_with_shared_fix(result, root, name, edits, versions) for result in results]


def _first_fixed_model(results: Sequence[Result]) -> Fix | None:
    """Return the first fix that has a model file and is not an offline tool's output, or None."""
    for result in results:
        for fix in result.fixes:
            if fix.tool is None and fix.model:
                return fix
    return None


def _prove_on_all(root: Path, name: str, checks: Sequence[DoneJob], progress: Progress) -> list[str] | None:
    """Verify the fixed model `name` on every runtime, repeating until no runtime needs to edit it further.

    Return the descriptions of the edits that were added. Return None if a runtime rejects the model, or if edits are
    still being added after `_MAX_ROUNDS` rounds.
    """
    edits: list[str] = []
    for _ in range(_MAX_ROUNDS):
        added = []
        for job, result in checks:
            progress(f"verifying the shared fixed model on onnxruntime {result.runtime.version}")
            added.append(_adopt(root / name, job, result))
        if None in added:
            return None
        if not any(added):
            return edits
        for new_edits in added:
            edits.extend(new_edits or ())
    return None


def _adopt(fixed: Path, job: Job, result: Result) -> list[str] | None:
    """Verify the fixed model on one runtime, editing the file further if that runtime needs it.

    Return the descriptions of the added edits, or None if the model cannot be verified.
    """
    from ortcheck.checks.task import Task
    from ortcheck.pipeline.fix import verify_on_other_runtime

    try:
        with jobs.opened(job.target, job.settings) as runtime:
            return verify_on_other_runtime(
                Task.open(job.model, runtime, job.settings, fixed.parent), fixed, words.errors(result)
            )
    except UncheckedError:
        return None


def _with_unshared_note(result: Result) -> Result:
    """Return `result` with a note that its fix was verified only on its own runtime, if it has a fix."""
    if not result.fixes:
        return result
    note = "No single fixed model could be verified on all runtimes, so each fix is verified only on its own runtime."
    return replace(result, notes=[*result.notes, note])


def _with_shared_fix(result: Result, root: Path, name: str, edits: list[str], versions: list[str]) -> Result:
    """Return `result` with the shared model `name` as its fix, and delete this runtime's own fixed model.

    Fixes for offline tools are kept. A result with no fault in the model file itself is returned unchanged.
    """
    is_about_the_file = any(finding.stage in _ABOUT_THE_FILE for finding in result.findings)
    if result.verdict not in _FAILING or not is_about_the_file:
        return result
    own = next((fix for fix in result.fixes if fix.tool is None), Fix())
    if own.unfixed:  # the shared model fixes everything, so do not offer session options that fix only a part
        own = Fix(model=own.model, new_samples=own.new_samples)
    if own.model:
        from ortcheck.graph.save import discard

        discard(root / own.model)
    shared = replace(own, model=name, edits=edits, proved_on=versions, unfixed=[])
    if own.edits != edits:  # the fusion counts and timings were measured on a different file
        fusions = {part: counts for part, counts in own.fusions.items() if part != "model"}
        milliseconds = {part: time for part, time in own.milliseconds.items() if part != "model"}
        shared = replace(shared, fusions=fusions, milliseconds=milliseconds)
    tool_fixes = [fix for fix in result.fixes if fix.tool]
    return replace(result, fixes=[shared, *tool_fixes])


def history(results: Sequence[Result], skipped: Sequence[Result]) -> str:
    """Return a note that gives the verdicts across a range of releases, and says which release to upgrade to."""
    oldest_first = sorted(results, key=lambda result: result.runtime.release)
    spans = []
    for verdict, group in groupby(oldest_first, lambda result: result.verdict):
        versions = [result.runtime.version for result in group]
        span = f"{verdict} on {versions[0]}"
        if len(versions) > 1:
            span += f" to {versions[-1]}"
        spans.append(span)
    sentences = [f"{results[0].model}: {', '.join(spans)}."]
    if advice := _upgrade_advice(oldest_first):
        sentences.append(advice)
    if skipped:
        versions = [result.runtime.version for result in skipped]
        releases = words.count(len(versions), "release")
        sentences.append(f"Skipped {releases} that cannot load or run the model: {words.some(versions, 30)}.")
    return " ".join(sentences)


def _has_own_fault(result: Result) -> bool:
    """Return True if the release has an error other than differing from the release before it.

    Later releases do not undo such a difference, so it is no reason to advise an upgrade.
    """
    errors = words.errors(result)
    return result.verdict in _FAILING and not (errors and all(found.stage is Stage.RELEASE for found in errors))


def _upgrade_advice(oldest_first: Sequence[Result]) -> str | None:
    """Return a sentence that names the first passing release after the last faulty one, or says there is none.

    Return None if no release has a fault.
    """
    failing = [position for position, result in enumerate(oldest_first) if _has_own_fault(result)]
    if not failing:
        return None
    # Start at the last faulty release, because a fault can disappear and come back.
    for result in oldest_first[failing[-1] :]:
        if result.verdict == Verdict.PASS:
            return f"Upgrade to {result.runtime.version}, the first release from which the fault is gone."
    return "No later release that was tried is free of the fault."
