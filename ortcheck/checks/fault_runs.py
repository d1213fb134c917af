"""Runs each fault's small model once more, for its reproducer and its drawings."""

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
    """Make the runs, or return None if that fails. With a `plan`, a fix was sought, and its effect is shown too."""
    logger.debug("running %s for the report", fault.case.model)
    try:
        oracle = _showing(fault, search)
        candidate = oracle.candidate.on(fault.case.model)
        return FaultRuns(
            candidate,
            product=candidate.product(),
            reference=oracle.run_baseline(fault.case),
            shapes=_shapes(oracle, fault, fault.case.model),
            faulty=_snapshot("After the optimizer", oracle.run(fault.case), oracle, fault),
            repaired=_repaired(fault, oracle, search, plan) if plan and fault.is_error else None,
        )
    except UncheckedError:
        return None


def _showing(fault: Fault, search: Search) -> Oracle:
    """With the options that show the fault: the user's, or else with the faults found before it switched off."""
    candidate = search.candidate_at(fault.mismatch.level)
    oracle = Oracle(search.comparison.against(candidate), fault.mismatch)
    if fault.real_values is not None and oracle.shows(fault.case):
        return oracle
    earlier = search.faults[: search.faults.index(fault)] if fault in search.faults else []
    return oracle.against(without_faults(candidate, earlier or search.tolerated))


def _repaired(fault: Fault, oracle: Oracle, search: Search, plan: EditPlan) -> Snapshot | None:
    """The small model with the edits of the fixed model, or else with the culprits left out."""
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
    """A fence skips a model that lacks its node, but a rule must find its sites anew."""
    edits = [edit for edit in plan.edits if not isinstance(edit, Rewrite)]
    rules = dict.fromkeys(edit.rule for edit in plan.edits if isinstance(edit, Rewrite))
    evidence = Evidence(oracle.runtime, case.samples)
    return [*edits, *(Rewrite(rule, site) for rule in rules for site in rule.pattern(case.model, evidence))]


def _snapshot(title: str, outcome: Outcome, oracle: Oracle, fault: Fault) -> Snapshot:
    if outcome.graph and oracle.candidate.is_on_cpu:  # another provider's graph runs nowhere else
        return Snapshot(title, outcome, _shapes(oracle, fault, outcome.graph))
    return Snapshot(title, outcome, {})


def _shapes(oracle: Oracle, fault: Fault, model: Model) -> DrawnShapes:
    """A warning's drawings are seldom written, so they cost no trial."""
    samples = fault.case.samples
    if not samples or not fault.is_error or fault.mismatch.kind is Kind.HANG:
        return {}
    sequences = {name for node in model.index.nodes if node.op_type == "SequenceConstruct" for name in node.output}
    tensors = [name for name in sketch.tensors(model, model.index.working) if name not in sequences]
    return oracle.runtime.probe_shapes(model, samples, tensors).get(samples[0], {}) if tensors else {}
