"""Says whether a float16 model's outputs are as right as honest rounding leaves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortcheck.checks.float16.ties import Ties
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.difference import GROSS, Difference, difference_of
from ortcheck.compare.judge import compare
from ortcheck.compare.labels import label_outputs
from ortcheck.compare.largest import Measure
from ortcheck.compare.tolerance import Tolerance
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Variant

HARMFUL = 0.03
"""An error beyond this share of an output's peak is a fault, whatever its cause."""


@dataclass(frozen=True)
class _Within:
    """A share of each output's peak."""

    limit: float
    tied: Mapping[Sample, frozenset[str]] = field(default_factory=dict)
    """Outputs that are not judged."""

    def accepts(self, sample: Sample, output: str, want: Any, got: Any) -> bool:
        return output in self.tied.get(sample, ()) or error_of(difference_of(want, got)) <= self.limit


def error_of(difference: Difference) -> float:
    """As a share of the peak. Beside huge values, whose rounding spreads to them, the others may be off by more."""
    if difference.is_integer and not difference.is_discrete:  # pixels or sound
        return difference.overall
    if difference.structural or difference.flips:
        return np.inf
    return max(difference.overall, difference.peak * HARMFUL / GROSS)


@dataclass(frozen=True)
class Judge:
    """Compares candidates with the float32 run of a model."""

    reference: Variant
    ties: Ties
    tolerance: Tolerance | None
    """The user's, which then decides alone."""

    def judge(self, candidate: Variant, samples: Sequence[Sample], limit: float = HARMFUL) -> Judgement:
        """A label that a tie changed is right. A sample on which a tie reaches other outputs is in doubt."""
        comparison = Comparison(self.reference, candidate, samples, self.tolerance or _Within(limit))
        judgement = compare(comparison)
        wrong = [found.sample for found in judgement.mismatches if found.sample and not found.failure]
        graph = candidate.product()
        if self.tolerance or not wrong or not isinstance(graph, Model):
            return judgement

        tied = {sample: self.ties.outputs_after(graph, sample, limit) for sample in wrong}
        if not any(tied.values()):
            return judgement
        judgement = compare(replace(comparison, tolerance=_Within(limit, tied)))
        doubts = {sample: doubt for sample in wrong if (doubt := self._doubt(judgement, sample, tied[sample], limit))}
        agreed = [sample for sample in judgement.agreed if sample not in doubts]
        return replace(judgement, agreed=agreed, doubts=doubts)

    def _doubt(self, judgement: Judgement, sample: Sample, tied: frozenset[str], limit: float) -> str | None:
        labels = label_outputs(self.reference.model)
        for name, error in _errors(judgement, sample).items():
            if name in tied and name not in labels and error > limit:
                return f"float16 rounding tips a close decision, which changes {name}"
        return None


def measure_for(judgement: Judgement) -> Measure | None:
    """Return how this judgement measured an output's error. None if the user's tolerance decided."""
    tolerance = judgement.comparison.tolerance
    if not isinstance(tolerance, _Within):
        return None
    return lambda sample, output, found: 0 if output in tolerance.tied.get(sample, ()) else error_of(found)


def worst_error(judgement: Judgement) -> float:
    """The largest finite error of any output, on the samples that are not in doubt."""
    samples = [sample for sample in judgement.comparison.samples if sample not in judgement.doubts]
    errors = [error for sample in samples for error in _errors(judgement, sample).values()]
    return max(filter(np.isfinite, errors), default=0)


def _errors(judgement: Judgement, sample: Sample) -> dict[str, float]:
    want, got = judgement.reference.outputs(sample), judgement.candidate.outputs(sample)
    if want is None or got is None:
        return {}
    return {name: error_of(difference_of(value, got.get(name))) for name, value in want.items()}
