"""Compares each optimization level on another machine with the unoptimized model on this one.

A target takes the place of an execution provider, so its faults are found, reduced and repaired by the same search.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ortcheck.checks import faults, remedies, workload
from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Remedy, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.checks.undefined import why_not_a_fault
from ortcheck.compare.comparison import Agreement
from ortcheck.compare.judge import compare_all
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import DEFAULTS
from ortcheck.errors import UncheckedError
from ortcheck.graph.portability import tied_nodes
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search, find_faults
from ortcheck.repair.fewest import EditPlan, fewest_edits
from ortcheck.report.findings import of_fault
from ortcheck.results import Level, Severity, Stage
from ortcheck.runtime.targets import WEB, Machine
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Session


class TargetCheck(Check):
    """The check that a model gives the same results on one `--target` as on this machine."""

    covers_conversions = True

    def __init__(self, target: str) -> None:
        self._target = target
        self.name = f"--target {target}"
        self.column = target

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        return [cls(target) for target in task.settings.target]

    def prefetch(self, task: Task) -> None:
        task.runtime.machine(self._target)

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        task = earlier.corrected(task)
        if not task.usual_samples:
            return None
        task.progress(f"running it on {self._target}")
        machine = task.runtime.machine(self._target)
        sessions = _sessions(task, machine, earlier)
        samples = workload.samples_for(task, machine)
        coverage = _agreement_of_distinct_blocks(task, machine, sessions, samples)
        if coverage:
            levels = {session.level: "ok" for session in sessions}
            return CheckResult(judged=coverage, target=machine.summary(levels, is_on_whole_model=False))

        # A difference may turn out to be no fault, so the search must not stop at the first.
        policy = replace(task.policy, may_accept=True)
        comparisons = task.comparison(sessions[-1], samples).against_each(sessions)
        return _result(task, machine, find_faults(comparisons, policy, task.progress, task.unrepeatable), earlier)


def _sessions(task: Task, machine: Machine, earlier: Results) -> list[Session]:
    """Return the sessions to run on the target, lowest level first, with the host's faulty optimizers disabled."""
    options = earlier.options_without_faults or task.as_shipped.options
    if not earlier.errors:  # a precision trade-off that the host tolerates is still on when the model ships
        options = task.as_shipped.options
    session = Session(task.runtime, task.model, replace(options, provider=Provider(machine.name)))
    levels = [level for level in (Level.DISABLE, *task.runtime.levels) if level in machine.pool.greeting["levels"]]
    if task.shipped:
        levels = [options.level if options.level in levels else DEFAULTS.level]
    return [session.at(level) for level in levels]


def _agreement_of_distinct_blocks(
    task: Task, machine: Machine, sessions: Sequence[Session], samples: Sequence[Sample]
) -> SampleCoverage | None:
    """Load the whole model on an emulated target, and run one copy of each repeated block there.

    Return None if the whole model must be run instead: because it is small, does not load, or a block differs.
    """
    blocks = workload.distinct_blocks(task, machine, samples)
    if blocks is None:
        return None
    model = task.model.source or task.model
    if any(task.runtime.map(lambda session: task.runtime.run(model, (), session.options).failure, sessions)):
        return None
    comparison = replace(task.comparison(sessions[-1], blocks.samples).on(blocks.model), tolerance=None)
    judgements = compare_all(comparison.against_each(session.on(blocks.model) for session in sessions))
    for judgement in judgements:
        if judgement.agreement is not Agreement.SAME or len(judgement.agreed) < len(samples):
            return None
    return SampleCoverage(samples)


def _result(task: Task, machine: Machine, search: Search, earlier: Results) -> CheckResult:
    """Build the check's result from the fault search, and look for edits that fix its errors."""
    search, excuses = _without_false_faults(task, search, earlier)
    # A repair need not remove the excused differences.
    tolerant = replace(search, harmless=[*search.harmless, *(fault.mismatch for fault in search.excused)])
    plan = None
    limit = _limit_of(machine, search)
    if search.errors and not (limit or task.settings.no_fix or earlier.is_baseline_wrong):
        task.announce([of_fault(fault, Stage.SESSION, search.model, None) for fault in search.errors])
        task.progress(f"searching for a repair on {machine.name}")
        plan = EditPlan()
        with contextlib.suppress(UncheckedError):  # the faults are reported even without a fix
            plan = fewest_edits(tolerant)

    result = faults.result_of(task, search, Stage.SESSION, plan)
    findings = list(result.findings)
    for place, finding in enumerate(findings):
        if excuse := excuses.get(tuple(finding.nodes)):
            findings[place] = replace(finding, explanation=excuse, title=f"{machine.name} and this machine differ")
        elif limit and finding.severity is Severity.ERROR:
            findings[place] = replace(finding, explanation=limit)
    # Without a sample that could be compared, a level that merely ran is not known to be right.
    is_compared = search.faults or (result.judged and result.judged.agreed)
    return replace(
        result,
        findings=findings,
        reproducers=() if limit else result.reproducers,
        differences=[replace(difference, against=f"host, on {machine.name}") for difference in result.differences],
        profiles=(),
        remedies=partial(_remedies, task, tolerant, plan) if plan else tuple,
        target=machine.summary(faults.level_states(search) if is_compared else {}, is_on_whole_model=True),
    )


def _limit_of(machine: Machine, search: Search) -> str | None:
    """Explain a failure that is a known limit of the machine and no bug, or return None if there is none."""
    if not any(fault.mismatch.failure for fault in search.errors):
        return None
    if tied_nodes(search.model):
        return f"The file has operators for one kind of CPU, which {machine.name} lacks. Ship the original model."
    others = [value.name for value in search.model.proto.graph.output if not value.type.HasField("tensor_type")]
    if machine.name == WEB and others:
        return (
            f"The JavaScript API returns only tensors, and {others[0]} is not one. Export the model without that "
            "output, for example with zipmap=False."
        )
    return None


def _without_false_faults(task: Task, search: Search, earlier: Results) -> tuple[Search, dict[tuple[str, ...], str]]:
    """Drop the faults that the host has too, and turn those that are not the target's into warnings.

    Also return the reason for each such warning, by the names of its nodes.
    """
    known = [finding for result in earlier.all for finding in result.findings if finding.provider is None]
    kept: list[Fault] = []
    excused, excuses = [], {}
    for fault in search.faults:
        finding = of_fault(fault, Stage.SESSION, search.model, None)
        is_known = any(old.severity is finding.severity and set(old.nodes) & set(finding.nodes) for old in known)
        if fault.provider is None and is_known:
            excused.append(fault)
        elif excuse := why_not_a_fault(search.comparison, fault):
            excuses[tuple(finding.nodes)] = excuse
            kept.append(replace(fault, is_error=task.settings.strict, real_values=None))
            excused.append(fault)
        else:
            kept.append(fault)
    return replace(search, faults=kept, excused=excused), excuses


def _remedies(task: Task, search: Search, plan: EditPlan) -> Iterator[Remedy]:
    """Yield the edited model, and then the session options, without the target in place of their provider."""
    for remedy in remedies.of_search(task, search, plan):
        provider = task.as_shipped.options.provider
        yield replace(remedy, options=remedy.options and replace(remedy.options, provider=provider))
