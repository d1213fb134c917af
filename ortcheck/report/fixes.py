"""Puts a proved repair into the report's terms, and writes its `session.json`."""

from dataclasses import replace
from pathlib import Path

from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.diff import Diff
from ortcheck.repair.repair import Repair
from ortcheck.report.checked import StageCheck, Subject
from ortcheck.report.render.snippets import snippets
from ortcheck.results import FIXED_MODEL, SESSION, Fix, Session, Stage
from ortcheck.variants.tool import Tool


def fixed_model_name(stage: Stage) -> str:
    """In the results folder."""
    return FIXED_MODEL if stage is Stage.SESSION else f"model.{stage}.fixed.onnx"


def of_stage(stage: StageCheck, subject: Subject, folder: Path) -> Fix | None:
    """None if nothing was proved."""
    repair = stage.repair
    if repair is None or not repair.proofs:
        return None
    fix = of_repair(repair)
    if repair.session_proof is None:
        return fix
    options = replace(repair.session_proof.fix.options, threads=subject.threads)
    session, code = write_session(folder, options, subject)
    return replace(
        fix, session=session, session_file=SESSION, snippets=code, nodes_on_cpu=options.provider.nodes_on_cpu
    )


def of_repair(repair: Repair) -> Fix:
    """All of a fix but its session options."""
    search = repair.search
    candidate = search.comparison.candidate
    fix = Fix(
        new_samples=repair.new_samples,
        milliseconds=repair.milliseconds,
        proved_on=[candidate.runtime.version],
    )
    if repair.model_proof and repair.draft:
        edits = [edit.describe(repair.draft) for edit in repair.plan.edits]
        fix = replace(fix, model=fixed_model_name(candidate.stage), edits=edits)
    if not isinstance(candidate, Tool):
        return replace(fix, fusions=_fusions(repair))
    cured = search.cured(candidate)
    changes = [*(f"left out {step}" for step in sorted(cured.skipped)), *(f"set {one}" for one in cured.settings())]
    return replace(
        fix,
        tool=candidate.name(),
        edits=changes + fix.edits,
        fusions={"model": Diff(search.model, repair.draft or search.model).fusions()},
        recipe=cured.recipe(),
    )


def write_session(folder: Path, options: SessionOptions, subject: Subject) -> tuple[Session, dict[str, str]]:
    """Returns the options as a report gives them: as data, and as code in each language."""
    stored = SessionFile(options, subject.runtime.version, subject.sha256)
    stored.write(folder / SESSION)
    # A bare name would be sought on the system's path.
    library = f"./{subject.custom_ops.name}" if subject.custom_ops else None
    session = Session(options.level, sorted(options.disabled), dict(sorted(options.config)))
    return session, snippets(stored, subject.path.name, library)


def _fusions(repair: Repair) -> dict[str, dict[str, int]]:
    """Under each fix, and under default options."""
    graphs = {}
    for name, proof in repair.proofs.items():
        graphs[name] = proof.unoptimized, proof.judgement.candidate.graph
    graphs["default"] = repair.search.unoptimized, repair.search.judgements[-1].candidate.graph
    return {name: Diff(before, after).fusions() for name, (before, after) in graphs.items() if after}
