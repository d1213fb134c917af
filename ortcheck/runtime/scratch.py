"""Temporary folders that go away however ortcheck ends, without making it slow to stop."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# It waits for a line, or for the pipe to close as it does when ortcheck is killed.
_SWEEP = "import sys; sys.stdin.readline(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_PATIENCE = 0.3  # seconds; deleting gigabytes takes several


@contextlib.contextmanager
def folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SWEEP, path.absolute()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    is_stopped = False
    try:
        yield path
    except (KeyboardInterrupt, SystemExit):
        is_stopped = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            sweeper.communicate(b"\n", _PATIENCE)
        raise
    finally:
        if not is_stopped:
            shutil.rmtree(path, ignore_errors=True)
            sweeper.kill()
            sweeper.communicate()
