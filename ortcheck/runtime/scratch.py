"""Temporary folders that go away however ortcheck ends, without making it slow to stop."""

import contextlib
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

# It waits for a line, or for the pipe to close as it does when ortcheck is killed.
_SWEEPER = "import sys; sys.stdin.readline(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_WAIT_FOR_SWEEPER = 0.3  # seconds; deleting gigabytes takes several


@contextlib.contextmanager
def folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A new folder that lasts for the block. If ortcheck is stopped or killed, a sweeper process deletes it."""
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
