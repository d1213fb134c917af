"""The check of a quantized or float16 file against its reference."""

from dataclasses import replace

from ortcheck.compare import evidence
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.difference import GROSS
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.inputs.roles import Purpose
from ortcheck.pipeline.as_shipped import beyond_the_limit
from ortcheck.pipeline.samples import shipped_options
from ortcheck.pipeline.task import Task
from ortcheck.reference import failing
from ortcheck.reference.files import Files, Parting
from ortcheck.reference.graft import grafted
from ortcheck.reference.lossy import Layers, Lossy
from ortcheck.report.checked import Held, ReferenceCheck
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import require_rounding
from ortcheck.variants.tools.float16 import computes_in_half
from ortcheck.variants.unpadded import Padding

_SIZED_BY_VALUES = frozenset({"Ceil", "Compress", "Floor", "NonMaxSuppression", "NonZero", "Round", "Unique"})
_MOST_FAILURES = 12


def lossy_of(task: Task, files: Files) -> Lossy:
    """With the masks among the inputs."""
    if computes_in_half(files.converted) or computes_in_half(files.reference):
        require_rounding(task.runtime)
    masks = [name for name, role in task.sampling.generator.roles.items() if role.purpose is Purpose.MASK]
    return Lossy(files, Padding(files.converted, masks))


def check_lossy(task: Task, files: Files) -> ReferenceCheck:
    """Edge samples are not used: they lie outside any range that the file was calibrated for."""
    samples = [sample for sample in files.samples if sample.origin is not Origin.EDGE]
    lossy = lossy_of(task, files.with_samples(samples))
    binding = [sample for sample in samples if sample.origin is Origin.GIVEN or task.settings.strict]
    unoptimized = compare(lossy.comparison(files.converted))
    checked = ReferenceCheck(is_lossy=True, binding=binding, held=_held(task, lossy, unoptimized))
    if any(mismatch.failure for mismatch in unoptimized.mismatches):
        return _with_failures(checked, lossy.files)

    wrong = [mismatch for mismatch in unoptimized.mismatches if not _may_be_a_decision(files, mismatch)]
    if not wrong:
        _require_evidence(unoptimized)
        return checked
    errors = [mismatch for mismatch in wrong if mismatch.sample in binding or mismatch.kind is not Kind.VALUES]
    worst = max(errors or wrong, key=lambda mismatch: mismatch.effect.loss)
    assert worst.sample
    task.progress("ranking the layers by the damage that each does")
    held_to = list(dict.fromkeys([*binding, worst.sample]))
    layers = Layers(replace(lossy, files=files.with_samples(held_to)), worst.sample)
    try:
        guilty = layers.to_restore(_shipped(task))
    except UncheckedError as error:
        checked, parting = replace(checked, notes=[f"The layers could not be ranked: {error}"]), Parting(worst)
    else:
        mended = layers.restored(guilty) if guilty else None
        checked = replace(checked, layers=layers.along_the_model, mended=mended)
        parting = Parting(worst, layers.pairing, [end for layer in guilty for end in layer.ends])
    return replace(checked, errors=[parting]) if errors else replace(checked, warnings=[parting])


def samples_within_limit(task: Task, lossy: Lossy) -> set[Sample]:
    """Both unoptimized and as shipped."""
    model = lossy.files.converted
    judgements = [compare(lossy.comparison(model)), compare(lossy.comparison(model, _shipped(task)))]
    if any(judgement.candidate.failure for judgement in judgements):
        return set()
    beyond = {mismatch.sample for judgement in judgements for mismatch in judgement.mismatches}
    return {sample for sample in lossy.files.samples if sample not in beyond}


def _shipped(task: Task) -> SessionOptions:
    return shipped_options(task)


def _held(task: Task, lossy: Lossy, unoptimized: Judgement) -> Held:
    shipped = compare(lossy.comparison(lossy.files.converted, _shipped(task)))
    figure = largest_difference("reference", [unoptimized, shipped])
    if figure and not lossy.files.tolerance:
        figure = replace(figure, limit=GROSS, limit_on="relative_l2")
    return Held(figure, None if unoptimized.mismatches else beyond_the_limit(shipped, "the reference"))


def _with_failures(checked: ReferenceCheck, files: Files) -> ReferenceCheck:
    """Each region that fails is replaced in turn. The proof then tells whether the rest is within the limit."""
    partings: list[Parting] = []
    for _ in range(_MOST_FAILURES):
        failures = failing.failures(files)
        if not failures:
            return replace(checked, errors=partings, mended=files.converted)
        if partings and failures[0].failure == partings[-1].mismatch.failure:
            break
        parting = failing.locate(files, failures[0])
        partings.append(parting)
        if parting.pairing is None:
            break
        files = files.on(grafted(parting.pairing, parting.ends))
    if not partings:
        raise UncheckedError("it does not run with its float16 tensors rounded.")
    return replace(checked, errors=partings)


def _may_be_a_decision(files: Files, mismatch: Mismatch) -> bool:
    """A detector finds one box more, or a voice holds a sound longer, for the least loss of precision."""
    index = files.reference.index
    before = [index.nodes[i] for i in index.ancestors([mismatch.output])]
    deciding = [node for node in before if node.output[0] in index.value_dependent and node.op_type in _SIZED_BY_VALUES]
    return mismatch.kind is Kind.SHAPE and bool(deciding)


def _require_evidence(judgement: Judgement) -> None:
    doubts = {
        mismatch.sample: f"{mismatch}, which may follow from a close decision"
        for mismatch in judgement.mismatches
        if mismatch.sample
    }
    samples = judgement.comparison.samples
    outputs = [judgement.reference.outputs(sample) or {} for sample in samples]
    if doubt := evidence.decisive_doubt(doubts, samples) or evidence.why_no_numbers(outputs):
        raise UncheckedError(doubt)
