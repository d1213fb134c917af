"""The exceptions that ortcheck raises. A fault in a model is reported as a finding, never raised."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_MAX_NAMES = 8


class UsageError(ValueError):
    """Bad usage or an unreadable file. The message is one line: the cause, then the next step."""


class UncheckedError(Exception):
    """The check cannot be completed, and no optimizer is to blame. The verdict becomes `unchecked`."""


class UnsupportedError(UncheckedError):
    """The runtime lacks something that the model needs in order to load or run."""

    def __init__(self, lack: str, detail: str, remedy: str) -> None:
        super().__init__(f"this runtime lacks {lack} that the model needs ({detail}); {remedy}.")
        self.lack = lack


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint for a misspelled name: the closest known name, or else a list of valid names."""
    names = list(known)
    if close := get_close_matches(word, names, n=1):
        return f"did you mean {close[0]!r}?"
    if not names:
        return "there are none."
    listed = ", ".join(map(repr, names[:_MAX_NAMES]))
    if len(names) > _MAX_NAMES:
        return f"choose from {listed}, ..."
    return f"choose from {listed}."


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after a model was found to fail. It carries the `Result` or `Refusal` of each job so far."""

    def __init__(self, answers: list[Any]) -> None:
        self.answers = answers
