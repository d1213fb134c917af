"""One model on one runtime: the unit of work that goes to an executor."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortcheck.config import folders, session_file
from ortcheck.config.provider import Provider
from ortcheck.config.settings import Settings, Source
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.report import earlier, record, writing
from ortcheck.results import Refusal, Result, RuntimeInfo, Verdict
from ortcheck.runtime import scratch
from ortcheck.runtime.pool import trial_pool

if TYPE_CHECKING:
    from ortcheck.runtime.runner import Runtime

ProgressCallback = Callable[[str], None]
"""Is told of each step as it starts, in a few words."""


@dataclass(frozen=True)
class Target:
    """An interpreter, or a release to install; neither means our own interpreter."""

    python: str | None = None
    release: str | None = None
    in_range: bool = False
    """Whether the release comes from a range, such as `1.17..latest`."""
    note: str | None = None
    """Why that range may not be whole."""
    failure: str | None = None
    """Why `release`, which is then a range, could not be spelt out."""


@dataclass(frozen=True)
class Job:
    """One model to check on one runtime, and where its files go."""

    model: Path
    target: Target
    settings: Settings
    root: Path
    """Where the whole run's results are gathered."""
    subfolder: str = ""
    model_folder: str = ""
    """Where what holds for all of the model's runtimes goes."""

    def with_absolute_paths(self) -> "Job":
        """The same job, for a process with another working directory."""
        old = self.settings
        settings = replace(
            old,
            inputs=tuple(map(_absolute, old.inputs)),
            inputs_of_expected=tuple(map(_absolute, old.inputs_of_expected)),
            expected=tuple(map(_absolute, old.expected)),
            reference=old.reference.absolute() if old.reference else None,
            custom_ops=old.custom_ops.absolute() if old.custom_ops else None,
            accept=old.accept.absolute() if old.accept else None,
            session=old.session.absolute() if old.session else None,
        )
        return replace(self, model=self.model.absolute(), root=self.root.absolute(), settings=settings)


def _absolute(source: Source) -> Source:
    return source.absolute() if isinstance(source, Path) else source


def find_models(paths: Sequence[Path], results: Path | None) -> list[Path]:
    """List the models that `paths` name, or hold if they are folders. `results` is the folder of `--out`."""
    found = []
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where this says no
            found.append(path)
        elif below := _models_below(path, results):
            found += below
        else:
            raise UsageError(f"{path} holds no .onnx file; name a model, or a folder that has one.")
    distinct = {os.path.abspath(path): path for path in found}  # noqa: PTH100 - links stay apart
    return list(distinct.values())


def _models_below(top: Path, results: Path | None) -> list[Path]:
    """Leave out the fixes and reproducers of earlier runs, unless `top` is their folder and was named to check them."""
    models: set[Path] = set()
    written = set()
    for folder, files in folders.walk(top, skips=lambda name: name.endswith(earlier.SUFFIX)):
        models.update(folder / name for name in files if name.lower().endswith(".onnx"))
        if folder != top or (results and writing.real(top) == writing.real(results)):
            written.update(record.listed_files(folder))
    return sorted(models - written)


def targets(settings: Settings) -> list[Target]:
    """The runtimes that the settings ask for, with each range of releases spelt out."""
    found = [Target(python=python) for python in settings.python]
    for wanted in settings.ort:
        from ortcheck.runtime import releases

        try:
            names, note = releases.expand(wanted)
        except UncheckedError as error:
            found.append(Target(release=wanted, failure=str(error)))
        else:
            found += [Target(release=release, in_range=".." in wanted, note=note) for release in names]
    return list(dict.fromkeys(found)) or [Target()]


def plan(models: dict[Path, Settings], root: Path) -> list[Job]:
    """A job for each model and runtime. Where there are several of either, each has a subfolder of `root`."""
    jobs = []
    for model, model_folder in zip(models, _model_folders(list(models)), strict=True):
        settings = models[model]
        runtimes = targets(settings)
        for target, runtime_folder in zip(runtimes, _runtime_folders(runtimes), strict=True):
            subfolder = "/".join(name for name in (model_folder, runtime_folder) if name)
            jobs.append(Job(model, target, settings, root, subfolder, model_folder))
    return jobs


def _model_folders(models: Sequence[Path]) -> list[str]:
    if len(models) == 1:
        return [""]
    common = os.path.commonpath([model.absolute().parent for model in models])
    names = [os.path.relpath(model.parent / model.stem, common) for model in models]
    return _folder_names(names)


def _runtime_folders(runtimes: Sequence[Target]) -> list[str]:
    if len(runtimes) == 1:
        return [""]
    names = []
    for number, target in enumerate(runtimes, 1):
        if target.release:
            names.append(f"ort-{target.release}")
        else:
            names.append(f"python-{number}")
    return _folder_names(names)


def _folder_names(names: Sequence[str]) -> list[str]:
    """Safe names for folders, distinct also where case does not count."""
    taken = {record.REPORT, record.PAGE}
    folders = []
    for name in names:
        safe = re.sub(r"[^\w.-]+", "-", name).strip(".-")
        folder = safe[-100:] or "model"
        while folder.lower() in taken:
            folder += "_"
        taken.add(folder.lower())
        folders.append(folder)
    return folders


@contextlib.contextmanager
def opened(target: Target, settings: Settings) -> Iterator["Runtime"]:
    """Starts a runtime, with its own scratch folder. A release is installed first, if need be."""
    if target.failure:
        raise UncheckedError(target.failure)
    python = target.python
    if target.release:
        from ortcheck.runtime import releases

        python = releases.install(target.release)
    provider = _provider(settings)
    if settings.custom_ops and not settings.custom_ops.is_file():
        raise UsageError(f"--custom-ops: {settings.custom_ops} does not exist; name the library's file.")
    with (
        scratch.folder("ortcheck-") as folder,
        contextlib.closing(trial_pool(python, settings.jobs)) as pool,
    ):
        # Only now, so that the workers' imports run beside ours.
        from ortcheck.graph.load import is_utf8
        from ortcheck.runtime.runner import Runtime

        if not is_utf8(folder):
            raise UsageError(f"ONNX Runtime cannot read from {folder.parent}, as its name is not UTF-8; set TMPDIR.")
        runtime = Runtime(pool, folder, settings.timeout, provider, settings.custom_ops)
        with contextlib.closing(runtime):
            yield runtime


def _provider(settings: Settings) -> Provider:
    """That of `--provider`, else that of the `--session` file, else the CPU."""
    provider = Provider()
    if settings.session:  # read in any case, so that a bad file is refused before the work
        provider = session_file.read(settings.session).options.provider
    if settings.provider:
        provider = Provider.parse(settings.provider)
    return provider


def run(job: Job, progress: ProgressCallback = lambda _: None) -> Result | Refusal:
    """Checks the job's model. It starts from an empty folder, so a job whose process was lost may run again."""
    folder = job.root / job.subfolder
    shutil.rmtree(folder, ignore_errors=True)
    try:
        progress(f"preparing onnxruntime {job.target.release or ''}".rstrip())
        with opened(job.target, job.settings) as runtime:
            from ortcheck.checks.task import Task
            from ortcheck.pipeline.check import check

            task = Task.open(job.model, runtime, job.settings, folder, progress)
            return check(task).below(job.subfolder)
    except UncheckedError as error:
        return unchecked(job, str(error))
    except MemoryError:
        return unchecked(job, "ortcheck ran out of memory; give fewer or smaller samples.")
    except UsageError as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Refusal(str(job.model), str(error))


def unchecked(job: Job, reason: str) -> Result:
    """The result of a job that ended before its model was read."""
    return Result(str(job.model), "", RuntimeInfo(job.target.release or "unknown"), Verdict.UNCHECKED, reason)
