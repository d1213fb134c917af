"""Gathers the samples of a check: the user's, invented ones, or both."""

from dataclasses import dataclass
from functools import cached_property

from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.inputs.generate import TINY, Drawn, Generator, Survey
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_MOST_SHUFFLED = 2


@dataclass
class Sampling:
    """The samples of one check. Each sort is made and run when it is first asked for."""

    model: Model
    runtime: Runtime
    settings: Settings
    given: given.Given

    @cached_property
    def generator(self) -> Generator:
        """Invents samples for the model."""
        return Generator(self.model, self.runtime, self.settings)

    @cached_property
    def drawn(self) -> Drawn:
        """The user's samples, and invented ones if there are none or `--samples` asks for more."""
        drawn = Drawn()
        if self.given.samples:
            if self.settings.shape or self.settings.dim:
                _ = self.generator  # it refuses names that the model lacks
            drawn.attempt(self.model, self.runtime, self.given.samples)
        if not self.given.samples or (self.settings.samples and not drawn.failure):
            invented = self.generator.draw()
            drawn = Drawn(drawn.accepted | invented.accepted, drawn.rejected | invented.rejected, invented.failure)
        return drawn

    @cached_property
    def survey(self) -> Survey:
        """Empty, unless the model rejected a sample that it might have been expected to take."""
        if self.drawn.failure or all(sample.origin == Origin.EDGE for sample in self.drawn.rejected):
            return Survey()
        try:
            if self.given.samples and not self.settings.samples:
                self.generator.draw()
            return self.generator.survey()
        except UncheckedError:
            return Survey()

    @property
    def is_costly(self) -> bool:
        """Whether the model is large enough that optional trials should be spared."""
        return self.model.weight_bytes > TINY

    @property
    def is_thinned(self) -> bool:
        """Whether the model's cost cut the number of invented samples to the least."""
        return not self.given.samples and not self.settings.samples and self.generator.is_heavy

    def unseen(self, stream: int) -> list[Sample]:
        """Samples for a proof. The model may reject some."""
        shuffled = [given.shuffled(sample, stream) for sample in self.given.samples[:_MOST_SHUFFLED]]
        try:
            return shuffled + self.generator.unseen(stream)
        except UncheckedError:
            return shuffled
