"""Move finished results into the results folder. `earlier.py` decides what happens to the files already there."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ortcheck.errors import UsageError
from ortcheck.report import earlier, record, writing
from ortcheck.report.earlier import CurrentRun, Plan
from ortcheck.report.record import PAGE, REPORT, TUNING
from ortcheck.report.render import html
from ortcheck.results import Report
from ortcheck.tuning_results import Tuning


def require_room(folder: Path, names: Collection[str], run: CurrentRun) -> None:
    """Raise `UsageError` if files of these names cannot be written to the folder. Call it before the work starts."""
    with writing.explained(folder):
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file; name a folder with --out.")
        writing.require_writable(folder)
        if folder.exists():
            with writing.locked(folder):  # another run may be halfway through its files
                _require_free(names, earlier.plan(folder, run, names))


def publish_report(report: Report, staged: Path, folder: Path, run: CurrentRun) -> Report:
    """Move the files in `staged` to `folder`, with report.html and report.json. Return the report as written."""
    with writing.partial_in(folder) as partial:
        staged.mkdir(parents=True, exist_ok=True)
        names = _Names(staged, earlier.plan(folder, run, [REPORT, PAGE, *record.listing(staged)]))
        results = [result.with_files_moved(names.free) for result in report.results]
        plan = earlier.plan(folder, run, [REPORT, PAGE, *record.listing(staged)], staged)  # with the final names
        report = replace(report, results=results, kept=plan.kept, notes=[*plan.notes, *report.notes])
        (staged / PAGE).write_bytes(record.sealed_page(html.render(report).encode()))
        report = record.sealed(replace(report, files=record.listing(staged)), staged, folder)
        (staged / REPORT).write_text(report.to_json(), "utf-8")
        _move_in(staged, partial, plan)
    return report


def publish_tuning(tuning: Tuning, staged: Path, folder: Path, run: CurrentRun) -> Tuning:
    """Move the files in `staged` to `folder`, with report.html and tuning.json. Return the tuning as written."""
    with writing.partial_in(folder) as partial:
        names = _Names(staged, earlier.plan(folder, run, [TUNING, PAGE, *record.listing(staged)]))
        if rewrite := tuning.rewrite:
            rewrite = replace(rewrite, model=names.free(rewrite.model), session_file=names.free(rewrite.session_file))
            tuning = replace(tuning, rewrite=rewrite)
        plan = earlier.plan(folder, run, [TUNING, PAGE, *record.listing(staged)], staged)  # with the final names
        tuning = replace(tuning, kept=plan.kept, notes=[*plan.notes, *tuning.notes])
        if not _obstacle(PAGE, plan):
            tuning = replace(tuning, page=PAGE)
            (staged / PAGE).write_bytes(record.sealed_page(html.render_tuning(tuning).encode()))
        tuning = record.sealed(tuning, staged, folder)
        (staged / TUNING).write_text(tuning.to_json(), "utf-8")
        _move_in(staged, partial, plan)
    return tuning


def withdraw_outdated(folder: Path, run: CurrentRun) -> list[str]:
    """Remove results whose model has changed since. Return the notes that say where their fixes were moved."""
    notes = []
    with contextlib.suppress(OSError):
        if record.read_all(folder):
            with writing.locked(folder):
                plan = earlier.plan_withdrawal(folder, run)
                notes = plan.notes
                plan.carry_out()
            folder.rmdir()
    return notes


class _Names:
    """Renames staged files that would overwrite a file of the user's, such as their own session.json."""

    def __init__(self, staged: Path, plan: Plan) -> None:
        self._plan = plan
        self._staged = staged
        self._renamed: dict[str, str] = {}

    def free(self, name: str | None) -> str | None:
        """Return a path for a staged file or folder that is free in the results folder, renaming it if needed.

        Examples of new paths are `session.new.json`, `findings/1.new` and `new/model.fixed.onnx`.
        """
        if name and name not in self._renamed:
            self._renamed[name] = self._moved(PurePosixPath(name)).as_posix()
        return name and self._renamed[name]

    def _moved(self, old: PurePosixPath) -> PurePosixPath:
        source = self._staged / old
        endings = [f"/{name}" for name in record.listing(source)] if source.is_dir() else ["", ".data"]
        endings = [ending for ending in endings if Path(f"{source}{ending}").exists()]
        new = old
        while self._is_taken(new, endings):
            if source.is_dir():
                new = new.with_name(f"{new.name}.new")
            elif old.suffix == ".onnx":  # it keeps its name, by which it finds its external data
                new = new.parent / "new" / new.name
            else:
                new = new.with_suffix(f".new{new.suffix}")
        for ending in endings if new != old else ():
            os.renames(f"{source}{ending}", f"{self._staged / new}{ending}")
        return new

    def _is_taken(self, place: PurePosixPath, endings: Iterable[str]) -> bool:
        """Return True if a path is occupied. A blocked parent folder is ignored, as renaming would not help."""
        obstacles = (_obstacle(f"{place}{ending}", self._plan) for ending in endings)
        return any(found and found not in place.parents for found in obstacles)


def _obstacle(name: str, plan: Plan) -> PurePosixPath | None:
    """Return the existing file or link that prevents writing `name` in the results folder, or None."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        path = plan.folder / parent
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            return parent
    return PurePosixPath(name) if os.path.lexists(plan.folder / name) and name not in plan.freed else None


def _require_free(names: Iterable[str], plan: Plan) -> None:
    for name in names:
        if found := _obstacle(name, plan):
            path = plan.folder / found
            raise UsageError(f"{path} was not written by ortcheck; move it, or choose another folder with --out.")


def _move_in(staged: Path, partial: Path, plan: Plan) -> None:
    """Replace the earlier results with the staged files. Everything that can be checked is checked first."""
    folder, names = plan.folder, record.listing(staged)
    _require_free(names, plan)
    for parent in {(folder / name).parent for name in (*plan.freed, *names)}:
        writing.require_writable(parent)
    ready = Path(shutil.move(staged, partial / writing.RESULTS))
    plan.carry_out()
    # The JSON record goes first. If the run is killed here, the next one can still recognize every file by its hash.
    for name in sorted(names, key=lambda name: name not in (REPORT, TUNING)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(folder / name)
