"""Keep a closed or full standard output or standard error from changing the exit status."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast


class _Forgiving:
    """A stream wrapper that records the first write error instead of raising it, and discards later text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # Python flushes the stream once more at exit.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Suppress write errors on standard output and standard error for the length of the block.

    Lost output is reported with one line on standard error. A closed pipe, as with `| head`, is not reported.
    """
    _reopen_closed()
    output = _Forgiving(sys.stdout)
    errors = _Forgiving(sys.stderr)
    with contextlib.redirect_stdout(cast(TextIO, output)), contextlib.redirect_stderr(cast(TextIO, errors)):
        try:
            yield
        finally:
            output.flush()
            if output.error and not isinstance(output.error, BrokenPipeError):
                reason = output.error.strerror
                print(f"ortcheck: cannot write to standard output: {reason}; send it elsewhere.", file=sys.stderr)
            errors.flush()


def _reopen_closed() -> None:
    """Connect each closed standard stream to the null device.

    Opening them in order restores descriptors 0, 1 and 2, which the next file or pipe would otherwise take.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace"))
