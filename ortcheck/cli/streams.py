"""Standard output and standard error that may be closed or full. Neither must change the exit status."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast


class _Forgiving:
    """A stream that remembers the first error of writing, in place of raising it, and drops the rest of the text."""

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
    """Output that is lost gets one line on standard error, unless its reader left on purpose, as `head` does."""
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
    """In this order each gets its own number back, which the next file or pipe would otherwise take."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace"))
