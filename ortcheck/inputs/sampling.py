"""Collects the samples of a check: the user's samples, generated samples, or both."""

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
from ortcheck.inputs.decoder import Decoder
from ortcheck.inputs.generated.generator import TINY, Generator, SampleResults, SizeSweep
from ortcheck.inputs.named_sizes import NamedSize
from ortcheck.inputs.roles import Purpose, role_of
from ortcheck.inputs.usage import Usage
from ortcheck.results import Kind, Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_MAX_SHUFFLED = 2  # the user's samples that get a shuffled copy for verifying a fix; each adds a run
_MAX_RESIZED = 8  # distinct shapes of existing samples that are resized to reach a `--dim` or `--shape` size


@dataclass
class Sampling:
    """The samples of one check. Each kind of sample is created and run when it is first requested."""

    model: Model
    runtime: Runtime
    settings: Settings
    given: given.Given
    _unseen: dict[int, list[Sample]] = field(default_factory=dict, init=False)

    @cached_property
    def named_sizes(self) -> list[NamedSize]:
        """The sizes that the user requested with `--dim` and `--shape`."""
        if self.settings.shape or self.settings.dim:
            _ = self.generator  # creating it raises UsageError for a name that the model lacks
        return named_sizes.of(self.model, self.settings)

    @cached_property
    def generator(self) -> Generator:
        """The generator of samples for this model."""
        return Generator(self.model, self.runtime, self.settings)

    @cached_property
    def masks(self) -> list[str]:
        """The names of the model inputs that are masks."""
        usage = Usage(self.model)
        return [name for name in self.model.index.inputs if role_of(usage, name).purpose is Purpose.MASK]

    @cached_property
    def decoder(self) -> Decoder | None:
        """The model's tokens and cache if it is a decoder, or else None."""
        return Decoder.of(Usage(self.model))

    @cached_property
    def drawn(self) -> SampleResults:
        """The main samples of the check, with the unoptimized model's result on each.

        These are the user's samples, generated samples if the user gave none or set `--samples`, and a sample for each
        `--dim` or `--shape` size that the others do not cover. A decoder that was given only prompts also gets a
        sample for one decoding step with a filled cache.
        """
        sizes = self.named_sizes
        drawn = SampleResults()
        if self.given.samples:
            drawn.attempt(self.model, self.runtime, self.given.samples)
            drawn.add(self._accepted(self._missing_step(drawn)))
        if not self.given.samples or (self.settings.samples and not drawn.failure):
            generated = self.generator.draw()
            drawn = SampleResults(
                drawn.accepted | generated.accepted, drawn.rejected | generated.rejected, generated.failure
            )
        for size in sizes:
            if not drawn.failure and not any(map(size.is_in, drawn.usual)):
                self._try_size(drawn, size)
        return drawn

    def _missing_step(self, drawn: SampleResults) -> list[Sample]:
        """Return a list with one step that continues a user's prompt, or an empty list if no step is needed."""
        if self.decoder is None or any(self.decoder.cached_length(sample.values) for sample in drawn.accepted):
            return []
        for sample, outputs in drawn.accepted.items():
            if values := self.decoder.last_step(sample.values, outputs):
                return [Sample(f"the last token of {sample.name}, with the cache of the others", values)]
        return []

    def _try_size(self, drawn: SampleResults, size: NamedSize) -> None:
        """Add samples of the requested size to `drawn`, or record in `drawn.failed_sizes` that the model rejects it.

        Both generated samples and resized copies of accepted samples are tried. The size is not recorded as failed if
        the sample itself may be invalid.
        """
        # Prefer to resize the user's samples, whose values may reveal faults that generated values do not.
        given = [sample for sample in drawn.usual if sample.origin is Origin.GIVEN]
        working = given or drawn.usual or self._at_any_size[1]
        like = {}
        if working:
            template = named_sizes.by_shape(working)[0][0]
            like = shapes.named_sizes(self.model.index.inputs, template.values)
        generated = list(filter(size.is_in, self.generator.with_sizes(size.option, size.by_name, like)))
        found = self._accepted(generated[:1])
        if found and not given:
            drawn.add(found)
            return

        groups = named_sizes.by_shape(working)[:_MAX_RESIZED]
        resized = []
        for group in groups:
            resized += size.resize(group, self.model)
        found = self._first_accepted(resized) | found
        drawn.add(found or self._first_accepted(generated[1:]))
        if not resized or any(map(size.is_in, drawn.usual)):
            return

        drawn.attempt(self.model, self.runtime, resized[:1])
        failure = drawn.rejected.get(resized[0])
        if failure is None or failure.kind is Kind.HANG or failure.is_out_of_memory:
            return
        # A dynamic input that was not resized may have to change too. The failure then counts only if generated
        # samples, which size all inputs together, failed at this size and run at other sizes.
        is_valid_sample = size.covers_dynamic_inputs(self.model) or bool(generated and self._at_any_size[1])
        if is_valid_sample and not self.generator.may_fail_by_values(failure):
            drawn.failed_sizes[size.option] = resized[0]

    @cached_property
    def _at_any_size(self) -> tuple[Generator, list[Sample]]:
        """A generator that ignores `--dim` and `--shape`, and its ordinary samples that the model accepts."""
        generator = Generator(self.model, self.runtime, replace(self.settings, dim={}, shape={}))
        return generator, generator.draw().usual

    def _first_accepted(self, samples: Sequence[Sample]) -> dict[Sample, Values]:
        """Return the first sample that the model accepts, with its outputs, or an empty dict if it accepts none.

        The first sample usually runs, so it is tried alone before the others.
        """
        accepted = self._accepted(samples[:1]) or self._accepted(samples[1:])
        return dict(islice(accepted.items(), 1))

    def _accepted(self, samples: Sequence[Sample]) -> dict[Sample, Values]:
        """Run the samples on the unoptimized model, and return the accepted samples with their outputs."""
        attempt = SampleResults()
        if samples:
            attempt.attempt(self.model, self.runtime, samples)
        return attempt.accepted

    @cached_property
    def survey(self) -> SizeSweep:
        """The `other_sizes` survey if the model loads but rejects a given or ordinary sample, or else an empty one."""
        if self.drawn.failure or all(sample.origin == Origin.EDGE for sample in self.drawn.rejected):
            return SizeSweep()
        return self.other_sizes

    @cached_property
    def other_sizes(self) -> SizeSweep:
        """Samples that vary one dynamic axis at a time, with their results. Empty if none can be generated."""
        try:
            if self.drawn.failed_sizes and not self.drawn.usual:  # no sample runs at the requested size
                return self._at_any_size[0].survey()
            return self.generator.survey()
        except UncheckedError:
            return SizeSweep()

    def for_equivalent(self, model: Model, more: Sequence[Sample]) -> "Sampling":
        """Return a `Sampling` for another model that should give the same results as this model.

        The accepted samples and the samples in `more` are run on the other model. A sample of `more` that it rejects is
        dropped, unless the original model accepted that sample.
        """
        sampling = replace(self, model=model)
        drawn = SampleResults(rejected=dict(self.drawn.rejected), failed_sizes=self.drawn.failed_sizes)
        attempt = SampleResults()
        attempt.attempt(model, self.runtime, list(dict.fromkeys([*self.drawn.accepted, *more])))
        drawn.add(attempt.accepted)
        drawn.failure = attempt.failure
        for sample, failure in attempt.rejected.items():
            if sample in self.drawn.accepted:
                drawn.rejected[sample] = failure
        # Assigning to the cached properties keeps them from being computed again for the other model.
        sampling.drawn, sampling.survey = drawn, self.survey
        with contextlib.suppress(UncheckedError):  # inputs cannot be generated for every model
            sampling.generator = self.generator
        return sampling

    def for_changed_results(self, model: Model, stream: int) -> "Sampling":
        """Return a `Sampling` for another model whose results are meant to differ, such as a repaired export.

        Samples are collected from scratch with the same settings, and the accepted samples of `unseen(stream)` are
        added.
        """
        sampling = replace(self, model=model)
        if not sampling.drawn.failure:
            sampling.drawn.add(sampling._accepted(sampling.unseen(stream)))
        return sampling

    @property
    def is_costly(self) -> bool:
        """Whether the model's weights are large enough that optional trials should be skipped."""
        return self.model.weight_bytes > TINY

    @property
    def has_minimal_samples(self) -> bool:
        """Whether the number of generated samples was reduced to the minimum because the model is costly to run."""
        return not self.given.samples and not self.settings.samples and self.generator.is_heavy

    def unseen(self, stream: int) -> list[Sample]:
        """Return additional samples for verifying a fix. Each `stream` number gives different samples.

        They are shuffled copies of the user's samples, and newly generated samples. The model may reject some of them.
        """
        if stream not in self._unseen:
            samples = [given.shuffled(sample, stream) for sample in self.given.samples[:_MAX_SHUFFLED]]
            with contextlib.suppress(UncheckedError):
                samples += self.generator.unseen(stream)
            self._unseen[stream] = samples
        return self._unseen[stream]
