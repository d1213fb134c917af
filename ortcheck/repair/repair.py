"""Finds and proves the fixes for a search's errors, be they of the levels or of a tool.

There are two: a model that is right under default options and, for the levels, options that cure the original.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.compare.comparison import Comparison
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import discard, save
from ortcheck.isolate.search import Progress, Search, find_faults, without_faults
from ortcheck.isolate.severity import Policy
from ortcheck.repair import timing
from ortcheck.repair.fewest import EditPlan, binding_samples, fewest_edits
from ortcheck.repair.proof import Proof, has_same_interface, prove, prove_file
from ortcheck.results import Level
from ortcheck.runtime.trial import Sample
from ortcheck.variants import session
from ortcheck.variants.session import Session

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Repair:
    """The fixes that were proved, and what was learnt on the way."""

    search: Search
    """The one that they answer. It has more samples than the first if a proof found a new fault."""
    plan: EditPlan = field(default_factory=EditPlan)
    draft: Model | None = None
    """What the plan's edits were made to: the user's model, or a tool's result without the guilty steps."""
    model: Proof | None = None
    session: Proof | None = None
    failed_samples: frozenset[Sample | None] = frozenset()
    """Those on which a proof did not hold."""
    new_samples: int = 0
    """How many samples the proofs used that the search had not seen."""
    milliseconds: dict[str, float] = field(default_factory=dict)


def repair(
    search: Search,
    unseen: Callable[[int], list[Sample]],
    path: Path,
    levels: Search | None = None,
    progress: Progress = lambda _: None,
) -> Repair:
    """A fixed model goes to `path`, and stays there only if it is proved. `unseen` gives new samples for each attempt.

    For a tool's search, `levels` is that of the levels, whose options and trade-offs the tool's result will meet too.
    """
    for attempt in range(1, MAX_ATTEMPTS + 1):
        discard(path)
        new_samples = unseen(attempt)
        found = _attempt(search, levels or search, new_samples, path)
        new_failures = [sample for sample in new_samples if sample in found.failed_samples]
        if not new_failures or attempt == MAX_ATTEMPTS:
            break
        logger.debug("a proof failed on %s, so the search starts again with it", new_failures[0].name)
        wider = search.comparison.with_samples([*search.comparison.samples, *new_failures])
        search = find_faults(wider.against_each(search.candidates), search.policy, progress, search.doubts)
    return found


def _attempt(search: Search, levels: Search, new_samples: list[Sample], path: Path) -> Repair:
    if not search.comparison.samples:
        return Repair(search)
    failing = dict.fromkeys(fault.mismatch.sample for fault in search.errors if fault.mismatch.sample)
    test = search.comparison.with_samples([*failing, *new_samples])
    candidate = search.comparison.candidate

    # With options that the user ships, the model is not meant to run under the defaults.
    is_shipped = isinstance(candidate, Session) and candidate.is_exact
    found = Repair(search) if is_shipped else _fix_model(search, levels, test, path)
    if isinstance(candidate, Session):
        found = _with_session_fix(found, candidate, test)
        proofs = {name: proof for name, proof in (("model", found.model), ("session", found.session)) if proof}
        found = replace(found, milliseconds=timing.of_fixes(search.judgements[-1], proofs, test.samples[0]))
    if found.model or found.session:
        found = replace(found, new_samples=len(test.run_reference().accepted(new_samples)))
    return found


def _fix_model(search: Search, levels: Search, test: Comparison, path: Path) -> Repair:
    """Take the candidate's product without the guilty steps, and edit it wherever a level breaks it."""
    draft = search.cured(search.comparison.candidate).product()
    if not isinstance(draft, Model):
        return Repair(search)
    shipped = levels.comparison.candidate
    precise = without_faults(shipped, levels.tolerated)

    def write_and_prove(model: Model) -> Proof:
        save(model, path)
        return prove_file(test, path, shipped.options, precise.options, search.harmless)

    is_original = draft is search.model
    proof, plan = None, EditPlan()
    if is_original:  # what the levels do to it is known
        plan = fewest_edits(search)
    elif (proof := write_and_prove(draft)).mismatches:
        draft = load(path, test.runtime.folder)
        of_draft = test.with_samples(proof.judgement.comparison.samples).on(draft)
        candidates = session.levels(test.runtime, draft, like=precise.options)
        at_levels = find_faults(of_draft.against_each(candidates), Policy(strict=True))
        plan = fewest_edits(at_levels) if at_levels.errors else plan
    if plan.model:
        proof = write_and_prove(plan.model)

    found = Repair(search, plan, draft, failed_samples=_failed_samples(proof))
    # A tool may change the interface on purpose, as when it retypes token ids.
    if proof and proof.holds and (not is_original or has_same_interface(draft, proof.fix.model)):
        return replace(found, model=proof)
    discard(path)
    return found


def _with_session_fix(found: Repair, candidate: Session, test: Comparison) -> Repair:
    """The highest level at which leaving out the culprits is enough."""
    search = found.search
    must_pass = binding_samples(search)
    ascending = [Level.DISABLE, *test.runtime.levels]
    for level in reversed(ascending[: ascending.index(candidate.level) + 1]):
        fix = search.cured(candidate).at(level)
        on_known_samples = prove(search.comparison, [fix], search.harmless)
        if _failed_samples(on_known_samples).isdisjoint(must_pass):
            proof = prove(test, [fix], search.harmless)
            found = replace(found, failed_samples=found.failed_samples | _failed_samples(proof))
            if proof.holds:
                return replace(found, session=proof)
    return found


def _failed_samples(proof: Proof | None) -> frozenset[Sample | None]:
    return frozenset(mismatch.sample for mismatch in proof.mismatches) if proof else frozenset()
