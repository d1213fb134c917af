"""Write into a user's folder safely: one run at a time, and with no file left half written."""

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
    """Resolve links in a path. Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def is_read(path: Path, named: Collection[Path]) -> bool:
    """Return True if the run reads a file: as a `named` path, as a model's external data, or as a sample."""
    path = real(path)
    # The paths that a user could name to have this file read.
    ways_to_name = {path, path.with_name(path.name.removesuffix(".data"))}
    if path.suffix.lower() in (".npy", ".npz", ".pb"):
        ways_to_name.add(path.parent)
        if path.parent.name.startswith("test_data_set_"):
            ways_to_name.add(path.parent.parent)
    return not ways_to_name.isdisjoint(map(real, named))


def require_writable(folder: Path) -> None:
    """Raise `UsageError` unless the folder, or its nearest existing parent, is writable."""
    with explained(folder):
        nearest = real(folder)
        while not nearest.exists() and not nearest.is_symlink():
            nearest = nearest.parent
        tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def explained(place: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a one-line `UsageError` that names `place`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or "the copy failed"
        raise UsageError(f"cannot write to {place}: {reason}; free some space or choose another place.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder against other ortcheck runs for the length of the block. The lock file is removed afterwards."""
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
    """Lock the folder, and yield a temporary folder inside it from which files can be moved atomically."""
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
    """Delete temporary folders left by killed runs. They exist only under the lock, so none can be in use."""
    for path in folder.glob(f"{_PARTIAL}*"):
        if not re.fullmatch(r"[a-z0-9_]{8}", path.name.removeprefix(_PARTIAL)):  # as tempfile names them
            continue
        with contextlib.suppress(OSError):
            if {inner.name for inner in path.iterdir()} <= {RESULTS, SUMMARY}:
                shutil.rmtree(path)
