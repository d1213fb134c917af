"""A whole run: plan the jobs, execute them, and put the report in its folder."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ortcheck.batch import across, executors, jobs
from ortcheck.batch.jobs import Job, Progress
from ortcheck.config import project
from ortcheck.errors import UsageError
from ortcheck.report import folder, record, summaries
from ortcheck.results import Refusal, Report, Result
from ortcheck.runtime import scratch


@dataclass(frozen=True)
class Destinations:
    out: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None

    @property
    def summaries(self) -> dict[str, Path]:
        given = {"--junit": self.junit, "--markdown": self.markdown}
        return {option: path for option, path in given.items() if path}


@dataclass(frozen=True)
class Finished:
    report: Report
    folder: Path | None = None
    """Where the results were written, if they were."""
    refusal: UsageError | None = None
    """Why they could not be. The report has it as a note."""


def check(
    paths: Sequence[Path],
    options: Mapping[str, Any],
    to: Destinations,
    scheduler: str | None,
    progress: Progress,
    *,
    exact_shapes: bool = False,
) -> Finished:
    """A destination that the user named is tried before the work. Once there is a verdict, nothing withholds it."""
    stored = project.find()
    target = to.out or _default_folder(paths)
    models = {
        model: replace(stored.settings(model, options), exact_shapes=exact_shapes)
        for model in jobs.find_models(paths, target)
    }
    if not models:
        raise UsageError("no model was given; name an .onnx file or a folder.")
    named = [*models, stored.folder / project.FILE]
    named += [path for settings in models.values() for path in settings.files]
    if to.out:
        folder.require_room(to.out, (record.REPORT, record.PAGE), named)
    # A cluster sees our files, but not our temporary folder.
    with staging(target.absolute().parent if scheduler else None) as staged:
        work = jobs.plan(models, staged)
        summaries.require_room(to.summaries, target, [job.subfolder for job in work], named)
        answers = (executors.Dask(scheduler) if scheduler else executors.Local()).run(work, progress)
        report = _gather(work, answers, progress)
        report.notes.extend(
            f"The pattern {pattern!r} of [tool.ortcheck.models] matches no file, so its settings apply to nothing."
            for pattern in stored.idle_patterns(models)
        )
        if not report.results and len({error.message for error in report.errors}) == 1:
            raise UsageError(report.errors[0].message)
        finished = Finished(report)
        if to.out or report.exit_status == 1:
            finished = _publish(report, staged, target, named)
        elif all(result.sha256 for result in report.results):  # a runtime that did not install says nothing
            folder.withdraw_if_outdated(target, [Path(result.model) for result in report.results], named)
    for option, path in to.summaries.items():
        try:
            summaries.write(finished.report, option, path)
        except UsageError as error:
            finished.report.notes.insert(0, f"The file of {option} was not written: {error}")
    return finished


def _default_folder(paths: Sequence[Path]) -> Path:
    if len(paths) == 1 and not os.path.isdir(paths[0]):  # noqa: PTH112 - Path.is_dir raises where this says no
        return Path(f"{paths[0].stem}.ortcheck")
    return Path("results.ortcheck")


def _publish(report: Report, staged: Path, target: Path, named: Sequence[Path]) -> Finished:
    try:
        return Finished(folder.publish_report(report, staged, target, named), target)
    except UsageError as error:
        results = [result.without_files() for result in report.results]
        notes = [f"The results were not written: {error}", *report.notes]
        return Finished(replace(report, results=results, notes=notes), refusal=error)


@contextlib.contextmanager
def staging(parent: Path | None = None) -> Iterator[Path]:
    """A folder to gather results in. Trouble with the disk, here or in a trial, becomes one line."""
    try:
        with scratch.folder(".ortcheck-", parent) as root:
            yield root / "results"
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(f"cannot write temporary files: {reason}; free some space or set TMPDIR.") from None


def _gather(work: Sequence[Job], answers: Sequence[Result | Refusal], progress: Progress) -> Report:
    report = Report([], errors=list(dict.fromkeys(answer for answer in answers if isinstance(answer, Refusal))))
    done = ((job, answer) for job, answer in zip(work, answers, strict=True) if isinstance(answer, Result))
    for _, group in groupby(done, lambda pair: pair[0].model):
        pairs = list(group)
        skipped = [result for job, result in pairs if job.target.in_range and result.lacks]
        skipped = skipped if len(skipped) < len(pairs) else []  # to skip them all would be to pass
        pairs = [(job, result) for job, result in pairs if result not in skipped]
        results = across.share_fix([job for job, _ in pairs], [result for _, result in pairs], progress)
        report.results.extend(results)
        if skipped or any(job.target.in_range for job, _ in pairs):
            report.notes.append(across.history(results, skipped))
    return report
