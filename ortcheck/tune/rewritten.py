"""Races the model against the same with its missed fusions rewritten."""

from dataclasses import replace

from ortcheck.compare.comparison import Comparison
from ortcheck.config.session_file import SessionFile
from ortcheck.fusion.reasons import explain_misses
from ortcheck.fusion.rewriting import rewrite
from ortcheck.graph.load import sha256
from ortcheck.graph.save import discard
from ortcheck.pipeline.task import Task
from ortcheck.repair.proof import prove
from ortcheck.results import FIXED_MODEL, FIXED_SESSION
from ortcheck.tuning_results import Rewrite
from ortcheck.variants.race import race


def race_rewritten(task: Task, right: Comparison, chosen: Comparison) -> Rewrite | None:
    """None if no missed site has a proved rewrite. The files stay only if the rewritten model wins.

    The candidate of `right` has the options at the start, and that of `chosen` the fastest.
    """
    optimized = right.run_candidate().graph
    if optimized is None or not right.candidate.is_on_cpu:
        return None
    task.progress("rewriting the sites that are not fused")
    inventory = task.inventory
    precise = replace(right.candidate.options, threads=1)
    misses = explain_misses(task.runtime, precise, inventory, optimized, thorough=inventory.sites)
    path = task.folder / FIXED_MODEL
    rewritten = rewrite(inventory, misses, replace(right, tolerance=None), precise, path)
    if rewritten is None:
        return None

    original = chosen.candidate
    fixed = original.on(rewritten.proof.fix.model)
    timings = race({"original": original, "rewritten": fixed}, right.samples[0], task.progress)
    milliseconds = {name: timing.each_round for name, timing in timings.items()}
    outcome = Rewrite(rewritten.edits, rewritten.notes, milliseconds)
    if timings["rewritten"].beats(timings["original"]) and prove(chosen, [fixed]).holds:
        SessionFile(fixed.options, task.runtime.version, sha256(path)).write(task.folder / FIXED_SESSION)
        return replace(outcome, is_faster=True, model=FIXED_MODEL, session_file=FIXED_SESSION)
    discard(path)
    return outcome
