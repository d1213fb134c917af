"""Limits on outputs, which take the place of measured noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ortcheck.compare.metrics.difference import close, difference_of
from ortcheck.config.settings import Settings
from ortcheck.runtime.trial import Sample, Values

Runs = Mapping[Sample, tuple[Values, Values]]
"""For each sample, the outputs of the reference and of the candidate."""


class Tolerance(ABC):
    """Says how far the outputs may be from the reference's."""

    @abstractmethod
    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        """Return the outputs of each sample that are too far off. Each may come with words that say how."""


def _unless(runs: Runs, accepts: Callable[[Any, Any], bool]) -> dict[Sample, dict[str, str]]:
    found = {}
    for sample, (want, got) in runs.items():
        found[sample] = {name: "" for name in want if not accepts(want[name], got.get(name))}
    return found


@dataclass(frozen=True)
class AllClose(Tolerance):
    """The user's `--atol` and `--rtol`."""

    atol: float
    rtol: float

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        return _unless(runs, lambda want, got: close(want, got, self.atol, self.rtol))


@dataclass(frozen=True)
class ShareOfPeak(Tolerance):
    """No element may be off by more than this, and no label may change."""

    share: float

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        return _unless(runs, lambda want, got: difference_of(want, got).size <= self.share)


@dataclass(frozen=True)
class WithMargins(Tolerance):
    """A tolerance that is wider for some outputs of some samples."""

    usual: Tolerance
    margins: Mapping[str, Mapping[str, float]]
    """Absolute distances, by the name of the sample and then of the output."""

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        found = {}
        for sample, names in self.usual.rejected(runs).items():
            (want, got), margins = runs[sample], self.margins.get(sample.name, {})
            found[sample] = {
                name: how
                for name, how in names.items()
                if not close(want[name], got.get(name), margins.get(name, 0), 0)
            }
        return found


def given_in(settings: Settings) -> AllClose | None:
    """None if the user gave no tolerance."""
    if settings.atol is None and settings.rtol is None:
        return None
    return AllClose(settings.atol or 0, settings.rtol or 0)


def for_optimizers(settings: Settings) -> AllClose | None:
    """A tolerance beside `--expected` or `--reference` is meant for those, and must not excuse an optimizer."""
    return None if settings.expected or settings.reference else given_in(settings)
