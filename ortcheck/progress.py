"""Defines how the work tells the command line what it is doing."""

from collections.abc import Callable
from itertools import count

Progress = Callable[[str], None]
"""A function that is called with a short description of each stage of the work as it starts."""


class Announcement(str):
    """A progress message that stays on the screen: a verdict that is known before the report is ready."""

    __slots__ = ()


def silent(_: str) -> None:
    """Show no progress."""


def counting(progress: Progress, step: str, limit: int) -> Callable[[], None]:
    """Return a function to call before each trial of a long step. It shows how many of at most `limit` have started."""
    numbers = count(1)
    return lambda: progress(f"{step}, trial {min(next(numbers), limit)} of at most {limit}")
