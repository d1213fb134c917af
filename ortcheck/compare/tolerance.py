"""Limits on outputs, which take the place of measured noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ortcheck.compare.difference import close, difference_of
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


@dataclass(frozen=True)
class ShareOfPeak:
    """No element may be off by more than this, and no label may change."""

    share: float

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        return difference_of(want, got).size <= self.share


@dataclass(frozen=True)
class WithMargins:
    """A tolerance that is wider for some outputs of some samples."""

    usual: Tolerance
    margins: Mapping[str, Mapping[str, float]]
    """Absolute distances, by the name of the sample and then of the output."""

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        margin = self.margins.get(sample.name, {}).get(output, 0)
        return self.usual.accepts(sample, output, want, got) or close(want, got, margin, 0)


def given_in(settings: Settings) -> AllClose | None:
    """None if the user gave no tolerance."""
    if settings.atol is None and settings.rtol is None:
        return None
    return AllClose(settings.atol or 0, settings.rtol or 0)
