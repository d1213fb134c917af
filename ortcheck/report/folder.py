"""Moves finished results into their folder, in place of those of an earlier run and of nothing else.

`named` are the files and folders that the run reads. They are never replaced or removed, whoever wrote them.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ortcheck.errors import UsageError
from ortcheck.report import record, writing
from ortcheck.report.record import PAGE, REPORT, TUNING
from ortcheck.report.render import html
from ortcheck.results import SESSION, Report, Result
from ortcheck.tuning_results import Tuning


def require_room(folder: Path, names: Iterable[str], named: Collection[Path]) -> None:
    """Refuses a folder that cannot take files of these names, before any work is done."""
    with writing.explained(folder):
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file; name a folder with --out.")
        writing.require_writable(folder)
        if folder.exists():
            with writing.locked(folder):  # another run may be halfway through its files
                _require_free(folder, names, _replaceable(folder, named))


def publish_report(report: Report, staged: Path, folder: Path, named: Collection[Path]) -> Report:
    """Moves the files in `staged` to `folder`, with report.html and report.json. Returns the report as written."""
    with writing.partial_in(folder) as partial:
        ours = _replaceable(folder, named)
        staged.mkdir(parents=True, exist_ok=True)
        results = [_rename_around_user_files(result, staged, folder, ours) for result in report.results]
        report = replace(report, results=results)
        page = html.render(report).encode()
        (staged / PAGE).write_bytes(record.sealed_page(page))
        report = replace(report, files=record.listing(staged))
        report = record.sealed(report, staged)
        (staged / REPORT).write_text(report.to_json(), "utf-8")
        _move_in(staged, partial, folder, ours)
    return report


def publish_tuning(tuning: Tuning, staged: Path, folder: Path, named: Collection[Path]) -> Tuning:
    """Moves the files in `staged` to `folder`, with report.html and tuning.json. Returns the tuning as written."""
    with writing.partial_in(folder) as partial:
        ours = _replaceable(folder, named)
        tuning = _without_blocked_rewrite(tuning, staged, folder, ours)
        if not _obstacle(folder, PAGE, ours):
            tuning = replace(tuning, page=PAGE)
            (staged / PAGE).write_bytes(record.sealed_page(html.render_tuning(tuning).encode()))
        tuning = record.sealed(tuning, staged)
        (staged / TUNING).write_text(tuning.to_json(), "utf-8")
        _move_in(staged, partial, folder, ours)
    return tuning


def _without_blocked_rewrite(tuning: Tuning, staged: Path, folder: Path, ours: Collection[Path]) -> Tuning:
    """The options are what was asked for, so a file of the user's in the way of the rewritten model stops only that."""
    names = [name for name in record.listing(staged) if name != SESSION]
    blocking = next(filter(None, (_obstacle(folder, name, ours) for name in names)), None)
    if tuning.rewrite is None or blocking is None:
        return tuning
    for name in names:
        (staged / name).unlink()
    note = f"It was not written, as {blocking} is not ortcheck's to replace; choose another folder with --out."
    return replace(tuning, rewrite=replace(tuning.rewrite, model=None, session_file=None, notes=[note]))


def withdraw_if_outdated(folder: Path, models: Collection[Path], named: Collection[Path]) -> None:
    """An earlier run's fixes must not outlive the model that they were made for. `models` were checked just now."""
    if not record.read_report(folder):
        return
    with contextlib.suppress(OSError):
        with writing.locked(folder):
            if not _is_outdated(folder, models):
                return
            _remove(_replaceable(folder, named), folder)
        folder.rmdir()


def _is_outdated(folder: Path, models: Collection[Path]) -> bool:
    """Whether the folder has a result for a model that no longer exists as it was checked."""
    from ortcheck.graph.load import data_changed_since, sha256

    earlier = record.read_report(folder)
    if earlier is None:
        return False
    results = earlier.content["results"]
    earlier_models = [Path(str(result["model"])) for result in results]
    written = earlier.path.stat().st_mtime
    current_hashes = []
    for path in {*models, *earlier_models}:
        if path.is_file() and not data_changed_since(path, written):
            current_hashes.append(sha256(path))
    return any(result["sha256"] not in current_hashes for result in results)


def _replaceable(folder: Path, named: Collection[Path]) -> list[Path]:
    """The files that an earlier run wrote, that are unchanged, and that this run does not read."""
    return [path for path in record.proved_files(folder) if not writing.is_read(path, named)]


def _obstacle(folder: Path, name: str, ours: Collection[Path]) -> Path | None:
    """What a file of this name would destroy, or could not get past."""
    for parent in reversed(Path(name).parents[:-1]):
        path = folder / parent
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            return path
    if os.path.lexists(folder / name) and folder / name not in ours:
        return folder / name
    return None


def _require_free(folder: Path, names: Iterable[str], ours: Collection[Path]) -> None:
    for name in names:
        if path := _obstacle(folder, name, ours):
            raise UsageError(f"{path} is not ortcheck's to replace; move it, or choose another folder with --out.")


def _rename_around_user_files(result: Result, staged: Path, folder: Path, ours: Collection[Path]) -> Result:
    """The session.json that the user ships may be here, or an issue.md that they have worked on.

    A fault must still be reported, so the new ones go beside them: `session.new.json`, `findings/1.new`.
    """

    def is_taken(place: Path, contents: list[str]) -> bool:
        for name in contents:
            obstacle = _obstacle(folder, (place / name).as_posix(), ours)
            if obstacle and obstacle.is_relative_to(folder / place):  # no new name gets past one further up
                return True
        return False

    def moved(name: str | None) -> str | None:
        if name is None:
            return None
        source = staged / name
        place = Path(name)
        if source.is_dir():
            while is_taken(place, record.listing(source)):
                place = place.with_name(f"{place.name}.new")
        else:
            while is_taken(place, ["."]):
                place = place.with_suffix(f".new{place.suffix}")
        source.replace(staged / place)
        return place.as_posix()

    findings = [replace(finding, reproducer=moved(finding.reproducer)) for finding in result.findings]
    fixes = [replace(fix, session_file=moved(fix.session_file)) for fix in result.fixes]
    return replace(result, findings=findings, fixes=fixes)


def _move_in(staged: Path, partial: Path, folder: Path, ours: list[Path]) -> None:
    """All that can be foreseen to fail comes before the earlier results go."""
    names = record.listing(staged)
    _require_free(folder, names, ours)
    touched = [*ours, *(folder / name for name in names)]
    for parent in {path.parent for path in touched}:
        writing.require_writable(parent)
    ready = Path(shutil.move(staged, partial / writing.RESULTS))
    _remove(ours, folder)
    # The record goes first, so that a run that is killed here leaves no file that the next cannot prove its own.
    for name in sorted(names, key=lambda name: name not in (REPORT, TUNING)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(folder / name)


def _remove(paths: list[Path], folder: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()
