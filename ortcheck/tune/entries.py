"""Checks which session options give correct results, and so may be chosen.

Tuning starts from the highest optimization level with all faulty optimizers disabled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ortcheck.checks.baseline import cross_check
from ortcheck.checks.levels.findings import why_no_evidence
from ortcheck.checks.result import Results
from ortcheck.checks.serving.check import ServingCheck
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Agreement, Comparison, Judgement
from ortcheck.compare.evidence import why_inconclusive
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import compare_outputs
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.isolate.search import Search, find_faults, without_faults
from ortcheck.isolate.severity import Policy
from ortcheck.report.render import words
from ortcheck.results import Kind, Level, Origin
from ortcheck.runtime.startup import require_provider
from ortcheck.tune.candidates import OptionChange, changes
from ortcheck.tuning_results import Goal
from ortcheck.variants import session
from ortcheck.variants.session import Session


class State(StrEnum):
    """The result of comparing a set of session options with the unoptimized model."""

    RIGHT = "right"
    ACCEPTED = "lossy, accepted"
    LOSSY = "lossy"
    WRONG = "wrong"
    """The results are wrong, or the comparison was inconclusive."""


@dataclass(frozen=True)
class Entry:
    """The starting options with some changes applied, and the result of checking them."""

    changes: tuple[OptionChange, ...]
    options: SessionOptions
    state: State
    error: float
    """The max error of the outputs, relative to their largest absolute value."""
    absolute_error: float

    @property
    def is_eligible(self) -> bool:
        """Whether these options may be chosen."""
        return self.state in (State.RIGHT, State.ACCEPTED)


def build_comparison(task: Task) -> Comparison:
    """Build the comparison of the highest optimization level with the unoptimized model.

    It leaves out edge-case samples, and includes the new samples on which the chosen options will be verified.
    """
    samples = [sample for sample in task.sampling.drawn.accepted if sample.origin is not Origin.EDGE]
    if reason := why_no_evidence(task.sampling, samples):
        raise UncheckedError(reason)
    highest = session.levels(task.runtime, task.subject.model)[-1]
    require_provider(task.runtime, task.subject.model, highest.options)
    return task.comparison(highest, samples + task.sampling.unseen(1))


def search_levels(task: Task, comparison: Comparison) -> Search:
    """Search all optimization levels for faults. Raise `UncheckedError` if the result cannot be trusted.

    The user's tolerance is ignored: it applies only to options that are lossy by design, and excuses no fault.
    """
    levels = session.levels(task.runtime, task.subject.model)
    measured = replace(comparison, tolerance=None)
    search = find_faults(measured.against_each(levels), Policy(only_warns=True), task.progress)
    # Every candidate is held to the baseline, so tuning would disable an optimizer that corrects it.
    if cross_check(search, Results()).search.excused:
        raise UncheckedError("the unoptimized model may be wrong, so it cannot be tuned; run ortcheck check on it.")
    if not search.faults and (
        reason := why_inconclusive(search.inconclusive, measured.samples) or search.why_incomplete()
    ):
        raise UncheckedError(reason)
    return search


def right_options(comparison: Comparison, search: Search) -> Entry:
    """Return the starting options: the highest level that is right with all faults disabled, with default threads.

    Raise `UncheckedError` if not even the unoptimized model is right on the chosen execution provider.
    """
    repaired = without_faults(comparison.candidate, search.faults).options
    options = [replace(repaired, level=level) for level in reversed(comparison.runtime.levels)]
    options.append(replace(repaired, level=Level.DISABLE, disabled=frozenset()))
    for start in options:
        entry = judge_changes(comparison, start, ())
        if entry.state is State.RIGHT:
            return entry
    raise UncheckedError("no session options give the right results on this provider; run ortcheck check to see why.")


def repeatable_options(task: Task, options: SessionOptions) -> tuple[SessionOptions, list[str]]:
    """Return the options with any change that keeps results from varying between runs, and a note if there is one.

    Raise `UncheckedError` if the results vary whatever the options are.
    """
    result = ServingCheck().run(task.for_proof(task.without_tolerance().sampling, options), Results())
    if result is None or not result.findings:
        return options, []
    problem = words.headline(result.findings[0])
    for remedy in result.remedies():
        if remedy.options:
            change = words.what_session_does(remedy.options.described())
            return remedy.options, [f"{problem}. To prevent that, every candidate {change}."]
    raise UncheckedError(f"no session options give repeatable results ({problem}); run ortcheck check to see why.")


def with_options(comparison: Comparison, options: SessionOptions) -> Comparison:
    """Return the comparison with a candidate that uses exactly these session options."""
    return comparison.against(Session(comparison.runtime, comparison.candidate.model, options, is_exact=True))


def single_changes(comparison: Comparison, start: SessionOptions, goal: Goal) -> list[Entry]:
    """Check each possible change to the starting options on its own, and return an entry for each.

    A change that acts only on the graph is left out if its optimized graph is the same as an earlier one.
    """
    fired = with_options(comparison, start).run_candidate().fired
    offered = [change for change in changes(comparison.runtime, start, goal, fired) if change.apply(start) != start]
    comparisons = [with_options(comparison, change.apply(start)) for change in offered]
    outcomes = comparison.runtime.map(Comparison.run_candidate, comparisons)
    graphs = {with_options(comparison, start).run_candidate().graph}
    entries = []
    for change, outcome in zip(offered, outcomes, strict=True):
        if not (change.acts_on_graph and outcome.graph and outcome.graph in graphs):
            entries.append(judge_changes(comparison, start, [change]))
            graphs.add(outcome.graph)
    return entries


def judge_changes(comparison: Comparison, start: SessionOptions, made: Sequence[OptionChange]) -> Entry:
    """Apply the changes `made` to the starting options, and compare the result with the unoptimized model."""
    options = start
    for change in made:
        options = change.apply(options)
    within_tolerance = with_options(comparison, options)
    measured = compare(replace(within_tolerance, tolerance=None))

    state = State.RIGHT if measured.agreement is Agreement.SAME else State.WRONG
    # A change that is lossy by design counts as lossy even if these samples show no difference.
    only_loses_accuracy = all(mismatch.kind is Kind.VALUES for mismatch in measured.mismatches)
    if only_loses_accuracy and any(change.is_lossy for change in made):
        is_accepted = comparison.tolerance and compare(within_tolerance).agreement is Agreement.SAME
        state = State.ACCEPTED if is_accepted else State.LOSSY
    return Entry(tuple(made), options, state, *_errors(measured))


def _errors(judgement: Judgement) -> tuple[float, float]:
    """Return the max error relative to the largest absolute value, and the max absolute error.

    Both are measured on the user's samples if there are any, and otherwise on all samples. They are infinite if nothing
    could be compared.
    """
    samples = judgement.baseline.accepted(judgement.comparison.samples)
    shares, distances = [], []
    for sample in [sample for sample in samples if sample.origin is Origin.GIVEN] or samples:
        outputs = judgement.baseline.outputs(sample) or {}
        for difference in compare_outputs(outputs, judgement.candidate.outputs(sample) or {}).values():
            shares.append(difference.size)
            distances.append(difference.absolute if difference.size < math.inf else math.inf)
    return max(shares, default=math.inf), max(distances, default=math.inf)
