"""Tests whether a model gets faster when the patterns that ONNX Runtime failed to fuse are rewritten to fuse."""

from collections.abc import Sequence
from dataclasses import replace

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import explain_misses
from ortcheck.checks.fusions.rewriting import remedies
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison
from ortcheck.config.session_file import SessionFile
from ortcheck.graph.load import sha256
from ortcheck.graph.save import move
from ortcheck.pipeline.fix import prove_remedy
from ortcheck.results import FIXED_MODEL, FIXED_SESSION
from ortcheck.runtime.trial import Sample
from ortcheck.tune.candidates import tuned_cores
from ortcheck.tuning_results import Goal, RewrittenModel
from ortcheck.variants.race import race


def race_rewritten(
    task: Task, right: Comparison, chosen: Comparison, timed: Sequence[Sample], goal: Goal
) -> RewrittenModel | None:
    """Rewrite the model's unfused patterns, verify the result, and time it against the original.

    Return None if there is no verified rewrite. The rewritten model and its session options are written to the results
    folder only if it is faster. The candidate of `right` has the options that tuning started from, and the candidate of
    `chosen` has the fastest options.
    """
    optimized = right.run_candidate().graph
    if optimized is None or not right.candidate.is_on_cpu or goal not in (Goal.LATENCY, Goal.THROUGHPUT):
        return None
    task.progress("rewriting the patterns that are not fused")
    inventory = Inventory.of(task.model)
    precise = right.candidate.options
    misses = explain_misses(task.runtime, precise, inventory, optimized, thorough=inventory.sites)
    remedy = next(remedies(task.without_tolerance(), inventory, misses, precise), None)
    if remedy is None:
        return None
    proof = prove_remedy(task, replace(remedy, options=chosen.candidate.options))
    if proof.rejection_reason or proof.draft.path is None:
        return None

    fixed = proof.draft.task.as_shipped
    rivals = {"original": chosen.candidate, "rewritten": fixed}
    rounds = race(rivals, timed, task.progress, task.settings.concurrency)
    timings = {name: one.timing(goal) for name, one in rounds.items()}
    milliseconds = {name: timing.each_round for name, timing in timings.items()}
    outcome = RewrittenModel(remedy.description.edits, list(remedy.notes), milliseconds)
    if rounds["original"].was_busy or not timings["rewritten"].beats(timings["original"]):
        return outcome
    stored = SessionFile(fixed.options, task.runtime.version, sha256(proof.draft.path), tuned_cores(fixed.options))
    stored.write(task.folder / FIXED_SESSION)
    move(proof.draft.path, task.folder)
    return replace(outcome, is_faster=True, model=FIXED_MODEL, session_file=FIXED_SESSION)
