"""Carries out a whole `ortcheck tune` run: starts the runtime, searches for options, and writes the results."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortcheck.batch import jobs, log, run
from ortcheck.config import project
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError
from ortcheck.progress import Progress
from ortcheck.report import earlier, folder, record
from ortcheck.results import SESSION
from ortcheck.tuning_results import Goal, Tuning


def tune(model: Path, options: Mapping[str, Any], out: Path | None, progress: Progress) -> tuple[Tuning, Path]:
    """Find the best correct session options for one model. Return the outcome and the folder that holds it."""
    options = dict(options)
    goal = Goal(options.pop("goal", None) or Goal.LATENCY)
    concurrency = options.pop("concurrency", None) or 1
    settings = replace(project.Projects().settings(model, options), concurrency=concurrency)
    with log.logged_run({model: settings}, progress) as step:
        return _tune(model, settings, goal, out, step)


def _tune(model: Path, settings: Settings, goal: Goal, out: Path | None, progress: Progress) -> tuple[Tuning, Path]:
    target, *more = jobs.targets(settings)
    if more:
        raise UsageError("tune works on one runtime; name one with --ort or --python.")
    destination, notes = (out, []) if out else earlier.default_folder(model.stem, [(str(model), model)])
    # The project's `session` file may be the output of the last tuning. This run must be allowed to replace it.
    this_run = earlier.CurrentRun([model, *replace(settings, session=None).files])
    folder.require_room(destination, (record.TUNING, SESSION), this_run)
    with run.staging() as staged, jobs.opened(target, settings) as runtime:
        from ortcheck.checks.task import Task
        from ortcheck.tune import search

        tuned = search.tune(
            Task.open(model, runtime, replace(settings, expected=(), inputs_of_expected=()), staged, progress), goal
        )
        this_run = replace(this_run, models=[(tuned.model, tuned.sha256)])
        tuned = folder.publish_tuning(replace(tuned, notes=[*notes, *tuned.notes]), staged, destination, this_run)
    return tuned, destination
