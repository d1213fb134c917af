"""Show the current step on standard error: as a spinner on a terminal, and as log lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from ortcheck.progress import Announcement, Progress
from ortcheck.report.render.words import printable

QUIET_SECONDS = 5.0
"""A run that is shorter than this writes no progress lines."""
_SECONDS_BETWEEN_LINES = 2
_SECONDS_BEFORE_ANNOUNCING = 0.5  # a report that follows at once needs no announcement
_SECONDS_TO_REPEAT = 30  # some CI services stop a job that stays silent


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    """Yield the function to call with the text of each new step, or with an `Announcement`.

    Nothing is shown until the first call, and a `--verbose` run makes none.
    """
    timers: list[threading.Timer] = []
    with _spinner() if sys.stderr.isatty() else _lines() as show_step:

        def show(text: str) -> None:
            if isinstance(text, Announcement):
                timers.append(threading.Timer(_SECONDS_BEFORE_ANNOUNCING, _print, [text]))
                timers[-1].start()
            else:
                show_step(text)

        try:
            yield show
        finally:
            for timer in timers:
                timer.cancel()


def _print(text: str) -> None:
    # While the spinner runs, it replaces `sys.stderr` with a stream that prints above it.
    print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _spinner() -> Iterator[Progress]:
    """Show the current step as a spinner, which starts with the first step."""
    from rich.console import Console
    from rich.text import Text

    status = Console(stderr=True).status("")
    with contextlib.ExitStack() as running:
        is_started = False

        def show(text: str) -> None:
            nonlocal is_started
            status.update(Text(printable(text)))
            if not is_started:
                running.enter_context(status)
                is_started = True

        yield show


@contextlib.contextmanager
def _lines() -> Iterator[Progress]:
    """Write the current step as a line every few seconds, from a background thread."""
    start = time.monotonic()
    has_ended = threading.Event()
    step = ""

    def show(text: str) -> None:
        nonlocal step
        step = text

    def write_lines() -> None:
        written, written_at = "", start
        wait = QUIET_SECONDS
        while not has_ended.wait(wait):
            now, wait = time.monotonic(), _SECONDS_BETWEEN_LINES
            if step and (step != written or now - written_at >= _SECONDS_TO_REPEAT):
                written, written_at = step, now
                _print(f"[{now - start:.0f} s] {written}")

    writer = threading.Thread(target=write_lines, daemon=True)
    writer.start()
    try:
        yield show
    finally:
        has_ended.set()
        writer.join()
