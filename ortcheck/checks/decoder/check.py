"""Checks that a decoder's steps, which read its own cache, agree with a single pass over the same tokens.

This needs no reference file. It finds wrong positions, wrong masks and caches that are stored or read wrongly.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortcheck.checks.base import Check
from ortcheck.checks.decoder import locate, steps
from ortcheck.checks.decoder.steps import Generation, Part
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.compare.metrics.difference import VISIBLE, VISIBLE_IF_QUANTIZED, Difference, difference_of
from ortcheck.compare.rounding import noise, precision
from ortcheck.compare.rows import DYNAMIC_QUANTIZERS, SHARE_OF_EFFECT
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.results import Finding, Kind, Level, Severity, Stage, percent
from ortcheck.runtime.trial import Failure

_MAX_NODES = 6  # the first wrong node, and the earliest of those that lead up to it
_WHAT_TO_DO = "Check how the export computes its positions and its attention mask, and how it joins the cache."


@dataclass(frozen=True)
class Disagreement:
    """An output of the prompt or of a step that differs from the single pass."""

    part: Part
    output: str
    change: Difference


class DecoderCheck(Check):
    """The check that generating token by token computes the same as reading the whole text at once."""

    name = "The decoder's cache"
    column = "cache"
    depends_on_options = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._generations: dict[Model, Generation] = {}

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        return [cls()] if task.sampling.decoder and not task.model.is_random else []

    def prefetch(self, task: Task) -> None:
        if task.usual_samples:
            self._generation(task)

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        if not task.usual_samples:
            return None
        task.progress("generating with the decoder's cache")
        try:
            return self._compare(task, earlier)
        except UncheckedError as error:  # not every decoder can be run in both ways
            return CheckResult(unchecked=str(error), is_optional=True)

    def _compare(self, task: Task, earlier: Results) -> CheckResult:
        generation = self._generation(task)
        if found := _first_disagreement(task, generation):
            return _explained(task, generation, found, earlier)
        last = generation.parts[-1]
        if isinstance(last.result, Failure):
            if last.result.is_out_of_memory or last.result.kind is Kind.HANG:
                raise UncheckedError(f"a step did not finish ({last.result.summary}).")
            return CheckResult(findings=[_of_failure(generation, last.result)])
        return CheckResult()

    def _generation(self, task: Task) -> Generation:
        """Return the decoder's results on a text. They are cached, so that `prefetch` and `run` share them."""
        assert task.sampling.decoder
        with self._lock:
            if task.model not in self._generations:
                self._generations[task.model] = steps.generate(task, task.sampling.decoder)
            return self._generations[task.model]


def _first_disagreement(task: Task, generation: Generation) -> Disagreement | None:
    """Return the first run with an output that differs by more than rounding explains, or None if all agree."""
    model, whole = generation.model, generation.single_pass
    # A kernel rounds differently for one row than for many, and every later layer amplifies that.
    is_half = precision.has_halves(model)
    allowance = replace(noise.HALF, floor=VISIBLE_IF_QUANTIZED) if is_half else noise.Allowance(floor=VISIBLE)
    experiment = noise.NoiseExperiment(task.runtime, model, generation.text.values, whole)
    caches = set(generation.decoder.presents.values())
    for part in generation.parts:
        got = _in_place(generation, part)
        changes = {name: difference_of(whole[name], value) for name, value in got.items()}
        estimates = noise.estimate(experiment, got, changes, dict.fromkeys(changes, allowance))
        wrong = [name for name in changes if not estimates[name].is_explained]
        if wrong:
            # The logits are what users read, so a cache is named only if nothing else differs.
            output = max(wrong, key=lambda name: (name not in caches, changes[name].size))
            return Disagreement(part, output, changes[output])
    return None


def _in_place(generation: Generation, part: Part) -> dict[str, Any]:
    """Return copies of the single pass's float outputs, with the part's own results written over its tokens."""
    if isinstance(part.result, Failure):
        return {}
    outputs = {}
    for name, whole in generation.single_pass.items():
        value = part.result[name]
        if not isinstance(whole, np.ndarray) or whole.dtype.kind != "f":
            continue
        place = generation.place(whole, value, part)
        if place is not None:
            outputs[name] = whole.copy()
            outputs[name][place] = value
        elif "logits" in name and part.end == generation.length and whole.shape == value.shape:
            outputs[name] = value  # the model returns the logits of its last token only
    return outputs


def _explained(task: Task, generation: Generation, found: Disagreement, earlier: Results) -> CheckResult:
    """Locate a disagreement, and return it as an error unless a quantizer may have caused it."""
    min_change = SHARE_OF_EFFECT * min(found.change.size, 1)
    if precision.has_halves(generation.model):
        min_change = max(min_change, noise.HALF.floor)
    location = locate.locate(task.runtime, generation, found.part, min_change)
    quantizer = location.quantizer
    names: list[str] = []
    for node in [quantizer] if quantizer else location.nodes[:_MAX_NODES]:
        names += tags.labels(task.model.proto, tags.within([node])) or [walk.label(node)]
    error = _of_disagreement(generation, found, names)
    if quantizer is None:
        return CheckResult(findings=[error])
    if quantizer.op_type not in DYNAMIC_QUANTIZERS:
        raise UncheckedError(f"{names[0]} rounds a step differently from a single pass, which could hide a fault.")
    # The warning about batches has the same cause, and may already name a quantizer.
    is_known = any(other.stage is Stage.SERVING for result in earlier.all for other in result.findings)
    note = "The decoder's cache could not be checked exactly, as the model quantizes its activations at run time."
    return CheckResult(findings=[] if is_known else [_of_quantizer(task, error, quantizer.op_type)], notes=[note])


def _of_disagreement(generation: Generation, found: Disagreement, nodes: list[str]) -> Finding:
    """Build the error for a prompt or a step that differs from the single pass."""
    part, size = found.part, f"max error {percent(found.change.peak)} of the largest value"
    if found.change.flips:
        size = "NaN or infinite values"
    if part is generation.parts[0]:
        title = "The decoder's results depend on later tokens"
        message = f"For the first {part.end} tokens, {found.output} changes ({size}) when more tokens follow them"
        explanation = "A prompt then gives other results than the same text generated step by step. Check that the "
        explanation += (
            "export has a causal mask. A prefix language model does this on purpose; pass its report to --accept."
        )
    else:
        title = "The decoder's steps differ from a single pass"
        message = f"At token {part.end}, {found.output} differs ({size}) between a step that reads the cache and a "
        message += "single pass over all tokens"
        explanation = f"The model generates wrong text, even with optimization disabled. {_WHAT_TO_DO}"
    if len(nodes) > 1:
        explanation += f" The difference reaches {nodes[0]} from {', '.join(nodes[1:])}."
    return _finding(generation, Kind.VALUES, title, message, explanation, nodes)


def _of_failure(generation: Generation, failure: Failure) -> Finding:
    """Build the error for a step that does not run on the cache that the decoder returned."""
    title = "A step fails on the decoder's own cache"
    explanation = f"The prompt runs, but the step for token {generation.parts[-1].end} does not. {_WHAT_TO_DO}"
    return _finding(generation, failure.kind, title, failure.summary, explanation, list(filter(None, [failure.node])))


def _finding(
    generation: Generation, kind: Kind, title: str, message: str, explanation: str, nodes: list[str]
) -> Finding:
    return Finding(
        Stage.MODEL,
        Severity.ERROR,
        kind,
        Level.DISABLE,
        nodes=nodes,
        message=message,
        sample=generation.text.name,
        explanation=explanation,
        title=title,
    )


def _of_quantizer(task: Task, error: Finding, operator: str) -> Finding:
    """Turn the error into the warning for a model that quantizes its activations at run time."""
    return replace(
        error,
        stage=Stage.SERVING,
        severity=Severity.ERROR if task.settings.strict else Severity.WARNING,
        title="A token's result depends on the tokens that are run with it",
        explanation=f"{operator} takes one scale from the whole tensor. Static or weight-only quantization does not.",
    )
