"""Limits on outputs, which take the place of measured noise."""

from dataclasses import dataclass
from typing import Any, Protocol

from ortcheck.compare.difference import close
from ortcheck.config.settings import Settings
from ortcheck.runtime.trial import Sample


class Tolerance(Protocol):
    """Says how far an output may be from the reference's."""

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        """`want` is the reference's value of that output, and `got` the candidate's."""


@dataclass(frozen=True)
class AllClose:
    """The user's `--atol` and `--rtol`."""

    atol: float
    rtol: float

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        return close(want, got, self.atol, self.rtol)


def given_in(settings: Settings) -> AllClose | None:
    """None if the user gave no tolerance."""
    if settings.atol is None and settings.rtol is None:
        return None
    return AllClose(settings.atol or 0, settings.rtol or 0)
