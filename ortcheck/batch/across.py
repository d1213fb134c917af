"""What holds for one model on all of its runtimes: one fixed model, and which releases have the fault."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ortcheck.batch import jobs
from ortcheck.batch.jobs import Job, Progress
from ortcheck.errors import UncheckedError
from ortcheck.report.render import words
from ortcheck.results import FIXED_MODEL, Fix, Result

_MOST_PASSES = 3


def share_fix(work: Sequence[Job], results: Sequence[Result], progress: Progress) -> list[Result]:
    """Take one runtime's fixed model round the others, which may add to it, until all accept it as it is."""
    own = [fix for result in results for fix in result.fixes if fix.tool is None and fix.model]
    checked = [(job, result) for job, result in zip(work, results, strict=True) if result.verdict != "unchecked"]
    if not own or len(checked) < 2:
        return list(results)
    from ortcheck.pipeline.adopt import adopt

    root, name = work[0].root, Path(work[0].model_folder, FIXED_MODEL).as_posix()
    for part in (root / str(own[0].model)).parent.glob(f"{FIXED_MODEL}*"):
        shutil.copy(part, (root / name).parent)
    edits = list(own[0].edits)
    for _ in range(_MOST_PASSES):
        added = []
        for job, result in checked:
            progress(f"proving one fixed model on onnxruntime {result.runtime.version}")
            try:
                with jobs.opened(job.target, job.settings) as runtime:
                    added.append(adopt(root / name, job.model, result.verdict == "broken", runtime, job.settings))
            except UncheckedError:
                added.append(None)
        if None in added:
            break
        if not any(added):
            versions = [result.runtime.version for _, result in checked]
            return [_sharing(result, root, name, edits, versions) for result in results]
        edits += [edit for more in added for edit in more or ()]
    _discard(root / name)
    note = "No one fixed model was proved on all runtimes; each is proved on its own runtime only."
    return [replace(result, notes=[*result.notes, note]) if result.fixes else result for result in results]


def _sharing(result: Result, root: Path, name: str, edits: list[str], versions: list[str]) -> Result:
    if result.verdict not in ("fault", "broken") or all(f.stage not in ("session", "model") for f in result.findings):
        return result
    old = next((fix for fix in result.fixes if fix.tool is None), Fix())
    if old.model:
        _discard(root / old.model)
    new = replace(old, model=name, edits=edits, proved_on=versions)
    if old.edits != edits:  # what was measured belongs to another file
        fusions, times = ({k: v for k, v in part.items() if k != "model"} for part in (old.fusions, old.milliseconds))
        new = replace(new, fusions=fusions, milliseconds=times)  # type: ignore[arg-type]
    return replace(result, fixes=[new, *(fix for fix in result.fixes if fix.tool)])


def _discard(model: Path) -> None:
    for part in model.parent.glob(f"{model.name}*"):
        part.unlink()


def history(results: Sequence[Result], skipped: Sequence[Result]) -> str:
    """For a range of releases."""
    ordered = sorted(results, key=lambda result: result.runtime.release)
    spans = []
    for verdict, group in groupby(ordered, lambda result: result.verdict):
        first, *rest = (result.runtime.version for result in group)
        spans.append(f"{verdict} on {first}" + (f" to {rest[-1]}" if rest else ""))
    text = f"{results[0].model}: {', '.join(spans)}."
    bad = [place for place, result in enumerate(ordered) if result.verdict in ("fault", "broken")]
    cure = next((result for result in ordered[bad[-1] :] if result.verdict == "pass"), None) if bad else None
    if cure:
        text += f" Upgrade to {cure.runtime.version}, the first release from which the fault is gone."
    elif bad:
        text += " No later release that was tried is free of the fault."
    if skipped:
        text += (
            f" Skipped, as they cannot load or run the model: {words.some((r.runtime.version for r in skipped), 30)}."
        )
    return text
