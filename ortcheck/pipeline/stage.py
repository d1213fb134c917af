"""What follows a search, for the levels and a tool alike: the repair, the exhibits, and whether it is conclusive."""

from ortcheck.errors import UncheckedError
from ortcheck.graph.save import discard
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search
from ortcheck.pipeline.exhibits import exhibit_of
from ortcheck.pipeline.task import Task
from ortcheck.repair.repair import Repair, repair
from ortcheck.report.checked import StageCheck
from ortcheck.report.fixes import fixed_model_name
from ortcheck.results import Origin
from ortcheck.variants.variant import Variant


def conclude(
    task: Task, search: Search, session_search: Search | None = None, *, may_repair: bool = True
) -> StageCheck:
    """For a tool's search, `session_search` is that of the levels. Trouble from here on loses no fault."""
    stage = search.comparison.candidate.stage
    path = task.folder / fixed_model_name(stage)
    repaired, notes = None, []
    if search.errors and may_repair and not task.settings.no_fix:
        task.progress("repairing, and proving the repair")
        try:
            repaired = repair(search, task.sampling.unseen, path, session_search, task.progress)
        except UncheckedError as error:
            discard(path)
            notes.append(f"No fix was proved: {error}")
    if repaired:
        search = repaired.search
        if not repaired.model_proof and not (repaired.session_proof and task.shipped):
            notes.append("No edit of the model could be proved to cure it.")
        if repaired.model_proof and not session_search:
            notes += _lost_edges(search, repaired.model_proof.fix)

    exhibits = {fault: exhibit_of(fault, search, repaired) for fault in _faults_to_report(search, repaired)}
    unchecked = None if search.errors or search.policy.only_warns else _why_inconclusive(search)
    if unchecked is None:
        notes += _caveats(search)
    return StageCheck(stage, search, repaired, exhibits, notes, unchecked)


def _lost_edges(search: Search, fix: Variant) -> list[str]:
    """Edge samples do not bind a fix. But a new node may refuse one, such as an empty batch, that the old one took."""
    edges = [sample for sample in search.comparison.samples if sample.origin is Origin.EDGE]
    taken = search.judgements[-1].candidate.accepted(edges)
    if not taken:
        return []
    try:
        still_taken = fix.run(taken).accepted(taken)
    except UncheckedError as error:
        return [f"The fixed model was not run on the edge samples: {error}"]
    lost = ", ".join(repr(sample.name) for sample in taken if sample not in still_taken)
    return [f"Unlike the original, the fixed model does not run on these edge samples: {lost}."] if lost else []


def _faults_to_report(search: Search, repaired: Repair | None) -> list[Fault]:
    """Errors first. With them, those of the user's model that only its repair brought to light."""
    faults = list(search.faults)
    if repaired and repaired.draft is search.model:
        known = {culprit for fault in faults for culprit in fault.culprits}
        faults += [fault for fault in repaired.plan.later_faults if not known.issuperset(fault.culprits)]
    return sorted(faults, key=lambda fault: not fault.is_error)


def _why_inconclusive(search: Search) -> str | None:
    try:
        return search.why_inconclusive()
    except UncheckedError as error:
        return str(error)


def _caveats(search: Search) -> list[str]:
    """What could not be told, but does not decide the verdict."""
    notes = []
    if search.harmless and not search.policy.only_warns:
        notes.append("An inner tensor changed, but no output did, nor any piece of the model run by itself.")
    if unsplit := [judgement.comparison.candidate for judgement in search.judgements if judgement.is_by_outputs_alone]:
        notes.append(f"The graph of {unsplit[0]} could not be judged region by region, so only its outputs were.")
    if search.interruption:
        notes.append(f"The search stopped early, so there may be more faults: {search.interruption}")
    if search.doubts:
        sample, doubt = next(iter(search.doubts.items()))
        notes.append(f"Of the samples, {len(search.doubts)} could not be judged. On {sample.name}, {doubt}.")
    return notes
