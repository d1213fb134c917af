"""Create temporary folders that are deleted even if ortcheck is killed, without delaying its exit.

Each folder has a "sweeper": a small background process that deletes the folder if ortcheck is interrupted or dies.
"""

import contextlib
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

# The sweeper waits for a line of input, or for its pipe to close, which happens when ortcheck is killed.
_SWEEPER = "import sys; sys.stdin.readline(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"
# Seconds to wait for the sweeper after an interrupt. Deleting gigabytes takes longer, and finishes in the background.
_WAIT_FOR_SWEEPER = 0.3


@contextlib.contextmanager
def folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Create a temporary folder for the `with` block, and delete it afterwards, even if ortcheck is killed."""
    path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        logger.debug("scratch folder %s", path)
        sweeper = _start_sweeper(path)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    is_stopped = False
    try:
        yield path
    except (KeyboardInterrupt, SystemExit):
        is_stopped = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            sweeper.communicate(b"\n", _WAIT_FOR_SWEEPER)
        raise
    finally:
        if not is_stopped:
            shutil.rmtree(path, ignore_errors=True)
            sweeper.kill()
            sweeper.communicate()


def _start_sweeper(path: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SWEEPER, path.absolute()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that Ctrl-C does not reach it
    )
