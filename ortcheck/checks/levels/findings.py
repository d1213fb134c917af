"""The findings, notes and `unchecked` reasons that are specific to the levels check."""

from collections.abc import Sequence

import numpy as np

from ortcheck.checks.task import Task
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.compare.rounding.narrow import is_narrow
from ortcheck.graph.model import Model
from ortcheck.inputs.generated.drawn import SampleResults
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.search import Search
from ortcheck.results import Finding, Kind, Origin, Severity, Stage
from ortcheck.runtime import config_keys
from ortcheck.runtime.trial import Sample
from ortcheck.variants import optimizers


def notes_on_task(task: Task) -> list[str]:
    """Return notes on unknown optimizer names and config keys, and on a reduced number of samples.

    ONNX Runtime silently ignores an unknown name or key, so a misspelling would otherwise go unnoticed.
    """
    notes = []
    if task.shipped:
        runtime = task.runtime
        notes += optimizers.notes_on_unknown(runtime, task.shipped.disabled)
        notes += config_keys.notes_on_unknown(dict(task.shipped.config), runtime.library, runtime.version)
    if task.sampling.has_minimal_samples:
        notes.append("This model is expensive to run, so it got fewer samples than usual. Use --samples for more.")
    return notes


def of_reduced_precision_provider(search: Search) -> list[Finding]:
    """Return a list with one finding if the execution provider computes float32 in reduced precision, as TF32 does.

    The list is empty if that does not visibly change the outputs, if the user gave a tolerance, or if there are errors.
    """
    comparison = search.comparison
    candidate = comparison.candidate
    if candidate.is_on_cpu or comparison.tolerance or search.errors:
        return []
    figure = largest_difference("", search.judgements)
    if figure is None or (figure.error is not None and figure.error <= VISIBLE):
        return []
    if not is_narrow(comparison.runtime, comparison.runtime.provider):
        return []
    amount = "differs"
    if figure.error is not None:
        percent = float(f"{100 * figure.error:.2g}")
        amount = f"has a max error of {percent:g}% of its largest value"
    finding = Finding(
        Stage.SESSION,
        Severity.ERROR if search.policy.strict else Severity.WARNING,
        Kind.PRECISION,
        candidate.level,
        message=f"{figure.output} {amount}",
        explanation=(
            "This execution provider computes float32 with fewer bits, as TF32 and float16 do. "
            "It may have a provider option that disables this."
        ),
        provider=candidate.options.provider.name,
    )
    return [finding]


def why_no_evidence(sampling: Sampling, samples: Sequence[Sample]) -> str | None:
    """Return why agreement on these samples would prove nothing, or None if the samples are usable.

    They are unusable if none but edge-case samples ran, or if all float outputs hold only NaN and infinity.
    """
    runs = [sampling.drawn.accepted[sample] for sample in samples if sample.origin is not Origin.EDGE]
    if not runs:
        return _why_no_sample(sampling.drawn, sampling.model)
    arrays = []
    for outputs in runs:
        arrays += [value for value in outputs.values() if isinstance(value, np.ndarray)]
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    if floats and not any(np.isfinite(array).any() for array in floats):
        return "even unoptimized, every sample gives only NaN or infinity; give --inputs that produce finite outputs."
    return None


def _why_no_sample(drawn: SampleResults, model: Model) -> str:
    """Return the message for a model that ran on no ordinary sample, with the cause and what to do next."""
    if drawn.failure:
        return f"the model does not load ({drawn.failure.summary}); run ortcheck check on it."
    failure = next(iter(drawn.rejected.values()), None)
    cause = failure.summary[:300] if failure else "there were none to try"
    if failure and failure.kind is Kind.HANG:
        advice = "raise --timeout, or give --inputs"
    elif model.fixed_input_shapes is None:
        advice = "give --inputs, or sizes with --shape"
    else:
        advice = "give --inputs with values that it accepts"
    return f"the model accepted none of the samples ({cause}); {advice}."
