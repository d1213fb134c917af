"""Runs each fault's small model again, to collect the outputs and graphs for its reproducer and its drawings."""

import logging

from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.search import Search, without_faults
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.repair.fewest import EditPlan
from ortcheck.report import sketch
from ortcheck.report.fault_runs import DrawnShapes, FaultRuns, Snapshot
from ortcheck.results import Kind
from ortcheck.rules import Evidence
from ortcheck.runtime.trial import Outcome

logger = logging.getLogger(__name__)


def fault_runs_of(fault: Fault, search: Search, plan: EditPlan | None) -> FaultRuns | None:
    """Run the fault's small model unoptimized and optimized for the report. Return None if the runs cannot be made.

    `plan` is given if a fix was searched for. For an error, the result then also has a run with the fix applied.
    """
    logger.debug("running %s for the report", fault.case.model)
    try:
        oracle = _oracle_showing_fault(fault, search)
        candidate = oracle.candidate.on(fault.case.model)
        return FaultRuns(
            candidate,
            product=candidate.product(),
            baseline=oracle.run_baseline(fault.case),
            shapes=_shapes(oracle, fault, fault.case.model),
            faulty=_snapshot("After the optimizer", oracle.run(fault.case), oracle, fault),
            repaired=_repaired_snapshot(fault, oracle, search, plan) if plan and fault.is_error else None,
        )
    except UncheckedError:
        return None


def _oracle_showing_fault(fault: Fault, search: Search) -> Oracle:
    """Return an oracle whose candidate reproduces the fault on the fault's small model.

    The candidate has the user's options if those reproduce it. Otherwise the faults that were found before this one, or
    else the tolerated trade-offs, are disabled.
    """
    candidate = search.candidate_at(fault.mismatch.level)
    oracle = Oracle(search.comparison.against(candidate), fault.mismatch)
    if fault.real_values is not None and oracle.shows(fault.case):
        return oracle
    earlier = search.faults[: search.faults.index(fault)] if fault in search.faults else []
    return oracle.against(without_faults(candidate, earlier or search.tolerated))


def _repaired_snapshot(fault: Fault, oracle: Oracle, search: Search, plan: EditPlan) -> Snapshot | None:
    """Run the fault's small model with the planned edits or, if none applies to it, with the culprits disabled.

    Return None if no edit applies and the fault cannot be avoided through options.
    """
    case = fault.case
    repaired = edited(case.model, _edits_for(case, oracle, plan))
    if repaired.path != case.model.path:
        return _snapshot("After the fix", oracle.run(Case(repaired, case.samples)), oracle, fault)
    if not fault.is_avoidable:
        return None
    title = f"With {fault.setting.key}" if fault.setting else f"Without {' + '.join(fault.culprits)}"
    without_culprits = search.repaired(search.candidate_at(fault.mismatch.level))
    return _snapshot(title, oracle.against(without_culprits).run(case), oracle, fault)


def _edits_for(case: Case, oracle: Oracle, plan: EditPlan) -> list[Edit]:
    """Return the plan's edits, adapted to the small model in `case`.

    A no-op fence can be reused, as it does nothing in a model that lacks its node. A rule's rewrite is tied to a site
    in the whole model, so the rule is matched again.
    """
    edits = [edit for edit in plan.edits if not isinstance(edit, Rewrite)]
    rules = dict.fromkeys(edit.rule for edit in plan.edits if isinstance(edit, Rewrite))
    evidence = Evidence(oracle.runtime, case.samples)
    for rule in rules:
        edits += [Rewrite(rule, site) for site in rule.pattern(case.model, evidence)]
    return edits


def _snapshot(title: str, outcome: Outcome, oracle: Oracle, fault: Fault) -> Snapshot:
    """Package a run for the report, with the tensor shapes of its optimized graph if they can be measured."""
    if outcome.graph and oracle.candidate.is_on_cpu:  # a graph saved by another provider cannot be rerun
        return Snapshot(title, outcome, _shapes(oracle, fault, outcome.graph))
    return Snapshot(title, outcome, {})


def _shapes(oracle: Oracle, fault: Fault, model: Model) -> DrawnShapes:
    """Measure the shapes of the tensors that a drawing of `model` shows, on the fault's first sample.

    The result is empty for a hang, and for a warning, whose drawings are written too rarely to be worth a run.
    """
    samples = fault.case.samples
    if not samples or not fault.is_error or fault.mismatch.kind is Kind.HANG:
        return {}
    sequences: set[str] = set()
    for node in model.index.nodes:
        if node.op_type == "SequenceConstruct":
            sequences.update(node.output)
    tensors = [name for name in sketch.tensors(model, model.index.working) if name not in sequences]
    if not tensors:
        return {}
    return oracle.runtime.probe_shapes(model, samples, tensors).get(samples[0], {})
