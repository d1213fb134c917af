"""Presents outputs that were computed elsewhere, such as in PyTorch, as a variant that can be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Recorded(Variant):
    """A variant that returns stored outputs for each sample instead of running the model.

    It has no graph, so only the model's outputs can be compared with it.
    """

    outputs: Mapping[Sample, Values] = field(default_factory=dict, compare=False)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return Outcome(runs={sample: self.outputs[sample] for sample in samples})
