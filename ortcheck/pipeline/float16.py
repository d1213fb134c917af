"""Checks a model in real float16: converted by `--tool float16`, or as it is if it was converted before."""

from collections.abc import Iterable
from dataclasses import replace

from ortcheck.compare.comparison import Judgement
from ortcheck.compare.difference import GROSS
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.tolerance import given_in
from ortcheck.diagnose import support
from ortcheck.errors import UncheckedError
from ortcheck.float16 import causes, headroom, honest, search
from ortcheck.float16.conversion import Conversion
from ortcheck.float16.cure import Curer
from ortcheck.float16.judge import worst_error
from ortcheck.graph.model import Model
from ortcheck.graph.save import discard
from ortcheck.isolate.search import Search, without_faults
from ortcheck.pipeline.task import Task
from ortcheck.report.checked import Float16Check
from ortcheck.report.fixes import fixed_model_name
from ortcheck.results import Origin, Stage
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import Rounded, require_rounding
from ortcheck.variants.session import Outputs
from ortcheck.variants.tool import Tool
from ortcheck.variants.tools.float16 import Float16, computes_in_half
from ortcheck.variants.variant import Variant

_FIXED_MODEL = fixed_model_name(Stage.FLOAT16)
_MOST_ROUNDS = 3  # of the search, each with the new samples that the last cure got wrong


def check_float16(task: Task, session_search: Search) -> Float16Check:
    """Unasked, a fault is only a warning, and that it could not be checked is only a note."""
    is_named = Float16.name() in task.settings.tool
    try:
        return _check(task, session_search, is_named=is_named)
    except UncheckedError as error:
        if is_named:
            return Float16Check(unchecked=f"--tool float16 was not checked: {error}")
        return Float16Check(notes=[f"float16 was not checked: {error}"])


def _check(task: Task, session_search: Search, *, is_named: bool) -> Float16Check:
    task.progress("running it with every float16 tensor rounded")
    runtime, model, tolerance = task.runtime, task.subject.model, given_in(task.settings)
    samples = _usual(session_search.comparison.samples)
    if not samples:
        raise UncheckedError("no ordinary sample ran.")
    require_rounding(runtime)

    converter = None if computes_in_half(model) else Float16.for_model(runtime, model, samples, task.settings)
    if converter:
        conversion = Conversion.of_float32(model, runtime, samples, tolerance, blocked=converter.steps())
        candidate = _converted(converter)
    else:
        conversion = Conversion.of_float16(model, runtime, samples, tolerance)
        candidate = _rounded(Rounded(runtime, model))
    if conversion.judge.reference.run(samples).accepted(samples) != samples:
        raise UncheckedError("the model does not run with all its nodes in float32.")

    limit = honest.limit_for(conversion, conversion.judge.judge(candidate, samples))
    judgement = conversion.judge.judge(candidate, samples, limit)
    is_error = is_named or task.settings.strict
    checked = Float16Check(judgement.mismatches, is_named, is_error, was_converted=converter is not None)
    figure = largest_difference(Stage.FLOAT16.value, [judgement])
    checked = replace(checked, figure=replace(figure, limit=limit) if figure and not tolerance else figure)
    if not judgement.mismatches:
        return _passed(checked, conversion, judgement, limit)
    if not task.settings.strict and honest.is_trade_off(conversion, judgement):
        return _passed(replace(checked, is_error=False, is_trade_off=True), conversion, judgement, GROSS)
    precise = without_faults(session_search.comparison.candidate, session_search.tolerated)
    curer = Curer(conversion, converter, precise.options, task.folder / _FIXED_MODEL)
    return _failed(task, checked, curer, limit)


def _usual(samples: Iterable[Sample]) -> list[Sample]:
    """Edge samples are far too large or too small on purpose, so float16 fails on them in any model."""
    return [sample for sample in samples if sample.origin is not Origin.EDGE]


def _converted(converter: Tool) -> Variant:
    """The converter's result with rounding forced. If there is none that loads, a variant that fails as it does."""
    product = converter.product()
    if not isinstance(product, Model):
        return converter
    as_it_is = Outputs(converter.runtime, product)
    failure = as_it_is.run(()).failure
    if failure and (lack := support.lack(failure)):
        raise UncheckedError(f"this runtime lacks {lack} for its result ({failure.summary}).")
    return as_it_is if failure else _rounded(Rounded(converter.runtime, product))


def _rounded(candidate: Rounded) -> Rounded:
    """The model itself loads, so it is not to blame if this does not."""
    if failure := candidate.run(()).failure:
        raise UncheckedError(f"rounding could not be forced ({failure.summary}).")
    return candidate


def _passed(checked: Float16Check, conversion: Conversion, judgement: Judgement, limit: float) -> Float16Check:
    if doubt := judgement.why_inconclusive:
        raise UncheckedError(doubt)
    notes = []
    if judgement.doubts:
        notes.append(f"In float16, {len(judgement.doubts)} of the samples could not be judged, for a close decision.")
    return replace(
        checked,
        error=worst_error(judgement),
        tightest=headroom.tightest(conversion, limit),
        ranges=headroom.along_the_model(conversion),
        notes=notes,
    )


def _failed(task: Task, checked: Float16Check, curer: Curer, limit: float) -> Float16Check:
    """Find the causes and, for an error, the cure. Trouble from here on loses no fault."""
    conversion = curer.conversion
    try:
        task.progress("searching for the nodes that must stay in float32")
        checked = replace(checked, ranges=headroom.along_the_model(conversion))
        kept = search.fewest_in_float32(conversion, limit)
        if kept is None:
            return replace(checked, notes=["No choice of float32 nodes was found to cure float16."])
        checked = replace(checked, causes=causes.explain(conversion, kept.nodes))
        if not checked.is_error or task.settings.no_fix:
            return checked
        return _with_cure(task, checked, curer, kept, limit)
    except UncheckedError as error:
        discard(curer.path)
        return replace(checked, notes=[f"The search in float16 stopped early: {error}"])


def _with_cure(task: Task, checked: Float16Check, curer: Curer, kept: search.Kept | None, limit: float) -> Float16Check:
    for stream in range(1, _MOST_ROUNDS + 1):
        if kept is None:
            break
        task.progress("writing the mixed-precision model, and proving it")
        conversion = curer.conversion
        unseen = _usual(task.sampling.unseen(stream))
        unseen = conversion.judge.reference.run(unseen).accepted(unseen)
        cure = curer.cure(kept.nodes, [*conversion.samples, *unseen], limit)
        if cure.holds:
            notes = [] if kept.is_minimal else ["The search ran out of trials, so fewer float32 nodes may do."]
            return replace(checked, cure=cure, new_samples=len(unseen), notes=notes)
        failed = [sample for sample in cure.failed_samples if sample in unseen]
        if not failed or stream == _MOST_ROUNDS:
            break
        curer = replace(curer, conversion=replace(conversion, samples=[*conversion.samples, *failed]))
        kept = search.fewest_in_float32(curer.conversion, limit)
    return replace(checked, notes=["A mixed-precision model was tried, but could not be proved."])
