"""The findings, notes and reasons that only the check of the levels gives."""

from collections.abc import Sequence

import numpy as np

from ortcheck.checks.task import Task
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.narrow import is_narrow
from ortcheck.graph.model import Model
from ortcheck.inputs.generated.drawn import Drawn
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.search import Search
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.runtime import config_keys
from ortcheck.runtime.trial import Sample
from ortcheck.variants import optimizers


def notes_on_task(task: Task) -> list[str]:
    """Point out fewer samples than usual, and a misspelt optimizer or config key, which ONNX Runtime ignores."""
    notes = []
    if task.shipped:
        runtime = task.runtime
        notes += optimizers.notes_on_unknown(runtime, task.shipped.disabled)
        notes += config_keys.notes_on_unknown(dict(task.shipped.config), runtime.library, runtime.version)
    if task.sampling.is_thinned:
        notes.append("This model is costly to run, so it got fewer samples; --samples gives it more.")
    return notes


def of_narrow_provider(search: Search) -> list[Finding]:
    """Report a provider that computes with fewer bits, if that visibly moves the outputs and no tolerance is given."""
    comparison = search.comparison
    candidate = comparison.candidate
    if candidate.is_on_cpu or comparison.tolerance or search.errors:
        return []
    figure = largest_difference("", search.judgements)
    if figure is None or (figure.error is not None and figure.error <= VISIBLE):
        return []
    if not is_narrow(comparison.runtime, comparison.runtime.provider):
        return []
    amount = "differs" if figure.error is None else f"is off by {figure.error:.2g} of its peak"
    finding = Finding(
        Stage.SESSION,
        Severity.ERROR if search.policy.strict else Severity.WARNING,
        Kind.PRECISION,
        candidate.level,
        message=f"{figure.output} {amount}",
        explanation="It computes float32 with fewer bits, as TF32 and float16 do. Its options may switch that off.",
        provider=candidate.options.provider.name,
    )
    return [finding]


def level_states(search: Search) -> dict[Level, str]:
    """`ok`, `warning`, or the kind of the first error at each level."""
    states = {}
    for candidate in search.candidates:
        at_level = [mismatch for mismatch in search.mismatches if mismatch.level is candidate.level]
        mismatches = [mismatch for mismatch in at_level if not mismatch.is_among(search.harmless)]
        if errors := _errors_among(mismatches, search):
            states[candidate.level] = errors[0].kind.value
        elif mismatches:
            states[candidate.level] = "warning"
        elif search.comparison.samples:  # without one, a level that loads is not yet known to be right
            states[candidate.level] = "ok"
    return states


def _errors_among(mismatches: Sequence[Mismatch], search: Search) -> list[Mismatch]:
    if not search.errors:
        return []
    errors = list(filter(search.policy.is_error, mismatches))
    if search.tolerated:  # some of them are only the trade-off
        return [mismatch for mismatch in errors if any(mismatch.resembles(fault.mismatch) for fault in search.errors)]
    return errors


def why_no_evidence(sampling: Sampling, samples: Sequence[Sample]) -> str | None:
    """That nothing differed says nothing without an ordinary sample, or where NaN was held against NaN."""
    runs = [sampling.drawn.accepted[sample] for sample in samples if sample.origin is not Origin.EDGE]
    if not runs:
        return _why_no_sample(sampling.drawn, sampling.model)
    arrays = [value for outputs in runs for value in outputs.values() if isinstance(value, np.ndarray)]
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    if floats and not any(np.isfinite(array).any() for array in floats):
        return "even unoptimized, every sample gives only NaN or infinity; give --inputs that do not."
    return None


def _why_no_sample(drawn: Drawn, model: Model) -> str:
    if drawn.failure:
        return f"the model does not load ({drawn.failure.summary}); run ortcheck check on it."
    failure = next(iter(drawn.rejected.values()), None)
    cause = failure.summary[:300] if failure else "it gave nothing to try"
    if failure and failure.kind is Kind.HANG:
        advice = "raise --timeout, or give --inputs"
    elif model.fixed_input_shapes is None:
        advice = "give --inputs, or sizes with --shape"
    else:
        advice = "give --inputs with values that it takes"
    return f"the model accepted none of the samples ({cause}); {advice}."
