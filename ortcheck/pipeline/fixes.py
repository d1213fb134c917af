"""Finds, proves and writes the two fixes: a model for default options, and options for the original model."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.save import save
from ortcheck.isolate.investigate import Investigation
from ortcheck.repair import prove
from ortcheck.repair.edits import Edit
from ortcheck.repair.mend import Mender
from ortcheck.repair.prove import Proof, Prover
from ortcheck.report import files
from ortcheck.results import FIXED_MODEL, SESSION, Fix, Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import Level


@dataclass
class Fixer:
    investigation: Investigation
    unseen: list[Sample]
    counterexamples: list[Mismatch] = field(default_factory=list)
    """What went wrong in a proof."""
    edits: list[Edit] = field(default_factory=list)
    """Those of the fixed model, once it is proved."""

    def __post_init__(self) -> None:
        found = self.investigation
        must_pass = [sample for sample in found.samples if found.strict or sample.origin != Origin.EDGE]
        failing = dict.fromkeys(fault.mismatch.sample for fault in found.errors if fault.mismatch.sample)
        self.prover = Prover(found.bench, found.model, [*failing, *self.unseen], found.unconfirmed)
        self.mender = Mender(
            found.bench, found.optimizers, found.model, found.samples, must_pass, found.tolerated, found.unconfirmed
        )

    def fix(self, folder: Path, path: Path, sha256: str) -> Fix | None:
        found = self.investigation
        if not found.samples:
            return None
        # With options that the user ships, the model is not meant to run under the defaults.
        edits = None if self._shipped else self.mender.mend(found.errors)
        of_model = self._prove_model(folder / FIXED_MODEL, edits) if edits else None
        self.edits = edits if edits and of_model else []
        of_session = self._prove_session()
        if not (of_model or of_session):
            return None
        proofs = {name: proof for name, proof in (("model", of_model), ("session", of_session)) if proof}
        graphs = {name: (proof.unoptimized, proof.outcome.graph) for name, proof in proofs.items()}
        graphs["default"] = found.baseline().graph or found.model, found.outcomes[-1].graph
        session, snippets = None, dict[str, str]()
        if of_session:
            with_threads = bool(self._shipped and self._shipped.shipped_threads)
            stored = files.write_session(
                folder, of_session.options, found.bench.runtime, sha256, with_threads=with_threads
            )
            session, snippets = files.described(stored, path, found.bench.runtime)
        return Fix(
            model=FIXED_MODEL if of_model else None,
            session=session,
            session_file=SESSION if session else None,
            snippets=snippets,
            proved_on=[found.bench.runtime.version],
            edits=[edit.describe(found.model) for edit in edits or ()] if of_model else [],
            new_samples=self.prover.accepts(self.unseen),
            fusions={name: prove.fused(before, after) for name, (before, after) in graphs.items() if after},
            milliseconds=self._timings(proofs),
        )

    @property
    def _shipped(self) -> Level | None:
        level = self.investigation.optimizers[-1]
        return level if isinstance(level, Level) and level.shipped_threads is not None else None

    def _prove_model(self, path: Path, edits: list[Edit]) -> Proof | None:
        original = self.investigation.model
        save(self.mender.apply(edits), path)
        proof = self.prover.file(path, self.investigation.tolerated)
        self.counterexamples += proof.mismatches
        if not proof.holds or not prove.same_interface(original, proof.model):
            files.discard_model(path)
            return None
        return proof

    def _prove_session(self) -> Proof | None:
        """The highest level at which leaving out the culprits is enough."""
        found, runtime = self.investigation, self.investigation.bench.runtime
        checker = Prover(found.bench, found.model, found.samples, found.unconfirmed)
        names, top = ["disable", *runtime.levels], self._shipped or Level(runtime, runtime.levels[-1])
        for level in (replace(top, level=name) for name in names[names.index(top.level) :: -1]):
            if all(s.sample not in self.mender.must_pass for s in checker.options(level, found.cure).mismatches):
                proof = self.prover.options(level, found.cure)
                self.counterexamples += proof.mismatches
                if proof.holds:
                    return proof
        return None

    def _timings(self, proofs: dict[str, Proof]) -> dict[str, float]:
        found = self.investigation
        sample, default = self.prover.samples[0], found.outcomes[-1]
        # What a fix is held against: default options, unless the model does not run with those.
        name, level = ("default", found.optimizers[-1].level) if default.outputs(sample) else ("unoptimized", "disable")
        runs = {name: (found.model, Level(found.bench.runtime, level).options(Choice()))}
        runs |= {name: (proof.model, proof.options) for name, proof in proofs.items()}
        times = {name: prove.milliseconds(found.bench, *run, sample) for name, run in runs.items()}
        return {name: time for name, time in times.items() if time is not None}
