"""A whole run of `ortcheck tune`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortcheck.batch import jobs, log, run
from ortcheck.config import project
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError
from ortcheck.report import folder, record
from ortcheck.results import SESSION
from ortcheck.tuning_results import Tuning


def tune(model: Path, options: Mapping[str, Any], out: Path | None, progress: jobs.Progress) -> tuple[Tuning, Path]:
    """Tunes one model, and returns the outcome with the folder that it was written to."""
    settings = project.find().settings(model, options)
    with log.logged_run({model: settings}, progress) as step:
        return _tune(model, settings, out, step)


def _tune(model: Path, settings: Settings, out: Path | None, progress: jobs.Progress) -> tuple[Tuning, Path]:
    target, *more = jobs.targets(settings)
    if more:
        raise UsageError("tune works on one runtime; name one with --ort or --python.")
    destination = out or Path(f"{model.stem}.ortcheck")
    named = [model, *settings.files]
    folder.require_room(destination, (record.TUNING, SESSION), named)
    with run.staging() as staged, jobs.opened(target, settings) as runtime:
        from ortcheck.checks.task import Task
        from ortcheck.tune import search

        tuned = search.tune(Task.open(model, runtime, replace(settings, expected=()), staged, progress))
        tuned = folder.publish_tuning(tuned, staged, destination, named)
    return tuned, destination
