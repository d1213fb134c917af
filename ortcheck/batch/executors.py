"""Runs jobs, either in this process or on a Dask cluster that shares this machine's files."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Protocol

from ortcheck.batch import jobs
from ortcheck.batch.jobs import Job
from ortcheck.errors import Interrupted, UsageError
from ortcheck.progress import Announcement, Progress
from ortcheck.results import Refusal, Report, Result


class Executor(Protocol):
    """A way to run a list of jobs, each of which checks one model on one runtime."""

    def run(self, work: Sequence[Job], progress: Progress) -> list[Result | Refusal]:
        """Run the jobs, and return each one's result, or the reason why its input was refused, in order."""


class Local:
    """An executor that runs one job at a time in this process. Each job already uses several cores."""

    def run(self, work: Sequence[Job], progress: Progress) -> list[Result | Refusal]:
        """Run the jobs in order, and return their results. With several jobs, progress messages name the job.

        Ctrl-C raises `Interrupted` if some model has already failed. The jobs that did not finish are then unchecked.
        """
        answers: list[Result | Refusal] = []
        try:
            for number, job in enumerate(work, 1):
                prefix = f"{number}/{len(work)} {job.model.name}: " if len(work) > 1 else ""
                answers.append(jobs.run(job, _prefixed(progress, prefix)))
        except KeyboardInterrupt as stop:
            answers += stop.answers if isinstance(stop, Interrupted) else []
            if Report([answer for answer in answers if isinstance(answer, Result)]).exit_status != 1:
                raise
            for job in work[len(answers) :]:
                shutil.rmtree(job.root / job.subfolder, ignore_errors=True)
                answers.append(jobs.unchecked(job, "the check was stopped with Ctrl-C."))
            raise Interrupted(answers) from None
        return answers


def _prefixed(progress: Progress, prefix: str) -> Progress:
    return lambda text: progress(text if isinstance(text, Announcement) else prefix + text)


@dataclass(frozen=True)
class Dask:
    """An executor that runs jobs on a Dask cluster, whose scheduler reassigns the job of a lost worker."""

    address: str

    def run(self, work: Sequence[Job], progress: Progress) -> list[Result | Refusal]:
        """Submit all jobs to the cluster, and return their results in order.

        Raise `UsageError` if Dask is not installed, the scheduler does not answer, or the cluster lacks ortcheck.
        """
        try:
            from distributed import Client, KilledWorker
        except ImportError:
            raise UsageError('--scheduler needs Dask; install ortcheck with it, as in pip install ".[dask]".') from None
        try:
            client = Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError):
            raise UsageError(f"no Dask scheduler answers at {self.address}; check --scheduler.") from None
        answers: list[Result | Refusal] = []
        with client:
            _require_ortcheck(client)
            futures = [client.submit(jobs.run, job.with_absolute_paths(), pure=False) for job in work]
            for job, future in zip(work, futures, strict=True):
                progress(f"{len(answers)}/{len(work)} done on the cluster")
                try:
                    answer = future.result()
                except KilledWorker:
                    reason = "every Dask worker that ran this check died; give the workers more memory."
                    answer = jobs.unchecked(job, reason)
                answers.append(replace(answer, model=str(job.model)))  # restore the path that the user gave
        return answers


def _require_ortcheck(client: Any) -> None:
    """Raise `UsageError` unless ortcheck is installed on the Dask scheduler and on every worker.

    The scheduler needs it too, because it unpickles each job. The test itself uses only the standard library.
    """
    found = {"scheduler": client.run_on_scheduler(find_spec, "ortcheck")}
    found |= {f"worker at {address}": spec for address, spec in client.run(find_spec, "ortcheck").items()}
    for place, spec in found.items():
        if spec is None:
            raise UsageError(f"the Dask {place} lacks ortcheck; install the same version on the whole cluster.")
