"""A whole run: plan the jobs, execute them, and put the report in its folder."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError
from ortcheck.gate import across, executors, jobs
from ortcheck.gate.jobs import Job, Progress
from ortcheck.output import folder
from ortcheck.results import Refusal, Report, Result
from ortcheck.runtime import scratch
from ortcheck.stored import project


@dataclass(frozen=True)
class Destinations:
    out: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None


def check(
    paths: Sequence[Path], options: Mapping[str, Any], to: Destinations, scheduler: str | None, progress: Progress
) -> tuple[Report, Path | None]:
    """The report, and the folder that it was written to, if any."""
    stored = project.find()
    models = {model: stored.settings(model, options) for model in jobs.find_models(paths)}
    if not models:
        raise UsageError("no model was given; name an .onnx file or a folder.")
    is_one = len(paths) == 1 and not paths[0].is_dir()
    target = to.out or Path(f"{paths[0].stem if is_one else 'results'}.ortcheck")
    named = [*models, *(path for settings in models.values() for path in settings.files)]
    folder.refuse_clashes([path for path in (to.junit, to.markdown) if path], to.out, named)
    # A cluster sees our files, but not our temporary folder.
    with staging(target.absolute().parent if scheduler else None) as staged:
        work = jobs.plan(models, staged)
        answers = (executors.Dask(scheduler) if scheduler else executors.Local()).run(work, progress)
        report = _gather(work, answers, progress)
        report.notes.extend(
            f"The pattern {pattern!r} of [tool.ortcheck.models] matches no file, so its settings apply to nothing."
            for pattern in stored.idle_patterns(models)
        )
        if not report.results and len({error.message for error in report.errors}) == 1:
            raise UsageError(report.errors[0].message)
        if to.out or report.exit_status == 1:
            report = folder.publish_report(report, staged, target, named)
        elif all(result.sha256 for result in report.results):  # a runtime that did not install says nothing
            folder.withdraw_if_outdated(target, [Path(result.model) for result in report.results], named)
    folder.write_summaries(report, to.junit, to.markdown)
    return report, target if to.out or report.exit_status == 1 else None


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
