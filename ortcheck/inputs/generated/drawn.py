"""Samples, sorted by whether the unoptimized model runs on them."""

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
class Drawn:
    """Samples, with what the unoptimized model made of each."""

    accepted: dict[Sample, Values] = field(default_factory=dict)
    rejected: dict[Sample, Failure] = field(default_factory=dict)
    failure: Failure | None = None
    """Why the model does not load."""
    failed_sizes: dict[str, Sample] = field(default_factory=dict)
    """For each named size that the model is known not to take, by its option, a rejected sample of that size."""

    def attempt(self, model: Model, runtime: Runtime, samples: Sequence[Sample]) -> None:
        """Run the samples in one trial, and file each as accepted or rejected."""
        outcome = runtime.run(model.source or model, samples)
        self.failure = outcome.failure
        for sample, result in outcome.runs.items():
            if isinstance(result, Failure):
                self.reject(sample, result)
                continue
            for name in model.index.outputs:
                if name not in result:
                    raise UncheckedError(
                        f"numpy cannot hold the type of output {name!r}; cast it to float in the model."
                    )
            logger.debug("accepted %s: %s", sample.name, _shapes_of(sample))
            self.accepted[sample] = result

    @property
    def usual(self) -> list[Sample]:
        """The accepted samples, edge samples aside."""
        return [sample for sample in self.accepted if sample.origin is not Origin.EDGE]

    def add(self, accepted: Mapping[Sample, Values]) -> None:
        """Add samples that ran. Edge samples stay last."""
        both = {**self.accepted, **accepted}
        self.accepted = {sample: both[sample] for sample in sorted(both, key=lambda one: one.origin is Origin.EDGE)}

    def reject(self, sample: Sample, failure: Failure) -> None:
        """File a sample as one that the model does not take."""
        logger.debug("rejected %s: %s: %s", sample.name, _shapes_of(sample), failure.summary)
        self.rejected[sample] = failure


@dataclass
class Survey(Drawn):
    """Shows at which sizes of each dynamic axis the model runs."""

    sizes: dict[str, dict[int, Sample]] = field(default_factory=dict)
    """For each axis, samples that differ in its size alone."""


def _shapes_of(sample: Sample) -> str:
    parts = []
    for name, value in sample.values.items():
        if isinstance(value, list):
            parts.append(f"{name} (a sequence of {len(value)})")
        else:
            parts.append(f"{name} {shapes.text(np.shape(value))}")
    return ", ".join(parts)
