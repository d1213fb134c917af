"""Checks a model against `--reference`, the file that it was converted from."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortcheck.compare.tolerance import given_in
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import discard, save
from ortcheck.inputs.sampling import Sampling
from ortcheck.pipeline import own_files
from ortcheck.pipeline.reference_exact import check_exact, is_exact_match
from ortcheck.pipeline.reference_lossy import check_lossy, lossy_of, samples_within_limit
from ortcheck.pipeline.task import Task
from ortcheck.reference import narrowing, quantizers
from ortcheck.reference.files import Files
from ortcheck.reference.interface import Bridge, bridge
from ortcheck.report.checked import ReferenceCheck
from ortcheck.results import FIXED_MODEL, Fix, Origin
from ortcheck.runtime.trial import Sample


def open_reference(task: Task) -> Bridge | None:
    """Before the work, as it raises `UsageError` for a file that cannot be read or paired."""
    if task.settings.reference is None:
        return None
    task.progress("reading the reference")
    return bridge(load(task.settings.reference, task.runtime.folder), task.subject.model)


def check_reference(task: Task, reference: Bridge | None) -> ReferenceCheck:
    """Compare, locate, and write the fixed model."""
    if reference is None:
        return ReferenceCheck()
    task.progress("comparing it with the reference")
    try:
        sampling = _sampling(task, reference.model)
        files = _files(task, reference.model, _samples(sampling))
        is_lossy = quantizers.is_lossy(files.reference, files.converted)
        checked = check_lossy(task, files) if is_lossy else check_exact(task, files)
        checked = replace(checked, errors=[*narrowing.overflows(files, reference.uncast), *checked.errors])
    except UncheckedError as error:
        return ReferenceCheck(notes=reference.notes, unchecked=f"--reference was not checked: {error}")

    checked = replace(checked, notes=[*reference.notes, *checked.notes])
    if not checked.errors or task.settings.no_fix:
        return checked
    path = task.folder / FIXED_MODEL
    with contextlib.suppress(UncheckedError):
        if fix := _proved(task, checked, sampling, path):
            return replace(checked, fix=fix)
    discard(path)
    return replace(checked, notes=[*checked.notes, "No graft of the reference's nodes could be proved to cure it."])


def matches_reference(task: Task) -> bool:
    """For a fixed model that another runtime wrote."""
    checked = check_reference(replace(task, settings=replace(task.settings, no_fix=True)), open_reference(task))
    return not (checked.errors or checked.unchecked)


def _sampling(task: Task, reference: Model) -> Sampling:
    """The model's own samples, unless the reference takes none: then the reference says what to invent."""
    drawn = task.sampling.drawn
    if task.sampling.given.samples and not drawn.failure:
        return task.sampling
    samples = [*drawn.accepted, *drawn.rejected]
    accepted = task.runtime.run(reference, samples).accepted(samples) if samples else []
    if any(sample.origin is not Origin.EDGE for sample in accepted):
        return task.sampling
    return replace(task.sampling, model=reference)


def _samples(sampling: Sampling) -> list[Sample]:
    """With those that the model rejects, since the reference may take them."""
    return list(dict.fromkeys([*sampling.given.samples, *sampling.drawn.accepted, *sampling.drawn.rejected]))


def _files(task: Task, reference: Model, samples: Sequence[Sample]) -> Files:
    """Raises `UncheckedError` unless the reference runs the user's samples, or else an ordinary one."""
    outcome = task.runtime.run(reference, samples)
    if outcome.failure:
        raise UncheckedError(f"the reference does not load ({outcome.failure.summary}).")
    accepted = outcome.accepted(samples)
    for sample in samples:
        if sample.origin is Origin.GIVEN and sample not in accepted:
            reason = getattr(outcome.result(sample), "summary", "")
            raise UncheckedError(f"the reference does not run {sample.name} ({reason}).")
    if all(sample.origin is Origin.EDGE for sample in accepted):
        raise UncheckedError("the reference accepted none of the samples; give --inputs.")
    return Files(task.runtime, reference, task.subject.model, accepted, given_in(task.settings))


def _proved(task: Task, checked: ReferenceCheck, sampling: Sampling, path: Path) -> Fix | None:
    """The written file must pass a check of its own, and then match the reference."""
    if checked.mended is None:
        return None
    task.progress("writing the fixed model, and proving it")
    save(checked.mended, path)
    own = own_files.made_right(task, path)
    if own is None:
        return None

    fixed = Task.open(path, task.runtime, task.settings, task.folder)
    reference = open_reference(fixed)
    assert reference
    unseen = [sample for sample in sampling.unseen(1) if sample.origin is not Origin.EDGE]
    unseen = task.runtime.run(reference.model, unseen).accepted(unseen)
    files = _files(fixed, reference.model, [*checked.binding, *unseen])
    if narrowing.overflows(files.with_samples(checked.binding), reference.uncast):
        return None
    if not checked.is_lossy:
        return replace(own, new_samples=len(unseen)) if is_exact_match(files) else None
    # Noise harms a quantized model more than real data does, so a new sample that misses the limit only does not count.
    within = samples_within_limit(task, lossy_of(task, files))
    if not within.issuperset(checked.binding):
        return None
    return replace(own, new_samples=len(within.intersection(unseen)))
