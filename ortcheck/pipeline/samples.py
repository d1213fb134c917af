"""Runs the samples on the unoptimized model, and decides which of them can serve as evidence."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ortcheck.compare import repeatable
from ortcheck.config.session_options import SessionOptions
from ortcheck.diagnose.defects import Diagnosis, diagnose
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.inputs.drawn import Drawn
from ortcheck.inputs.sampling import Sampling
from ortcheck.pipeline.task import Task
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import session
from ortcheck.variants.session import Session


def levels_to_check(task: Task) -> list[Session]:
    """Every optimization level, or else the options of `--session` alone."""
    if task.shipped:
        return [session.shipped(task.runtime, task.subject.model, task.shipped)]
    return session.levels(task.runtime, task.subject.model)


def run_unoptimized(task: Task) -> Drawn:
    """While one core runs the samples, the other loads the highest level, which is wanted whatever those show."""
    task.progress("running it unoptimized")
    highest = levels_to_check(task)[-1]
    given = task.sampling.given.samples
    work: list[Callable[[], object]] = [lambda: task.sampling.drawn]
    if highest.is_on_cpu and given:
        work.append(lambda: highest.run(given))
    elif highest.is_on_cpu:  # only for its graph, as the samples are not invented yet
        work.append(lambda: task.runtime.run(highest.model, (), highest.options, save=True))
    task.runtime.map(lambda job: job(), work)
    return task.sampling.drawn


def diagnose_beside_levels(task: Task) -> Diagnosis:
    """The other cores meanwhile make the runs that the check of the levels asks for next. The runtime keeps them."""
    samples = list(task.sampling.drawn.accepted)
    *lower, highest = levels_to_check(task)
    ahead: list[Callable[[], object]] = [lambda: _run_again(task.sampling)]
    if samples and highest.is_on_cpu:
        ahead += [partial(level.run, samples) for level in (highest, *lower)]
        ahead.append(lambda: task.inventory)

    def run_ahead(work: Callable[[], object]) -> None:
        with contextlib.suppress(UncheckedError):  # it is raised again in its turn
            work()

    work: list[Callable[[], Diagnosis | None]] = [partial(diagnose, task.sampling)]
    diagnosis, *_ = task.runtime.map(lambda job: job(), work + [partial(run_ahead, job) for job in ahead])
    assert diagnosis
    return diagnosis


def shipped_options(task: Task) -> SessionOptions:
    """Those of `--session`, or else of the highest level."""
    return levels_to_check(task)[-1].options


def unrepeatable(sampling: Sampling) -> dict[Sample, str]:
    """The samples on which two unoptimized runs disagree, with the reason. Raises `UncheckedError` if all do."""
    first, model = sampling.drawn.accepted, sampling.model
    if not first or not repeatable.unrepeated(first, _run_again(sampling)):
        return {}
    # That was the working copy, so ask the user's very file too.
    again = sampling.runtime.run_afresh(model.source or model, list(first), dirty_memory=True)
    samples = repeatable.unrepeated(first, again)
    if not samples:
        return {}
    reason = repeatable.why_not(sampling.runtime, model, samples[0])
    if len(samples) == len(first):
        raise UncheckedError(f"{reason}. So no optimizer can be judged; try another release.")
    return dict.fromkeys(samples, reason)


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


def _run_again(sampling: Sampling) -> Outcome:
    """A second unoptimized run, in the load that saves the reference graph. Of a costly model, on one sample only."""
    samples = list(sampling.drawn.accepted)
    if sampling.is_costly:
        samples = samples[:1]
    return sampling.runtime.run(sampling.model, samples, save=True, dirty_memory=True)
