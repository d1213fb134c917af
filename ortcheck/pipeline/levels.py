"""Checks ONNX Runtime's optimization levels, or the session options that the user ships."""

import contextlib
from dataclasses import replace

from ortcheck.compare.branches import branches_not_taken
from ortcheck.compare.difference import VISIBLE
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.narrow import is_narrow
from ortcheck.errors import UncheckedError
from ortcheck.isolate.search import Search, find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.pipeline.samples import levels_to_check, shipped_options, unrepeatable, why_no_evidence
from ortcheck.pipeline.stage import conclude
from ortcheck.pipeline.task import Task
from ortcheck.report.checked import StageCheck
from ortcheck.results import Stage
from ortcheck.runtime import config_keys
from ortcheck.runtime.startup import require_provider
from ortcheck.variants import optimizers


def notes_on_options(task: Task) -> list[str]:
    """ONNX Runtime silently ignores a misspelt optimizer or config key."""
    if task.shipped is None:
        return []
    runtime, keys = task.runtime, dict(task.shipped.config)
    notes = optimizers.notes_on_unknown(runtime, task.shipped.disabled)
    return notes + config_keys.notes_on_unknown(keys, runtime.library, runtime.version)


def check_levels(task: Task, *, may_repair: bool, allows_trade_offs: bool = True) -> StageCheck:
    """A model that is broken unoptimized is no reference for a repair."""
    try:
        placement = require_provider(task.runtime, task.subject.model, shipped_options(task))
        search = _search(task, Policy(task.settings.strict, allows_trade_offs=allows_trade_offs))
    except UncheckedError as error:
        return StageCheck(Stage.SESSION, unchecked=str(error))

    checked = conclude(task, search, may_repair=may_repair)
    samples = search.comparison.samples
    notes, untested = [], []
    with contextlib.suppress(UncheckedError):  # no verdict rests on it
        inlined = search.judgements[-1].reference.graph or search.model
        untested = branches_not_taken(
            task.runtime, search.model, inlined, (checked.search or search).comparison.samples
        )
    if task.sampling.is_thinned:
        notes.append("This model is costly to run, so it got fewer samples; --samples gives it more.")
    return replace(
        checked,
        notes=notes + checked.notes,
        unchecked=checked.unchecked or why_no_evidence(task.sampling, samples),
        branches_not_taken=untested,
        placement=placement,
        trades_precision=_trades_precision(search),
    )


def _trades_precision(search: Search) -> bool:
    """Whether a provider that computes with fewer bits visibly moves the outputs, which no tolerance judges."""
    comparison = search.comparison
    if comparison.candidate.is_on_cpu or comparison.tolerance or search.errors:
        return False
    figure = largest_difference("", search.judgements)
    is_visible = figure is not None and (figure.error is None or figure.error > VISIBLE)
    return is_visible and is_narrow(comparison.runtime, comparison.runtime.provider)


def _search(task: Task, policy: Policy) -> Search:
    task.progress("running each optimization level")
    doubts = unrepeatable(task.sampling)
    samples = [sample for sample in task.sampling.drawn.accepted if sample not in doubts]
    candidates = levels_to_check(task)
    comparisons = task.comparison(candidates[-1], samples).against_each(candidates)
    return find_faults(comparisons, policy, task.progress, doubts)
