"""Where jobs run: in this process, or on a Dask cluster that shares the files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Protocol

from ortcheck.batch import jobs
from ortcheck.batch.jobs import Job, ProgressCallback
from ortcheck.errors import UsageError
from ortcheck.results import Refusal, Result


class Executor(Protocol):
    """A place where jobs run."""

    def run(self, work: Sequence[Job], progress: ProgressCallback) -> list[Result | Refusal]:
        """An answer for each job, in order."""


class Local:
    """One job at a time: each keeps the cores busy with its own trials."""

    def run(self, work: Sequence[Job], progress: ProgressCallback) -> list[Result | Refusal]:
        """An answer for each job, in order. Of several jobs, each step says which it belongs to."""
        if len(work) == 1:
            return [jobs.run(work[0], progress)]
        answers = []
        for number, job in enumerate(work, 1):
            prefix = f"{number}/{len(work)} {job.model.name}: "
            answers.append(jobs.run(job, _prefixed(progress, prefix)))
        return answers


def _prefixed(progress: ProgressCallback, prefix: str) -> ProgressCallback:
    return lambda text: progress(prefix + text)


@dataclass(frozen=True)
class Dask:
    """The jobs run on a cluster, whose scheduler hands the job of a lost worker to another."""

    address: str

    def run(self, work: Sequence[Job], progress: ProgressCallback) -> list[Result | Refusal]:
        """An answer for each job, in order."""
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
                    answer = jobs.unchecked(job, "every Dask worker that took it was lost; give them more memory.")
                answers.append(replace(answer, model=str(job.model)))  # as the user named it
        return answers


def _require_ortcheck(client: Any) -> None:
    """The scheduler unpickles each job too. Asking takes only the standard library there."""
    found = {"scheduler": client.run_on_scheduler(find_spec, "ortcheck")}
    found |= {f"worker at {address}": spec for address, spec in client.run(find_spec, "ortcheck").items()}
    for place, spec in found.items():
        if spec is None:
            raise UsageError(f"the Dask {place} has no ortcheck; install the same release on the whole cluster.")
