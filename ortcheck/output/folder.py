"""Moves finished results into place. It replaces only what an earlier run wrote, and leaves no file half written."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError

REPORT = "report.json"


def listing(staged: Path) -> list[str]:
    return sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())


def publish(staged: Path, folder: Path, named: Collection[Path]) -> None:
    """`named` are the files of the command line, which are never replaced or deleted."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Beside their place, so that each file then moves in one step.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial, _locked(folder):
            ours, files = _written_earlier(folder, named), listing(staged)
            for name in files:
                if (folder / name).exists() and folder / name not in ours:
                    raise UsageError(f"{folder / name} is not ortcheck's to replace; choose another folder with --out.")
            ready = Path(shutil.move(staged, Path(partial) / "results"))
            _remove(ours, folder)
            for name in sorted(files, key=lambda name: name == REPORT):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (ready / name).replace(folder / name)
    except OSError as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        reason = error.strerror or "the copy failed"
        raise UsageError(f"cannot write to {folder}: {reason}; free some space or choose another with --out.") from None


def withdraw_if_outdated(folder: Path, hashes: Collection[str], named: Collection[Path]) -> None:
    """An earlier run's fixes must not outlive the model that they were made for."""
    if (earlier := _earlier_report(folder)) and {result.get("sha256") for result in earlier["results"]} - set(hashes):
        with _locked(folder), contextlib.suppress(OSError):
            _remove(_written_earlier(folder, named), folder)
            folder.rmdir()


def _earlier_report(folder: Path) -> dict[str, Any] | None:
    try:
        report = json.loads((folder / REPORT).read_bytes())
        return dict(report) if isinstance(report["files"], list) and isinstance(report["results"], list) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _written_earlier(folder: Path, named: Collection[Path]) -> list[Path]:
    """The report comes first, so that it never lists a file that is gone."""
    earlier = _earlier_report(folder)
    paths = [folder / str(name) for name in dict.fromkeys([REPORT, *earlier["files"]])] if earlier else []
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
