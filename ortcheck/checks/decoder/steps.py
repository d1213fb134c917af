"""Runs a decoder on one text in two ways: in a single pass, and as a prompt followed by steps of one token."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcheck.checks.task import Task
from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.inputs.decoder import Decoder
from ortcheck.inputs.generated.generator import Generator
from ortcheck.runtime.trial import Failure, Sample, Values

# The token axis of a tensor is recognized by its size, so the length is one that few other axes have.
_TEXT_LENGTH = 11
_STEPS = 3  # a step that writes its cache wrongly is only noticed by the next one


@dataclass(frozen=True)
class Part:
    """One run on a part of the text: the prompt, or a step."""

    sample: Sample
    """All inputs of the run, including the cache that it was given."""
    end: int
    """The number of tokens that the decoder has read after this run."""
    result: Values | Failure


@dataclass(frozen=True)
class Generation:
    """A decoder's results for one text, in a single pass and in parts."""

    model: Model
    decoder: Decoder
    text: Sample
    single_pass: Values
    parts: list[Part]
    """The prompt and then the steps. The list ends at the first run that fails."""

    @property
    def length(self) -> int:
        """The number of tokens in the text."""
        return self.decoder.new_length(self.text.values)

    def place(self, whole: Any, value: Any, part: Part) -> tuple[slice, ...] | None:
        """Return where a tensor's `value` in a part's run lies within its value `whole` in the single pass.

        Return None if that is not known, as for a tensor that has no token axis.
        """
        if not (isinstance(whole, np.ndarray) and isinstance(value, np.ndarray)):
            return None
        if whole.ndim != value.ndim or not value.size or self.length not in whole.shape:
            return None
        if whole.shape == value.shape and part.end < self.length:
            return None
        place = []
        for total, size in zip(whole.shape, value.shape, strict=True):
            if size == total:
                place.append(slice(None))
            elif total == self.length and size <= part.end:
                place.append(slice(part.end - size, part.end))
            else:
                return None
        return tuple(place)


def generate(task: Task, decoder: Decoder) -> Generation:
    """Run the unoptimized model on a generated text. Raise `UncheckedError` if it cannot be run in a single pass."""
    _require_known_inputs(task.model, decoder)
    model = task.model.without_activation_rounding
    text = _text(task, decoder)
    if decoder.new_length(text.values) <= _STEPS or decoder.cached_length(text.values):
        raise UncheckedError("the model does not accept a prompt of several tokens with an empty cache.")
    generation = _run(task, model, decoder, text)
    if len(generation.parts) > 1 and _returns_only_new_entries(decoder, generation.parts[1]):
        raise UncheckedError("each step returns only the new token's cache entries, which the caller must append.")
    if decoder.masks and isinstance(generation.parts[-1].result, Failure):
        # In some exports, the mask covers only the new tokens.
        per_token = replace(decoder, masks=(), token_axes={**decoder.token_axes, **dict.fromkeys(decoder.masks, 1)})
        other = _run(task, model, per_token, text)
        if not isinstance(other.parts[-1].result, Failure):
            return other
    return generation


def _returns_only_new_entries(decoder: Decoder, step: Part) -> bool:
    """Return True if every cache that a step returns has the length of one token.

    If only some do, the export forgot to extend those.
    """
    if isinstance(step.result, Failure):
        return False
    lengths = (
        step.result[str(decoder.presents[name])].shape[axis : axis + 1] for name, axis in decoder.cache_axes.items()
    )
    return all(length == (1,) for length in lengths)


def _require_known_inputs(model: Model, decoder: Decoder) -> None:
    """Raise `UncheckedError` unless it is certain how each input changes from one step to the next."""
    for name, value in model.index.inputs.items():
        dims = shapes.dims(value.type) or []
        is_float = bool(dims) and shapes.dtype(value.type).kind == "f"
        if name in decoder.presents:
            if decoder.presents[name] is None:
                raise UncheckedError(f"no output is named like the next value of the cache {name}.")
            if not is_float:
                raise UncheckedError(
                    f"the cache {name} is quantized, so a step is not expected to match a single pass."
                )
        elif name in decoder.token_axes:
            if isinstance(dims[decoder.token_axes[name]], int):
                raise UncheckedError(
                    f"{name} has a fixed number of tokens, so there is no single pass to compare with."
                )
        elif name in decoder.masks:
            if len(dims) != 2:
                raise UncheckedError(f"the mask {name} is not of shape [batch, tokens].")
        elif name != decoder.switch and not is_float and len(dims) < 2:  # perhaps a length or an offset
            raise UncheckedError(f"ortcheck does not know what {name} should be in each step.")


def _text(task: Task, decoder: Decoder) -> Sample:
    """Generate the inputs of one unpadded prompt. Its other axes have sizes that are known to run."""
    generator = task.sampling.generator
    if task.settings.dim or task.settings.shape:
        generator = Generator(task.model, task.runtime, replace(task.settings, dim={}, shape={}))
    like = shapes.named_sizes(task.model.index.inputs, task.usual_samples[0].values)
    values = dict(generator.prompt(_TEXT_LENGTH, like).values)
    for name in decoder.presents:  # a state of fixed size, as a recurrent layer has, starts at zero
        values[name] = np.zeros_like(values[name])
    return Sample(f"a generated text of {decoder.new_length(values)} tokens", values)


def _run(task: Task, model: Model, decoder: Decoder, text: Sample) -> Generation:
    """Run the single pass, the prompt and the steps in one session."""
    length = decoder.new_length(text.values)
    ends = range(max(length - _STEPS, 1), length + 1)
    inputs = [decoder.part(text.values, start, end) for start, end in zip([0, *ends], ends, strict=False)]
    presents = {name: present for name, present in decoder.presents.items() if present}
    samples = [text, *(Sample(text.name, values) for values in inputs)]
    single_pass, *results = task.runtime.run_with_feedback(model.source or model, samples, presents)
    for result in (single_pass, *results[:1]):
        if isinstance(result, Failure):
            raise UncheckedError(f"the model does not run on a prompt with an empty cache ({result.summary}).")
    assert not isinstance(single_pass, Failure)

    parts = []
    cache: dict[str, Any] = {}
    for values, end, result in zip(inputs, ends, results, strict=False):
        parts.append(Part(Sample(text.name, cache | values), end, result))
        if isinstance(result, Failure):
            break
        cache |= {name: result[present] for name, present in presents.items() if result[present].size}
    return Generation(model, decoder, text, single_pass, parts)
