"""Outputs that were computed elsewhere, as by the framework that a model was exported from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Recorded(Variant):
    """It has no graph, so only outputs can be compared with it."""

    outputs: Mapping[Sample, Values] = field(default_factory=dict, compare=False)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return Outcome(runs={sample: self.outputs[sample] for sample in samples})
