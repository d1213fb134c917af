"""Defines tolerances: fixed limits on the outputs' error, which a comparison can use instead of measured noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ortcheck.compare.metrics.difference import close, difference_of
from ortcheck.config.settings import Settings
from ortcheck.runtime.trial import Sample, Values

Runs = Mapping[Sample, tuple[Values, Values]]
"""The baseline's outputs and the candidate's outputs, in that order, for each sample."""


class Tolerance(ABC):
    """A rule for how far the candidate's outputs may be from the baseline's."""

    @abstractmethod
    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        """Return the outputs that exceed the tolerance for each sample, mapped to a description that may be empty."""


def _rejected_unless(runs: Runs, accepts: Callable[[Any, Any], bool]) -> dict[Sample, dict[str, str]]:
    """Return, for each sample, the outputs for which `accepts(want, got)` is false, with empty descriptions."""
    found = {}
    for sample, (want, got) in runs.items():
        found[sample] = {name: "" for name in want if not accepts(want[name], got.get(name))}
    return found


@dataclass(frozen=True)
class AllClose(Tolerance):
    """The tolerance that the user set with `--atol` and `--rtol`."""

    atol: float
    rtol: float

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        return _rejected_unless(runs, lambda want, got: close(want, got, self.atol, self.rtol))


@dataclass(frozen=True)
class MaxRelativeError(Tolerance):
    """A limit on the max error as a fraction of each output's largest value. Integers and labels must be equal."""

    share: float

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        return _rejected_unless(runs, lambda want, got: difference_of(want, got).size <= self.share)


@dataclass(frozen=True)
class WithMargins(Tolerance):
    """A tolerance that accepts what `usual` accepts, and also an extra absolute error in certain outputs."""

    usual: Tolerance
    margins: Mapping[str, Mapping[str, float]]
    """The absolute error that is allowed, by sample name and then by output name."""

    def rejected(self, runs: Runs) -> dict[Sample, dict[str, str]]:
        found = {}
        for sample, names in self.usual.rejected(runs).items():
            want, got = runs[sample]
            margins = self.margins.get(sample.name, {})
            found[sample] = {
                name: how
                for name, how in names.items()
                if not close(want[name], got.get(name), margins.get(name, 0), 0)
            }
        return found


def given_in(settings: Settings) -> AllClose | None:
    """Return the tolerance set by `--atol` and `--rtol`, or None if the user gave neither."""
    if settings.atol is None and settings.rtol is None:
        return None
    return AllClose(settings.atol or 0, settings.rtol or 0)


def for_optimizers(settings: Settings) -> AllClose | None:
    """Return the user's tolerance for comparing optimized with unoptimized runs, or None if none applies.

    A tolerance that is given together with `--expected` or `--reference` is meant for that comparison only. It must not
    hide an optimizer's fault.
    """
    return None if settings.expected or settings.reference else given_in(settings)
