"""Moves verified fixes into the results folder, and describes them for the report."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from ortcheck.checks.result import Remedy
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
from ortcheck.tuning_results import Goal
from ortcheck.variants import session
from ortcheck.variants.race import race


def own(original: Draft, model: Proof | None, options: Proof | None) -> tuple[list[Fix], list[str]]:
    """Write the fixed model and the session options for the user's model. Return their report entries, and notes.

    The two share one entry if they fix the same errors. Options that fix less than the model does are not offered.
    """
    if model and options and set(model.unfixed) < set(options.unfixed):
        options = None
    proofs = {name: proof for name, proof in (("model", model), ("session", options)) if proof}
    groups = [proofs] if proofs else []
    if model and options and set(model.unfixed) != set(options.unfixed):
        groups = [{"model": model}, {"session": options}]

    fixes = []
    notes: list[str] = []
    if model:
        for remedy in model.draft.remedies:
            notes += remedy.notes
    for group in groups:
        fix = Fix(
            new_samples=min(proof.new_samples for proof in group.values()),
            proved_on=[original.task.runtime.version],
            unfixed=next(iter(group.values())).unfixed,
        )
        with contextlib.suppress(UncheckedError):  # the fix is offered even if it cannot be measured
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
    """Write a converter's fixed output model, and return its report entry. `source` is the draft that was converted."""
    draft = proof.draft
    fix = replace(
        draft.remedies[0].description,
        new_samples=proof.new_samples,
        proved_on=[draft.task.runtime.version],
        unfixed=proof.unfixed,
        has_further_edits=len(draft.remedies) > 1,
    )
    fix = _with_model(fix, draft)
    if source.path is None:
        return fix
    # The conversion started from the fixed model, so the code that recreates it must read that file.
    recipe = fix.recipe and fix.recipe.replace('"model.onnx"', f'"{source.path.name}"', 1)
    return replace(fix, edits=[*fix.edits, f"started from {source.path.name}"], recipe=recipe)


def write_session(
    task: Task, options: SessionOptions, cores: int | None = None
) -> tuple[ReportedSession, dict[str, str]]:
    """Write `session.json`. Return the options for the report, and code that applies them, by language."""
    subject = task.subject
    stored = SessionFile(options, subject.runtime.version, subject.sha256, cores)
    stored.write(task.folder / SESSION)
    # Without "./", the loader would look for the library on the system's search path.
    library = f"./{subject.custom_ops.name}" if subject.custom_ops else None
    return options.described(), snippets(stored, subject.path.name, library)


def _with_model(fix: Fix, draft: Draft) -> Fix:
    """Move the draft's model into the results folder, and return `fix` with the file name and the edits."""
    assert draft.path
    move(draft.path, draft.task.folder)
    edits = []
    node_block_list = []
    for remedy in draft.remedies:
        edits += remedy.description.edits
        node_block_list += remedy.description.node_block_list
    return replace(fix, model=draft.path.name, edits=edits, node_block_list=node_block_list)


def _with_session(fix: Fix, task: Task) -> Fix:
    """Write the task's session options to `session.json`, and return `fix` with their description."""
    options = task.as_shipped.options
    described, code = write_session(task, options)
    return replace(
        fix, session=described, session_file=SESSION, snippets=code, nodes_on_cpu=options.provider.nodes_on_cpu
    )


def _fusions(original: Task, proofs: Mapping[str, Proof]) -> dict[str, dict[str, int]]:
    """Count the fused operators by type for each fix, and for the unfixed model under the key `default`."""
    counts = {}
    tasks = {name: proof.draft.task for name, proof in proofs.items()}
    tasks["default"] = original
    for name, task in tasks.items():
        shipped = task.as_shipped
        # Another provider changes the graph even with optimization disabled, so count against its own graph.
        unoptimized = session.unoptimized(task.runtime, task.model) if shipped.is_on_cpu else shipped.at(Level.DISABLE)
        if optimized := shipped.run(()).graph:
            counts[name] = Diff(unoptimized.run(()).graph or task.model, optimized).fusions()
    return counts


def _speed(original: Draft, proofs: Mapping[str, Proof]) -> tuple[dict[str, float], list[str]]:
    """Time the original and each fix. Return the milliseconds of one run by name, and notes for the report.

    A fix whose only purpose is speed is timed more carefully, and gets a note if it makes no measurable difference.
    """
    task = original.task
    samples = task.sampling.drawn.usual
    if not samples:
        return {}, []
    showed_errors = {error.sample for error in original.results.errors}
    sample = next((sample for sample in samples if sample.name in showed_errors), samples[0])
    fixes = {name: proof.draft.task.as_shipped for name, proof in proofs.items()}
    remedies: list[Remedy] = []
    for proof in proofs.values():
        remedies += proof.draft.remedies
    if not all(remedy.is_for_speed for remedy in remedies):
        return timing.of_fixes(task.as_shipped, fixes, sample), []

    rivals = {
        name: replace(one, options=one.options.on_one_thread())
        for name, one in {"default": task.as_shipped, **fixes}.items()
    }
    timings = {name: rounds.timing(Goal.LATENCY) for name, rounds in race(rivals, [sample], task.progress).items()}
    milliseconds = {name: one.milliseconds for name, one in timings.items() if one.is_finite}
    before, after = timings["default"], timings["model"]
    if after.beats(before) or before.beats(after):
        return milliseconds, []
    return milliseconds, ["The rewritten model's speed is within the timing noise of the original's."]
