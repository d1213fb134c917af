"""Holds samples, separated into those that the unoptimized model accepts and those that it rejects."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values

logger = logging.getLogger(__name__)


@dataclass
class SampleResults:
    """A set of samples, with the unoptimized model's outputs if it accepted a sample, or else its failure."""

    accepted: dict[Sample, Values] = field(default_factory=dict)
    rejected: dict[Sample, Failure] = field(default_factory=dict)
    failure: Failure | None = None
    """The reason why the model does not load, or None if it loads."""
    failed_sizes: dict[str, Sample] = field(default_factory=dict)
    """For each `--dim` or `--shape` size at which the model fails, a rejected sample, keyed by the option text."""

    def attempt(self, model: Model, runtime: Runtime, samples: Sequence[Sample]) -> None:
        """Run the samples on the unoptimized model in one trial, and record each as accepted or rejected."""
        outcome = runtime.run(model.source or model, samples)
        self.failure = outcome.failure
        for sample, result in outcome.runs.items():
            if isinstance(result, Failure):
                self.reject(sample, result)
                continue
            for name in model.index.outputs:
                if name not in result:
                    raise UncheckedError(
                        f"output {name!r} has a type that numpy does not support; cast it to float in the model."
                    )
            logger.debug("accepted %s: %s", sample.name, _shapes_of(sample))
            self.accepted[sample] = result

    @property
    def usual(self) -> list[Sample]:
        """The accepted samples, excluding edge-case samples."""
        return [sample for sample in self.accepted if sample.origin is not Origin.EDGE]

    def add(self, accepted: Mapping[Sample, Values]) -> None:
        """Add accepted samples with their outputs, keeping edge-case samples at the end."""
        both = {**self.accepted, **accepted}
        self.accepted = {sample: both[sample] for sample in sorted(both, key=lambda one: one.origin is Origin.EDGE)}

    def reject(self, sample: Sample, failure: Failure) -> None:
        """Record that the model rejects the sample with this failure."""
        logger.debug("rejected %s: %s: %s", sample.name, _shapes_of(sample), failure.summary)
        self.rejected[sample] = failure


@dataclass
class SizeSweep(SampleResults):
    """Samples that vary one dynamic axis at a time, to show at which sizes the model runs."""

    sizes: dict[str, dict[int, Sample]] = field(default_factory=dict)
    """The samples by axis name, and then by the size of that axis."""


def _shapes_of(sample: Sample) -> str:
    parts = []
    for name, value in sample.values.items():
        if isinstance(value, list):
            parts.append(f"{name} (a sequence of {len(value)})")
        else:
            parts.append(f"{name} {shapes.text(np.shape(value))}")
    return ", ".join(parts)
