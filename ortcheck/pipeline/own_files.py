"""Checks a file that ortcheck wrote and that has no sound original to be compared with, and mends it where it must."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from ortcheck.config.settings import Settings
from ortcheck.diagnose.defects import diagnose
from ortcheck.errors import UncheckedError
from ortcheck.graph.save import discard, save
from ortcheck.pipeline.fusions import has_required_fusions
from ortcheck.pipeline.levels import check_levels
from ortcheck.pipeline.samples import run_unoptimized
from ortcheck.pipeline.task import Task
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.repair.proof import prove_file
from ortcheck.report import fixes
from ortcheck.results import FIXED_MODEL, Fix, Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.variants import session

_MOST_ROUNDS = 3  # one rule's edit may uncover the next defect
_NEW_SAMPLES = 4


def repair_defects(task: Task, edits: list[Rewrite]) -> Fix | None:
    """Write the edited model. The original is no reference here, so that file must pass a whole check of its own."""
    task.progress("repairing the export, and checking the result")
    path = task.folder / FIXED_MODEL
    fix = _made_right(task, edits, path)
    if fix is None:
        discard(path)
    return fix


def made_right(task: Task, path: Path) -> Fix | None:
    """Check a written file by itself, on new samples, and mend it where an optimizer breaks it."""
    return _made_right(_on_new_samples(task, path), [], path)


def adopt(fixed: Path, original: Path, is_broken: bool, runtime: Runtime, settings: Settings) -> list[str] | None:
    """Make another runtime's fixed model right on this one too. Returns the edits that took; None if none will do."""
    task = Task.open(fixed, runtime, replace(settings, session=None), fixed.parent)
    fix = _made_right(task, [], fixed)
    if fix is None:
        return None
    if settings.require_fusion and not has_required_fusions(Task.open(fixed, runtime, task.settings, fixed.parent)):
        return None
    if fix.edits or is_broken:  # a broken original is no reference
        return fix.edits
    return [] if _matches(fixed, Task.open(original, runtime, settings, fixed.parent)) else None


def _made_right(task: Task, edits: list[Rewrite], path: Path) -> Fix | None:
    """Apply these edits and those that the result needs in turn, at `path`. Then check that at every level."""
    described: list[str] = []
    for _ in range(_MOST_ROUNDS):
        if edits:
            described += [edit.describe(task.subject.model) for edit in edits]
            save(edited(task.subject.model, edits), path)
            task = _on_new_samples(task, path)
        try:
            run_unoptimized(task)
            diagnosis = diagnose(task.sampling)
        except UncheckedError:
            return None
        if not diagnosis.is_broken:
            fix = _right_at_every_level(task, path)
            return replace(fix, edits=described + fix.edits) if fix else None
        edits = diagnosis.edits
        if not edits:
            break
    return None


def _on_new_samples(task: Task, path: Path) -> Task:
    old = task.settings
    settings = replace(old, seed=old.seed + 1, samples=old.samples or _NEW_SAMPLES, session=None)
    return Task.open(path, task.runtime, settings, task.folder)


def _right_at_every_level(task: Task, path: Path) -> Fix | None:
    """If a level breaks the file, its own fixed model takes its place."""
    with tempfile.TemporaryDirectory(dir=task.runtime.folder) as folder:
        levels = check_levels(replace(task, folder=Path(folder)), may_repair=True)
        if levels.repair and levels.repair.model_proof:
            for part in Path(folder).glob(f"{FIXED_MODEL}*"):
                shutil.move(part, path.with_name(part.name))
            return fixes.of_repair(levels.repair)
    if levels.search is None or levels.search.errors or levels.unchecked:
        return None
    invented = [sample for sample in levels.search.comparison.samples if sample.origin is Origin.ORDINARY]
    return Fix(model=FIXED_MODEL, new_samples=len(invented), proved_on=[task.runtime.version])


def _matches(fixed: Path, original: Task) -> bool:
    default = session.levels(original.runtime, original.subject.model)[-1]
    precise = default.with_settings(default.offered_settings())
    comparison = original.comparison(default, [*original.sampling.given.samples, *original.sampling.unseen(1)])
    return prove_file(comparison, fixed, default.options, precise.options).holds
