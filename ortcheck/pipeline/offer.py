"""Moves proved fixes into the results folder, and describes them for the report."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from ortcheck.checks.task import Task
from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.diff import Diff
from ortcheck.graph.save import move
from ortcheck.pipeline.proof import Draft, Proof
from ortcheck.repair import timing
from ortcheck.report.render.snippets import snippets
from ortcheck.results import SESSION, Fix, Level, ReportedSession
from ortcheck.variants import session
from ortcheck.variants.race import race


def own(original: Draft, model: Proof | None, options: Proof | None) -> tuple[list[Fix], list[str]]:
    """Offer the fixed model and the session options. Return the report's entries, and notes.

    The two share an entry if either will do. Options that fix less than the model does are not offered.
    """
    if model and options and set(model.unfixed) < set(options.unfixed):
        options = None
    proofs = {name: proof for name, proof in (("model", model), ("session", options)) if proof}
    groups = [proofs] if proofs else []
    if model and options and set(model.unfixed) != set(options.unfixed):
        groups = [{"model": model}, {"session": options}]

    fixes = []
    notes = [note for remedy in model.draft.remedies for note in remedy.notes] if model else []
    for group in groups:
        fix = Fix(
            new_samples=min(proof.new_samples for proof in group.values()),
            proved_on=[original.task.runtime.version],
            unfixed=next(iter(group.values())).unfixed,
        )
        with contextlib.suppress(UncheckedError):  # the fix stands without these figures
            fix = replace(fix, fusions=_fusions(original.task, group))
            milliseconds, remarks = _speed(original, group)
            fix = replace(fix, milliseconds=milliseconds)
            notes += remarks
        if "model" in group:
            fix = _with_model(fix, group["model"].draft)
        if "session" in group:
            fix = _with_session(fix, group["session"].draft.task)
        fixes.append(fix)
    return fixes, notes


def converted(source: Draft, proof: Proof) -> Fix:
    """Offer a tool's fixed result. `source` is the draft that it was made from."""
    draft = proof.draft
    fix = replace(
        draft.remedies[0].description,
        new_samples=proof.new_samples,
        proved_on=[draft.task.runtime.version],
        unfixed=proof.unfixed,
    )
    fix = _with_model(fix, draft)
    if source.path is None:
        return fix
    recipe = fix.recipe and fix.recipe.replace('"model.onnx"', f'"{source.path.name}"', 1)
    return replace(fix, edits=[*fix.edits, f"started from {source.path.name}"], recipe=recipe)


def write_session(task: Task, options: SessionOptions) -> tuple[ReportedSession, dict[str, str]]:
    """Write `session.json`. Return the options as a report gives them: as data, and as code in each language."""
    subject = task.subject
    stored = SessionFile(options, subject.runtime.version, subject.sha256)
    stored.write(task.folder / SESSION)
    # A bare name would be sought on the system's path.
    library = f"./{subject.custom_ops.name}" if subject.custom_ops else None
    described = ReportedSession(options.level, sorted(options.disabled), dict(sorted(options.config)))
    return described, snippets(stored, subject.path.name, library)


def _with_model(fix: Fix, draft: Draft) -> Fix:
    assert draft.path
    move(draft.path, draft.task.folder)
    parts = [remedy.description for remedy in draft.remedies]
    return replace(
        fix,
        model=draft.path.name,
        edits=[edit for part in parts for edit in part.edits],
        node_block_list=[name for part in parts for name in part.node_block_list],
    )


def _with_session(fix: Fix, task: Task) -> Fix:
    options = replace(task.as_shipped.options, threads=task.subject.threads)
    described, code = write_session(task, options)
    return replace(
        fix, session=described, session_file=SESSION, snippets=code, nodes_on_cpu=options.provider.nodes_on_cpu
    )


def _fusions(original: Task, proofs: Mapping[str, Proof]) -> dict[str, dict[str, int]]:
    """Count the fused operators under each fix, and in the original under default options."""
    counts = {}
    for name, task in ({name: proof.draft.task for name, proof in proofs.items()} | {"default": original}).items():
        shipped = task.as_shipped
        # Another provider makes changes of its own at every level.
        unoptimized = session.unoptimized(task.runtime, task.model) if shipped.is_on_cpu else shipped.at(Level.DISABLE)
        if optimized := shipped.run(()).graph:
            counts[name] = Diff(unoptimized.run(()).graph or task.model, optimized).fusions()
    return counts


def _speed(original: Draft, proofs: Mapping[str, Proof]) -> tuple[dict[str, float], list[str]]:
    """Time each fix beside the original. A fix that is made for speed is timed more carefully, and may get a note."""
    task = original.task
    samples = task.sampling.drawn.usual
    if not samples:
        return {}, []
    showed_errors = {error.sample for error in original.results.errors}
    sample = next((sample for sample in samples if sample.name in showed_errors), samples[0])
    fixes = {name: proof.draft.task.as_shipped for name, proof in proofs.items()}
    if not all(remedy.is_for_speed for proof in proofs.values() for remedy in proof.draft.remedies):
        return timing.of_fixes(task.as_shipped, fixes, sample), []

    timings = race({"default": task.as_shipped, **fixes}, sample, task.progress)
    milliseconds = {name: one.milliseconds for name, one in timings.items() if one.is_finite}
    before, after = timings["default"], timings["model"]
    if after.beats(before) or before.beats(after):
        return milliseconds, []
    return milliseconds, ["The rewritten model's speed is within the timing noise of the original's."]
