"""Carries out a whole `ortcheck check` run: plans the jobs, executes them, and writes the report."""

import contextlib
import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ortcheck.batch import across, executors, jobs, log, upgrades
from ortcheck.batch.jobs import Job
from ortcheck.config import accepted, project
from ortcheck.config.settings import ExportSettings, Settings
from ortcheck.errors import Interrupted, UsageError
from ortcheck.progress import Progress
from ortcheck.report import earlier, folder, record, summaries, writing
from ortcheck.report.earlier import CurrentRun
from ortcheck.results import Refusal, Report, Result, Verdict
from ortcheck.runtime import scratch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destinations:
    """The places that the user named with `--out`, `--junit` and `--markdown`."""

    out: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None

    @property
    def summaries(self) -> dict[str, Path]:
        """The path of each summary file to write, by the command-line option that named it."""
        given = {"--junit": self.junit, "--markdown": self.markdown}
        return {option: path for option, path in given.items() if path}


@dataclass(frozen=True)
class Finished:
    """A run's report, and where its files were written or why they were not."""

    report: Report
    folder: Path | None = None
    """The folder that the results were written to, or None if they were not written."""
    refusal: UsageError | None = None
    """The error that prevented writing the results, if any. The report also has it as a note."""


def check(
    paths: Sequence[Path],
    options: Mapping[str, Any],
    to: Destinations,
    scheduler: str | None,
    progress: Progress,
    *,
    export: ExportSettings | None = None,
    names: Mapping[str, str] | None = None,
) -> Finished:
    """Check every model in `paths` on every requested runtime, write the results, and return the report.

    The results folder is written only if a fault was found or `--out` was given. Destinations that the user named are
    tested before the work starts. If writing fails afterwards, the report is still returned, with a note.

    `names` maps the path of a temporary model file to the name that the report should show for it.
    """
    names = names or {}
    projects = project.Projects()
    models: dict[Path, Settings] = {}
    for model in jobs.find_models(paths, to.out):
        models[model] = replace(projects.settings(model, options), export=export)
        if model not in paths:
            models[model] = _with_source_as_reference(model, models[model])
    if not models:
        raise UsageError("no model was given; name an .onnx file or a folder.")
    results_folder, folder_notes = (to.out, []) if to.out else _default_folder(paths, models, names)

    references = Counter(settings.reference for settings in models.values() if settings.reference)
    for model, settings in models.items():
        # Models that share a reference are shown in one table, for which each is also timed.
        shares_reference = bool(settings.reference and references[settings.reference] > 1)
        models[model] = replace(settings, shares_reference=shares_reference)
        if settings.accept:
            _require_accepted_report(settings.accept, results_folder)

    named = [*models, *projects.files]  # what the run reads, and so must never replace
    for settings in models.values():
        named.extend(settings.files)
    if to.out:
        folder.require_room(to.out, (record.REPORT, record.PAGE), CurrentRun(named))

    executor: executors.Executor = executors.Local()
    staging_parent = None
    if scheduler:
        executor = executors.Dask(scheduler)
        staging_parent = results_folder.absolute().parent  # a cluster sees our files, but not our temporary folder

    with contextlib.ExitStack() as cleanup, log.logged_run(models, progress) as step, staging(staging_parent) as staged:
        work = jobs.plan(models, staged)
        summaries.require_room(to.summaries, results_folder, [job.subfolder for job in work], named)
        report, is_complete = _execute(executor, work, step)
        if report.exit_status == 1:
            cleanup.enter_context(_ignoring_ctrl_c())  # it was promised to write the report, and only that is left
        report.notes.extend(projects.notes(models))
        this_run = _describe_run(report, models, names, named)
        if not is_complete:  # no fix of this run replaces an earlier one
            this_run = replace(this_run, repaired=set())
        report = _renamed(report, names)
        _raise_if_only_refused(report)
        if to.out or report.exit_status == 1:
            step(f"writing the results to {results_folder}")
            finished = _publish(replace(report, notes=[*folder_notes, *report.notes]), staged, results_folder, this_run)
        else:
            results = [result.without_files() for result in report.results]
            notes = [*folder.withdraw_outdated(results_folder, this_run), *report.notes]
            finished = Finished(replace(report, results=results, notes=notes))
    _write_summaries(finished.report, to)
    return finished


def _with_source_as_reference(model: Path, settings: Settings) -> Settings:
    """If an `.ort` file that was found in a folder has no reference, use the `.onnx` file beside it."""
    source = model.with_name(f"{model.stem.removesuffix('.with_runtime_opt')}.onnx")
    if model.suffix.lower() == ".ort" and not settings.reference and source.is_file():
        return replace(settings, reference=source)
    return settings


def _require_accepted_report(path: Path, results_folder: Path) -> None:
    """Raise `UsageError` if the `--accept` file is not a readable report, or if this run would overwrite it.

    Overwriting it would make the next run accept all of this run's findings.
    """
    if writing.real(path) == writing.real(results_folder / record.REPORT):
        raise UsageError(f"--accept: this run would replace {path}; copy it elsewhere, and name the copy.")
    accepted.read(path)


def _renamed(report: Report, names: Mapping[str, str]) -> Report:
    """Return `report` with model paths replaced by their display names from `names`."""
    results = [replace(result, model=names.get(result.model, result.model)) for result in report.results]
    errors = []
    for refusal in report.errors:
        name = names.get(refusal.model, refusal.model)
        errors.append(Refusal(name, refusal.message.replace(refusal.model, name)))
    return replace(report, results=results, errors=errors)


def _raise_if_only_refused(report: Report) -> None:
    """Raise `UsageError` if no model was checked and all were refused for one reason, which needs no report."""
    causes = {refusal.message for refusal in report.errors}
    if not report.results and len(causes) == 1:
        raise UsageError(causes.pop())


def _describe_run(
    report: Report, models: Mapping[Path, Settings], names: Mapping[str, str], named: Sequence[Path]
) -> CurrentRun:
    """Describe what this run read, checked and tried to fix, which decides what earlier results it may replace."""
    checked = [(names.get(result.model, result.model), result.sha256) for result in report.results]
    unrepaired = {str(model) for model, settings in models.items() if settings.no_fix}
    failed = [result for result in report.results if result.verdict in (Verdict.FAULT, Verdict.BROKEN)]
    repaired = {result.sha256 for result in failed if result.model not in unrepaired}
    return CurrentRun(named, checked, repaired)


def _write_summaries(report: Report, to: Destinations) -> None:
    """Write the `--junit` and `--markdown` files. If one cannot be written, add a note to `report` instead."""
    for option, path in to.summaries.items():
        try:
            summaries.write(report, option, path)
        except UsageError as error:
            report.notes.insert(0, f"The {option} file was not written: {error}")


def _default_folder(paths: Sequence[Path], models: Iterable[Path], names: Mapping[str, str]) -> tuple[Path, list[str]]:
    """Return the results folder to use without `--out`, and any notes about that choice."""
    is_one_file = len(paths) == 1 and not os.path.isdir(paths[0])  # noqa: PTH112 - Path.is_dir may raise
    by_name = [(names.get(str(model), str(model)), model) for model in models]
    return earlier.default_folder(paths[0].stem if is_one_file else "results", by_name)


def _publish(report: Report, staged: Path, target: Path, run: CurrentRun) -> Finished:
    """Move the staged results to the folder `target`. If that fails, return the report with a note and no files."""
    try:
        return Finished(folder.publish_report(report, staged, target, run), target)
    except UsageError as error:
        results = [result.without_files() for result in report.results]
        notes = [f"The results were not written: {error}", *report.notes]
        return Finished(replace(report, results=results, notes=notes), refusal=error)


@contextlib.contextmanager
def staging(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder in which results are gathered before they are moved to the results folder.

    Any `OSError` inside the context, such as a full disk, is turned into a one-line `UsageError`.
    """
    try:
        with scratch.folder(".ortcheck-", parent) as root:
            yield root / "results"
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(f"cannot write temporary files: {reason}; free some space or set TMPDIR.") from None


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C inside the context. Only the main thread receives it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _execute(executor: executors.Executor, work: Sequence[Job], progress: Progress) -> tuple[Report, bool]:
    """Run the jobs, and return the report and whether it is complete.

    After Ctrl-C there is a report only if some model has already failed.
    """
    answers: Sequence[Result | Refusal] = ()
    try:
        answers = executor.run(work, progress)
        return _gather(work, answers, progress), True
    except KeyboardInterrupt as stop:
        answers = stop.answers if isinstance(stop, Interrupted) else answers
        results = [answer for answer in answers if isinstance(answer, Result)]
        report = Report(results, errors=[answer for answer in answers if isinstance(answer, Refusal)])
        if Report(results).exit_status != 1:
            raise
        return report, False


def _gather(work: Sequence[Job], answers: Sequence[Result | Refusal], progress: Progress) -> Report:
    """Combine the results of all jobs into one report, comparing each model's results across its runtimes."""
    report = Report([], notes=list(dict.fromkeys(job.target.note for job in work if job.target.note)))
    by_model: dict[Path, list[across.DoneJob]] = {}
    for job, answer in zip(work, answers, strict=True):
        if isinstance(answer, Result):
            logger.info("%s on onnxruntime %s: %s", answer.model, answer.runtime.version, answer.verdict)
            by_model.setdefault(job.model, []).append(across.DoneJob(job, answer))
        elif answer not in report.errors:  # each runtime refuses a bad file in the same words
            report.errors.append(answer)

    for checks in by_model.values():
        kept, skipped = across.skip_unable_releases(checks)
        compared, notes = upgrades.compare(kept, progress)
        results = across.share_fix(compared, progress)
        report.notes.extend(notes)
        report.results.extend(results)
        if any(job.target.in_range for job, _ in checks):
            report.notes.append(across.history(results, skipped))
    return report
