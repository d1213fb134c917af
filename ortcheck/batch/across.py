"""What holds for one model on all of its runtimes: one fixed model, and which releases have the fault."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ortcheck.batch import jobs
from ortcheck.batch.jobs import Job, ProgressCallback
from ortcheck.errors import UncheckedError
from ortcheck.report.render import words
from ortcheck.results import FIXED_MODEL, Fix, Result, Stage, Verdict

_MAX_ROUNDS = 3
_FAILING = (Verdict.FAULT, Verdict.BROKEN)
_ABOUT_THE_FILE = (Stage.SESSION, Stage.MODEL, Stage.FUSION, Stage.REFERENCE)


class DoneJob(NamedTuple):
    """A job, and what came of it."""

    job: Job
    result: Result


def skip_unable_releases(checks: Sequence[DoneJob]) -> tuple[list[DoneJob], list[Result]]:
    """The checks that count, and the results of those releases of a range that lack what the model needs."""
    kept = []
    skipped = []
    for check in checks:
        if check.job.target.in_range and check.result.lacks:
            skipped.append(check.result)
        else:
            kept.append(check)
    if not kept:  # to skip them all would be to pass
        return list(checks), []
    return kept, skipped


def share_fix(checks: Sequence[DoneJob], progress: ProgressCallback) -> list[Result]:
    """The results of one model, with one fixed model for all runtimes in place of one for each, if that is proved."""
    results = [check.result for check in checks]
    judged = [check for check in checks if check.result.verdict != Verdict.UNCHECKED]
    start = _first_fixed_model(results)
    if start is None or len(judged) < 2:
        return results

    from ortcheck.graph.save import discard  # only now, as it imports onnx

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
    for result in results:
        for fix in result.fixes:
            if fix.tool is None and fix.model:
                return fix
    return None


def _prove_on_all(root: Path, name: str, checks: Sequence[DoneJob], progress: ProgressCallback) -> list[str] | None:
    """Takes the fixed model round the runtimes, which may edit it further, until all accept it as it is.

    Returns the edits that they added, or None if they did not come to accept it.
    """
    edits: list[str] = []
    for _ in range(_MAX_ROUNDS):
        added = []
        for job, result in checks:
            progress(f"proving one fixed model on onnxruntime {result.runtime.version}")
            added.append(_adopt(root / name, job, result))
        if None in added:
            return None
        if not any(added):
            return edits
        for new_edits in added:
            edits.extend(new_edits or ())
    return None


def _adopt(fixed: Path, job: Job, result: Result) -> list[str] | None:
    """Prove the fixed model on one runtime. Return the edits that it added, or None if the proof fails."""
    from ortcheck.checks.task import Task
    from ortcheck.pipeline.fix import adopt

    try:
        with jobs.opened(job.target, job.settings) as runtime:
            return adopt(Task.open(job.model, runtime, job.settings, fixed.parent), fixed, words.errors(result))
    except UncheckedError:
        return None


def _with_unshared_note(result: Result) -> Result:
    if not result.fixes:
        return result
    note = "No one fixed model was proved on all runtimes; each is proved on its own runtime only."
    return replace(result, notes=[*result.notes, note])


def _with_shared_fix(result: Result, root: Path, name: str, edits: list[str], versions: list[str]) -> Result:
    """With the model `name` in place of this runtime's own fixed model. The fixes of tools stay."""
    is_about_the_file = any(finding.stage in _ABOUT_THE_FILE for finding in result.findings)
    if result.verdict not in _FAILING or not is_about_the_file:
        return result
    own = next((fix for fix in result.fixes if fix.tool is None), Fix())
    if own.unfixed:  # the shared model leaves nothing unfixed, so options that do are no alternative to it
        own = Fix(model=own.model, new_samples=own.new_samples)
    if own.model:
        from ortcheck.graph.save import discard

        discard(root / own.model)
    shared = replace(own, model=name, edits=edits, proved_on=versions, unfixed=[])
    if own.edits != edits:  # what was measured belongs to another file
        fusions = {part: counts for part, counts in own.fusions.items() if part != "model"}
        milliseconds = {part: time for part, time in own.milliseconds.items() if part != "model"}
        shared = replace(shared, fusions=fusions, milliseconds=milliseconds)
    tool_fixes = [fix for fix in result.fixes if fix.tool]
    return replace(result, fixes=[shared, *tool_fixes])


def history(results: Sequence[Result], skipped: Sequence[Result]) -> str:
    """Sentences about a range of releases: which have the fault, and which to upgrade to."""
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
        sentences.append(f"Skipped, as they cannot load or run the model: {words.some(versions, 30)}.")
    return " ".join(sentences)


def _has_own_fault(result: Result) -> bool:
    """One that only differs from the release before is not mended by those that follow it."""
    errors = words.errors(result)
    return result.verdict in _FAILING and not (errors and all(found.stage is Stage.RELEASE for found in errors))


def _upgrade_advice(oldest_first: Sequence[Result]) -> str | None:
    failing = [position for position, result in enumerate(oldest_first) if _has_own_fault(result)]
    if not failing:
        return None
    # From the last failure on, as a fault can come and go.
    for result in oldest_first[failing[-1] :]:
        if result.verdict == Verdict.PASS:
            return f"Upgrade to {result.runtime.version}, the first release from which the fault is gone."
    return "No later release that was tried is free of the fault."
