"""Gathers the samples of a check: the user's, invented ones, or both."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.inputs import given, named_sizes
from ortcheck.inputs.generated.generator import TINY, Drawn, Generator, Survey
from ortcheck.inputs.named_sizes import NamedSize
from ortcheck.inputs.roles import Purpose, role_of
from ortcheck.inputs.usage import Usage
from ortcheck.results import Kind, Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_MAX_SHUFFLED = 2
_MAX_RESIZED = 8  # different shapes among the samples, from which one of a named size is made


@dataclass
class Sampling:
    """The samples of one check. Each sort is made and run when it is first asked for."""

    model: Model
    runtime: Runtime
    settings: Settings
    given: given.Given
    _unseen: dict[int, list[Sample]] = field(default_factory=dict, init=False)

    @cached_property
    def named_sizes(self) -> list[NamedSize]:
        """The sizes of `--dim` and `--shape`."""
        if self.settings.shape or self.settings.dim:
            _ = self.generator  # it refuses names that the model lacks
        return named_sizes.of(self.model, self.settings)

    @cached_property
    def generator(self) -> Generator:
        """Invents samples for the model."""
        return Generator(self.model, self.runtime, self.settings)

    @cached_property
    def masks(self) -> list[str]:
        """The inputs that are masks."""
        usage = Usage(self.model)
        return [name for name in self.model.index.inputs if role_of(usage, name).purpose is Purpose.MASK]

    @cached_property
    def drawn(self) -> Drawn:
        """The user's samples, generated ones if there are none or `--samples` asks for more, and each named size."""
        sizes = self.named_sizes
        drawn = Drawn()
        if self.given.samples:
            drawn.attempt(self.model, self.runtime, self.given.samples)
        if not self.given.samples or (self.settings.samples and not drawn.failure):
            generated = self.generator.draw()
            drawn = Drawn(drawn.accepted | generated.accepted, drawn.rejected | generated.rejected, generated.failure)
        for size in sizes:
            if not drawn.failure and not any(map(size.is_in, drawn.usual)):
                self._try_size(drawn, size)
        return drawn

    def _try_size(self, drawn: Drawn, size: NamedSize) -> None:
        """Add samples of a size that none has yet, or record that the model does not take that size."""
        # The user's own values may reach what generated ones do not. Without them, any sample that runs will do.
        given = [sample for sample in drawn.usual if sample.origin is Origin.GIVEN]
        working = given or drawn.usual or self._at_any_size[1]
        like = (
            shapes.named_sizes(self.model.index.inputs, named_sizes.by_shape(working)[0][0].values) if working else {}
        )
        generated = list(filter(size.is_in, self.generator.with_sizes(size.option, size.by_name, like)))
        found = self._accepted(generated[:1])
        if found and not given:
            drawn.add(found)
            return

        groups = named_sizes.by_shape(working)[:_MAX_RESIZED]
        resized = [sample for group in groups for sample in size.resize(group, self.model)]
        found = self._first_accepted(resized) | found
        drawn.add(found or self._first_accepted(generated[1:]))
        if not resized or any(map(size.is_in, drawn.usual)):
            return

        drawn.attempt(self.model, self.runtime, resized[:1])
        failure = drawn.rejected.get(resized[0])
        if failure is None or failure.kind is Kind.HANG or failure.is_out_of_memory:
            return
        # Another input may have to change with the resized ones, in a way that only the generator knows.
        is_valid_sample = size.covers_dynamic_inputs(self.model) or bool(generated and self._at_any_size[1])
        if is_valid_sample and not self.generator.may_fail_by_values(failure):
            drawn.failed_sizes[size.option] = resized[0]

    @cached_property
    def _at_any_size(self) -> tuple[Generator, list[Sample]]:
        """A generator that is free to choose every size, and those of its samples that run."""
        generator = Generator(self.model, self.runtime, replace(self.settings, dim={}, shape={}))
        return generator, generator.draw().usual

    def _first_accepted(self, samples: Sequence[Sample]) -> dict[Sample, Values]:
        """The first one mostly runs, so it is tried alone."""
        accepted = self._accepted(samples[:1]) or self._accepted(samples[1:])
        return dict(islice(accepted.items(), 1))

    def _accepted(self, samples: Sequence[Sample]) -> dict[Sample, Values]:
        attempt = Drawn()
        if samples:
            attempt.attempt(self.model, self.runtime, samples)
        return attempt.accepted

    @cached_property
    def survey(self) -> Survey:
        """Empty, unless the model rejected a sample that it might have been expected to take."""
        if self.drawn.failure or all(sample.origin == Origin.EDGE for sample in self.drawn.rejected):
            return Survey()
        return self.other_sizes

    @cached_property
    def other_sizes(self) -> Survey:
        """Samples in which each dynamic axis takes several sizes in turn."""
        try:
            if self.drawn.failed_sizes and not self.drawn.usual:  # there is no sample of the named size to vary
                return self._at_any_size[0].survey()
            return self.generator.survey()
        except UncheckedError:
            return Survey()

    def for_equivalent(self, model: Model, more: Sequence[Sample]) -> "Sampling":
        """Return these samples and some more, for a model that is meant to give the same results."""
        sampling = replace(self, model=model)
        drawn = Drawn(rejected=dict(self.drawn.rejected), failed_sizes=self.drawn.failed_sizes)
        attempt = Drawn()
        attempt.attempt(model, self.runtime, list(dict.fromkeys([*self.drawn.accepted, *more])))
        drawn.add(attempt.accepted)
        drawn.failure = attempt.failure
        drawn.rejected |= {sample: why for sample, why in attempt.rejected.items() if sample in self.drawn.accepted}
        sampling.drawn, sampling.survey = drawn, self.survey
        with contextlib.suppress(UncheckedError):  # there are models for which nothing can be generated
            sampling.generator = self.generator
        return sampling

    def for_changed(self, model: Model, stream: int) -> "Sampling":
        """Return what the same command would draw for a model with other results, and its unseen samples."""
        sampling = replace(self, model=model)
        if not sampling.drawn.failure:
            sampling.drawn.add(sampling._accepted(sampling.unseen(stream)))
        return sampling

    @property
    def is_costly(self) -> bool:
        """Whether the model is large enough that optional trials should be spared."""
        return self.model.weight_bytes > TINY

    @property
    def is_thinned(self) -> bool:
        """Whether the model's cost cut the number of invented samples to the least."""
        return not self.given.samples and not self.settings.samples and self.generator.is_heavy

    def unseen(self, stream: int) -> list[Sample]:
        """Return samples for a proof, other ones for each `stream`. The model may reject some."""
        if stream not in self._unseen:
            samples = [given.shuffled(sample, stream) for sample in self.given.samples[:_MAX_SHUFFLED]]
            with contextlib.suppress(UncheckedError):
                samples += self.generator.unseen(stream)
            self._unseen[stream] = samples
        return self._unseen[stream]
