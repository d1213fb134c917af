"""Writes into a folder of the user's: one run at a time, and with no file left half written."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from ortcheck.errors import UsageError
from ortcheck.runtime import scratch

_LOCK = ".ortcheck.lock"
_PARTIAL = ".partial-"
# All that a partial folder ever holds:
RESULTS = "results"
SUMMARY = "summary"


def real(path: Path) -> Path:
    """Like `Path.resolve`, which raises on a loop of links."""
    return Path(os.path.realpath(path))


def is_read(path: Path, named: Collection[Path]) -> bool:
    """Whether the run reads this file: as one that is named, as its weights, or as a sample in a named folder."""
    path = real(path)
    # The paths that a user could name to have this file read.
    ways_to_name = {path, path.with_name(path.name.removesuffix(".data"))}
    if path.suffix.lower() in (".npy", ".npz", ".pb"):
        ways_to_name.add(path.parent)
        if path.parent.name.startswith("test_data_set_"):
            ways_to_name.add(path.parent.parent)
    return not ways_to_name.isdisjoint(map(real, named))


def require_writable(folder: Path) -> None:
    """Tries the folder, or the one that it would be made in, and leaves nothing behind."""
    with explained(folder):
        nearest = real(folder)
        while not nearest.exists() and not nearest.is_symlink():
            nearest = nearest.parent
        tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def explained(place: Path) -> Iterator[None]:
    """Trouble with the disk becomes one line."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or "the copy failed"
        raise UsageError(f"cannot write to {place}: {reason}; free some space or choose another place.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock's file is there only meanwhile."""
    from filelock import FileLock

    with FileLock(folder / _LOCK, mode=0o666):
        try:
            _remove_abandoned(folder)
            yield
        finally:
            # A run that waits on this file notices that it is gone, and makes another.
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


@contextlib.contextmanager
def partial_in(folder: Path) -> Iterator[Path]:
    """Locks the folder, and gives a place from which a finished file moves into it in one step."""
    with explained(folder):
        home = real(folder)
        is_new = not home.exists()
        home.mkdir(parents=True, exist_ok=True)
        try:
            with locked(home), scratch.folder(_PARTIAL, home) as partial:
                yield partial
        finally:
            if is_new:
                with contextlib.suppress(OSError):  # it is not empty, unless the writing failed
                    home.rmdir()


def _remove_abandoned(folder: Path) -> None:
    """A partial folder exists only under the lock, so one that is here now was left by a run that was killed."""
    for path in folder.glob(f"{_PARTIAL}*"):
        if not re.fullmatch(r"[a-z0-9_]{8}", path.name.removeprefix(_PARTIAL)):  # as tempfile names them
            continue
        with contextlib.suppress(OSError):
            if {inner.name for inner in path.iterdir()} <= {RESULTS, SUMMARY}:
                shutil.rmtree(path)
