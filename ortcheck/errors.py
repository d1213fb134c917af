"""The errors that ortcheck raises. A fault in a model is a finding, never an error."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_NAMES = 8


class UsageError(ValueError):
    """Bad usage or an unreadable file. The message is one line: the cause, then the next step."""


class UncheckedError(Exception):
    """The check cannot go on, through no fault of an optimizer. It ends in the verdict `unchecked`."""


class UnsupportedError(UncheckedError):
    """The runtime lacks something that the model needs in order to load or run."""

    def __init__(self, lack: str, detail: str, remedy: str) -> None:
        super().__init__(f"this runtime lacks {lack} that the model needs ({detail}); {remedy}.")
        self.lack = lack


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(known)
    if close := get_close_matches(word, names, n=1):
        return f"did you mean {close[0]!r}?"
    if not names:
        return "there are none."
    listed = ", ".join(map(repr, names[:_MAX_NAMES]))
    if len(names) > _MAX_NAMES:
        return f"choose from {listed}, ..."
    return f"choose from {listed}."
