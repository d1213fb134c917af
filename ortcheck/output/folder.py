"""Moves finished results into place. It replaces only what an earlier run wrote, and leaves no file half written."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError
from ortcheck.render import html, junit, markdown
from ortcheck.results import SESSION, Report, Tuning
from ortcheck.runtime import scratch

REPORT = "report.json"
PAGE = "report.html"
TUNING = "tuning.json"


def refuse_clashes(summaries: Collection[Path], out: Path | None, named: Collection[Path]) -> None:
    """Before any work is done."""
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"--out: {out} is a file; name a folder.")
    for path in summaries:
        if path.is_dir() or any(path.resolve() == other.resolve() for other in named):
            raise UsageError(f"{path} is a folder or one of the inputs; name another file to write.")


def publish_report(report: Report, staged: Path, folder: Path, named: Collection[Path]) -> Report:
    """`named` are the files of the command line, which are never replaced or deleted."""
    staged.mkdir(parents=True, exist_ok=True)
    _step_aside(report, staged, folder, named)
    (staged / PAGE).write_text(html.render(report), "utf-8")
    report = replace(report, files=_listing(staged))
    (staged / REPORT).write_text(report.to_json(), "utf-8")
    _publish(staged, folder, named)
    return report


def _step_aside(report: Report, staged: Path, folder: Path, named: Collection[Path]) -> None:
    """The session.json that the user ships, and checks with, may be here. A fault in it must still be reported."""
    ours = _written_earlier(folder, named)
    for result in report.results:
        for place, fix in enumerate(result.fixes):
            if fix.session_file:
                name = Path(fix.session_file)
                while (folder / name).exists() and folder / name not in ours:
                    name = name.with_suffix(".new.json")
                (staged / fix.session_file).replace(staged / name)
                result.fixes[place] = replace(fix, session_file=name.as_posix())


def publish_tuning(tuning: Tuning, staged: Path, folder: Path, named: Collection[Path]) -> None:
    (staged / TUNING).write_text(tuning.to_json(), "utf-8")
    _publish(staged, folder, named)


def write_summaries(report: Report, as_junit: Path | None, as_markdown: Path | None) -> None:
    for path, render in ((as_junit, junit.render), (as_markdown, markdown.render)):
        if path and path.exists() and not path.is_file():  # such as a pipe or a terminal
            with contextlib.suppress(BrokenPipeError):
                path.write_text(render(report), "utf-8")
        elif path and path.is_symlink() and path.exists() and os.path.samestat(path.stat(), os.fstat(1)):
            sys.stdout.write(render(report))  # /dev/stdout, led into a file that the report goes to next
        elif path:
            with _beside(path.resolve().parent) as partial:
                (partial / "summary").write_text(render(report), "utf-8")
                (partial / "summary").replace(path.resolve())


def _listing(staged: Path) -> list[str]:
    return sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())


def _publish(staged: Path, folder: Path, named: Collection[Path]) -> None:
    with _beside(folder) as partial, _locked(folder):
        ours, files = _written_earlier(folder, named), _listing(staged)
        for name in files:
            if (folder / name).exists() and folder / name not in ours:
                raise UsageError(f"{folder / name} is not ortcheck's to replace; choose another folder with --out.")
        ready = Path(shutil.move(staged, partial / "results"))
        _remove(ours, folder)
        for name in sorted(files, key=lambda name: name == REPORT):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(folder / name)


@contextlib.contextmanager
def _beside(folder: Path) -> Iterator[Path]:
    """A place to finish files in, from which each then moves into `folder` in one step."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with scratch.folder(".partial-", folder) as partial:
            yield partial
    except OSError as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        reason = error.strerror or "the copy failed"
        raise UsageError(f"cannot write to {folder}: {reason}; free some space or choose another place.") from None


def withdraw_if_outdated(folder: Path, models: Collection[Path], named: Collection[Path]) -> None:
    """An earlier run's fixes must not outlive the model that they were made for. `models` were checked just now."""
    if not (earlier := read_report(folder)):
        return
    from ortcheck.graph.load import data_changed_since, sha256

    paths = {*models, *(Path(str(result.get("model"))) for result in earlier["results"])}
    written = (folder / REPORT).stat().st_mtime
    standing = {sha256(path) for path in paths if path.is_file() and not data_changed_since(path, written)}
    if {result.get("sha256") for result in earlier["results"]} - standing:
        with _locked(folder), contextlib.suppress(OSError):
            _remove(_written_earlier(folder, named), folder)
            folder.rmdir()


def read_report(folder: Path) -> dict[str, Any] | None:
    try:
        report = json.loads((folder / REPORT).read_bytes())
        return dict(report) if isinstance(report["files"], list) and isinstance(report["results"], list) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _written_earlier(folder: Path, named: Collection[Path]) -> list[Path]:
    """The report comes first, so that it never lists a file that is gone."""
    earlier = read_report(folder)
    paths = [folder / str(name) for name in dict.fromkeys([REPORT, *earlier["files"]])] if earlier else []
    paths += [folder / TUNING, folder / SESSION] if (folder / TUNING).is_file() else []
    kept = [path.resolve() for path in named]
    kept += [path.with_name(f"{path.name}.data") for path in kept]
    inside = (path for path in paths if path.resolve().is_relative_to(folder.resolve()))
    return [path for path in inside if not any(map(path.resolve().is_relative_to, kept))]


def _remove(paths: list[Path], folder: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock

    digest = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir()) / f"ortcheck-{digest}.lock", mode=0o666):
        yield
