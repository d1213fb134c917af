"""Takes stock of the fusions in every check, and under `--require-fusion` rewrites the sites that were missed."""

from collections.abc import Sequence
from dataclasses import replace

from ortcheck.errors import UncheckedError
from ortcheck.fusion.inventory import Inventory
from ortcheck.fusion.reasons import explain_misses
from ortcheck.fusion.rewriting import rewrite
from ortcheck.graph.save import discard
from ortcheck.isolate.search import Search, without_faults
from ortcheck.pipeline.samples import levels_to_check
from ortcheck.pipeline.task import Task
from ortcheck.report.checked import FusionCheck, StageCheck
from ortcheck.results import FIXED_MODEL, Fix, Origin
from ortcheck.rules.fusions import is_among
from ortcheck.variants.race import Timing, race


def check_fusions(task: Task, stages: Sequence[StageCheck], *, may_repair: bool) -> FusionCheck:
    """`stages` are the levels, and then the tools. A missed site is an error only if its pattern is required."""
    search = stages[0].search
    if search is None:
        return FusionCheck()
    optimized = search.judgements[-1].candidate.graph
    if optimized is None or not search.comparison.candidate.is_on_cpu:
        reason = "--require-fusion was not checked: fusions are counted only in a model that loads, and on the CPU."
        return FusionCheck(unchecked=reason if task.settings.require_fusion else None)

    task.progress("counting fusions")
    inventory = task.inventory
    required = [pattern for pattern in inventory.sites if is_among(pattern, task.settings.require_fusion)]
    options = replace(search.comparison.candidate.options, threads=1)
    misses = explain_misses(task.runtime, options, inventory, optimized, thorough=required)
    checked = FusionCheck(
        sites={pattern.name: len(sites) for pattern, sites in inventory.sites.items()},
        misses=misses,
        errors=[miss for miss in misses if miss.pattern in required],
        level=options.level,
        fused_by_tool={
            str(stage.stage): inventory.count_fused(made) for stage in stages[1:] if (made := stage.product)
        },
    )
    if not checked.errors or task.settings.no_fix:
        return checked
    if search.errors or not may_repair:  # there is one fixed model, and a right result comes first
        return replace(checked, notes=["No site was rewritten to fuse: mend the other error, and check that model."])
    return _with_fix(task, checked, inventory, search)


def _with_fix(task: Task, checked: FusionCheck, inventory: Inventory, search: Search) -> FusionCheck:
    if not any(miss.cure for miss in checked.errors):
        return replace(checked, notes=["No rewrite is known that makes these sites fuse and keeps every value."])
    task.progress("rewriting the missed sites, and proving the result")
    path = task.folder / FIXED_MODEL
    usual = [sample for sample in search.comparison.samples if sample.origin is not Origin.EDGE]
    new_samples = task.sampling.unseen(1)
    comparison = search.comparison.with_samples([*usual, *new_samples])
    precise = without_faults(comparison.candidate, search.tolerated).options
    try:
        rewritten = rewrite(inventory, checked.errors, comparison, precise, path) if usual else None
        if rewritten is None:
            return replace(checked, notes=["A rewrite of the missed sites was tried, but could not be proved."])
        original = comparison.candidate
        rivals = {"default": original, "model": original.on(rewritten.proof.fix.model)}
        timings = race(rivals, usual[0], task.progress)
    except UncheckedError as error:
        discard(path)
        return replace(checked, notes=[f"No fix was proved: {error}"])
    fix = Fix(
        model=FIXED_MODEL,
        edits=rewritten.edits,
        new_samples=len(comparison.run_reference().accepted(new_samples)),
        milliseconds={name: timing.milliseconds for name, timing in timings.items() if timing.is_finite},
        proved_on=[task.runtime.version],
    )
    return replace(checked, fix=fix, notes=[*rewritten.notes, *_notes_on_speed(timings["default"], timings["model"])])


def _notes_on_speed(original: Timing, rewritten: Timing) -> list[str]:
    if rewritten.beats(original) or original.beats(rewritten):
        return []
    return ["The rewritten model's speed is within the timing noise of the original's."]


def has_required_fusions(task: Task) -> bool:
    """Whether every site of a required pattern is fused under default options."""
    optimized = levels_to_check(task)[-1].run(()).graph
    if optimized is None:
        return False
    missed = task.inventory.missed(optimized)
    return not any(sites and is_among(pattern, task.settings.require_fusion) for pattern, sites in missed.items())
