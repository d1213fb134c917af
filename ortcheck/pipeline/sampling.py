"""Gathers the samples of a check: the user's, invented ones, or both."""

from dataclasses import dataclass
from functools import cached_property

from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.inputs.generate import Drawn, Generator
from ortcheck.judge.difference import worst_output
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.settings import Settings


@dataclass
class Sampling:
    model: Model
    runtime: Runtime
    settings: Settings
    given: given.Given

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.model, self.runtime, self.settings)

    @cached_property
    def drawn(self) -> Drawn:
        drawn = Drawn()
        if self.given.samples:
            if self.settings.shape or self.settings.dim:
                _ = self.generator  # it refuses names that the model lacks
            drawn.attempt(self.model, self.runtime, self.given.samples)
        if not self.given.samples or (self.settings.samples and not drawn.failure):
            invented = self.generator.draw()
            drawn = Drawn(drawn.accepted | invented.accepted, drawn.rejected | invented.rejected, invented.failure)
        return drawn

    def unrepeatable(self, second: Outcome) -> list[Sample]:
        """The samples on which two unoptimized runs disagree."""
        first = self.drawn.accepted

        def differs(sample: Sample, other: Outcome) -> bool:
            outputs = other.outputs(sample)
            return outputs is None or bool(worst_output(first[sample], outputs)[1])

        # `second` ran the working copy, which may round differently; only the same trial again can tell.
        doubtful = [sample for sample in first if differs(sample, second)]
        third = self.runtime.run_afresh(self.model.source or self.model, doubtful) if doubtful else second
        return [sample for sample in doubtful if differs(sample, third) or second.outputs(sample) is None]

    def unseen(self, stream: int) -> list[Sample]:
        """Samples for a proof. The model may reject some."""
        shuffled = [given.shuffled(sample, stream) for sample in self.given.samples[:2]]
        try:
            return shuffled + self.generator.unseen(stream)
        except UncheckedError:
            return shuffled
