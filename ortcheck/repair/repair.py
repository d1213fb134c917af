"""Finds and proves the fixes for a search's errors, be they of the levels or of a tool.

There are two: a model that is right under default options and, for the levels, options that cure the original.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.compare.comparison import Comparison
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.graph.save import discard, save
from ortcheck.isolate.case import Case
from ortcheck.isolate.search import Progress, Search, find_faults, without_faults
from ortcheck.isolate.severity import Policy
from ortcheck.repair import timing
from ortcheck.repair.fewest import EditPlan, binding_samples, fewest_edits
from ortcheck.repair.lowered import is_wrong_on_cpu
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
    """The search whose errors they cure. It has more samples than the first one if a proof found a new fault."""
    draft: Model | None = None
    """What the edits were made to: the user's model, or a tool's result without the guilty steps."""
    plan: EditPlan = field(default_factory=EditPlan)
    model_proof: Proof | None = None
    """Of the fixed model; None if there is none."""
    session_proof: Proof | None = None
    """Of the session options; None if there are none."""
    failed_samples: frozenset[Sample | None] = frozenset()
    """Those on which a proof did not hold."""
    new_samples: int = 0
    """How many samples the proofs used that the search had not seen."""
    milliseconds: dict[str, float] = field(default_factory=dict)

    @property
    def proofs(self) -> dict[str, Proof]:
        """Those that hold, under the names that the report gives the two fixes."""
        named = {"model": self.model_proof, "session": self.session_proof}
        return {name: proof for name, proof in named.items() if proof}


def repair(
    search: Search,
    unseen: Callable[[int], list[Sample]],
    path: Path,
    session_search: Search | None = None,
    progress: Progress = lambda _: None,
) -> Repair:
    """Write a fixed model to `path`, where it stays only if it is proved. `unseen` gives each attempt new samples.

    A tool's repair takes the `session_search` too, as its result will meet the same options and trade-offs.
    """
    for attempt in range(1, MAX_ATTEMPTS + 1):
        discard(path)
        new_samples = _with_sound_reference(search, unseen(attempt))
        found = _attempt(search, session_search or search, new_samples, path)
        new_failures = [sample for sample in new_samples if sample in found.failed_samples]
        if not new_failures or attempt == MAX_ATTEMPTS:
            break
        logger.debug("a proof failed on %s, so the search starts again with it", new_failures[0].name)
        wider = search.comparison.with_samples([*search.comparison.samples, *new_failures])
        search = find_faults(wider.against_each(search.candidates), search.policy, progress, search.doubts)
    return found


def _with_sound_reference(search: Search, samples: list[Sample]) -> list[Sample]:
    """A node that is hard for a provider may be too hard for the CPU on some sample, and a right fix differs there."""
    nodes = frozenset(tag for fault in search.errors if fault.provider for tag in fault.nodes)
    if not nodes:
        return samples
    runtime = search.comparison.runtime
    return [sample for sample in samples if not is_wrong_on_cpu(runtime, nodes, Case(search.model, (sample,)))]


def _attempt(search: Search, session_search: Search, new_samples: list[Sample], path: Path) -> Repair:
    """Find each fix, and prove it on the samples that showed the errors and on the new ones."""
    if not search.comparison.samples:
        return Repair(search)
    failing = dict.fromkeys(fault.mismatch.sample for fault in search.errors if fault.mismatch.sample)
    test = search.comparison.with_samples([*failing, *new_samples])
    candidate = search.comparison.candidate

    def fix_model() -> Repair:
        has_users_options = isinstance(candidate, Session) and candidate.is_exact
        if has_users_options:  # then the model is not meant to run under the defaults
            return Repair(search)
        return _ModelFixer(search, session_search, test, path).fix()

    def fix_session() -> Repair:
        return _session_fix(search, candidate, test) if isinstance(candidate, Session) else Repair(search)

    # Side by side, as writing a model and reading it back leaves the other cores idle.
    found, by_options = test.runtime.map(lambda fix: fix(), [fix_model, fix_session])
    failed_samples = found.failed_samples | by_options.failed_samples
    found = replace(found, session_proof=by_options.session_proof, failed_samples=failed_samples)
    if isinstance(candidate, Session):
        found = replace(found, milliseconds=timing.of_fixes(search.judgements[-1], found.proofs, test.samples[0]))
    if found.proofs:
        found = replace(found, new_samples=len(test.run_reference().accepted(new_samples)))
    return found


@dataclass(frozen=True)
class _ModelFixer:
    """Takes the candidate's product without the guilty steps, and edits it wherever a level breaks it."""

    search: Search
    session_search: Search
    test: Comparison
    path: Path

    def fix(self) -> Repair:
        draft = self.search.cured(self.search.comparison.candidate).product()
        if not isinstance(draft, Model):
            return Repair(self.search)
        if draft is self.search.model:  # what the levels do to it is known
            return self._edit(draft, self.search)
        proof = self._write_and_prove(draft)
        if not proof.mismatches:
            return self._keep_if_proved(Repair(self.search, draft), proof)
        written = proof.fix.model
        on_written = self.test.with_samples(proof.judgement.comparison.samples).on(written)
        levels = session.levels(self.test.runtime, written, like=self._precise_options())
        search = find_faults(on_written.against_each(levels), Policy(strict=True))
        if not search.errors:  # so it is the tool that is still wrong
            return self._keep_if_proved(Repair(self.search, draft), proof)
        return self._edit(written, search)

    def _edit(self, draft: Model, search_of_draft: Search) -> Repair:
        plan = fewest_edits(search_of_draft)
        proof = self._write_and_prove(plan.model) if plan.model else None
        return self._keep_if_proved(Repair(self.search, draft, plan), proof)

    def _write_and_prove(self, model: Model) -> Proof:
        save(model, self.path)
        shipped = self.session_search.comparison.candidate.options
        return prove_file(self.test, self.path, shipped, self._precise_options(), self.search.harmless)

    def _precise_options(self) -> SessionOptions:
        """The shipped ones, without the trade-offs."""
        return without_faults(self.session_search.comparison.candidate, self.session_search.tolerated).options

    def _keep_if_proved(self, found: Repair, proof: Proof | None) -> Repair:
        """Edits must leave the draft's interface alone. A tool may change it, as when it retypes token ids."""
        if proof and proof.holds and found.draft and has_same_interface(found.draft, proof.fix.model):
            return replace(found, model_proof=proof)
        discard(self.path)
        return replace(found, failed_samples=_failed_samples(proof))


def _session_fix(search: Search, candidate: Session, test: Comparison) -> Repair:
    """The options of the highest level at which leaving out the culprits is enough."""
    found = Repair(search)
    must_pass = binding_samples(search)
    ascending = [Level.DISABLE, *test.runtime.levels]
    for level in reversed(ascending[: ascending.index(candidate.level) + 1]):
        fix = search.cured(candidate).at(level)
        on_known_samples = prove(search.comparison, [fix], search.harmless)
        if _failed_samples(on_known_samples).isdisjoint(must_pass):
            proof = prove(test, [fix], search.harmless)
            found = replace(found, failed_samples=found.failed_samples | _failed_samples(proof))
            if proof.holds:
                return replace(found, session_proof=proof)
    return found


def _failed_samples(proof: Proof | None) -> frozenset[Sample | None]:
    return frozenset(mismatch.sample for mismatch in proof.mismatches) if proof else frozenset()
