"""The check against a reference of the same precision."""

from dataclasses import replace

from ortcheck.compare import evidence
from ortcheck.compare.largest import largest_difference
from ortcheck.errors import UncheckedError
from ortcheck.pipeline.task import Task
from ortcheck.reference import exact
from ortcheck.reference.files import Files
from ortcheck.report.checked import Held, ReferenceCheck
from ortcheck.results import Origin


def check_exact(task: Task, files: Files) -> ReferenceCheck:
    """What only edge samples show is a warning, and is looked for once the errors are mended."""
    judgement = files.by_outputs()
    binding = [sample for sample in files.samples if sample.origin is not Origin.EDGE or task.settings.strict]
    if judgement.mismatches:
        task.progress("finding where it parts from the reference")
    traced = exact.trace(files.with_samples(binding))
    checked = ReferenceCheck(
        errors=traced.partings,
        mended=traced.mended,
        binding=binding,
        held=Held(largest_difference("reference", [judgement])),
        notes=traced.notes,
    )
    if traced.partings:
        return checked

    outputs = [judgement.reference.outputs(sample) or {} for sample in binding]
    if doubt := traced.doubt or evidence.why_no_numbers(outputs):
        raise UncheckedError(doubt)
    if any(mismatch.is_on_edge_sample for mismatch in judgement.mismatches) and not task.settings.strict:
        return replace(checked, warnings=exact.first_on_edge_samples(files))
    return checked


def is_exact_match(files: Files) -> bool:
    """The proof of a fixed model."""
    traced = exact.trace(files)
    return not (traced.partings or traced.doubt)
