"""What the searches need to know of an optimizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Outcome, Sample


@dataclass(frozen=True)
class Setting:
    """A switch that can remove a difference while every step stays on."""

    key: str
    value: str
    is_precision: bool = True
    """Whether the default gives up accuracy for speed on purpose."""

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class Choice:
    """How an optimizer is to depart from its defaults."""

    without: frozenset[str] = frozenset()
    settings: frozenset[Setting] = frozenset()

    def plus(self, without: Iterable[str] = (), settings: Iterable[Setting] = ()) -> "Choice":
        newest = {setting.key: setting for setting in (*self.settings, *settings)}
        return Choice(self.without.union(without), frozenset(newest.values()))


class Optimizer(Protocol):
    @property
    def stage(self) -> str:
        """`session`, or the name of an offline tool."""

    @property
    def level(self) -> str:
        """The level at which the result runs."""

    @property
    def patience(self) -> int:
        """How many smaller models it is worth trying on the way to a reproducer."""

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        """Steps to leave out, in running order: first the likely ones, then wider and wider lists."""

    def settings(self, model: Model) -> list[Setting]:
        """Those that can matter to this model."""

    def apply(self, model: Model, samples: Sequence[Sample], choice: Choice, timeout: float | None = None) -> Outcome:
        """Optimize and run."""
