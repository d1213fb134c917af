"""Plans and runs jobs. A job checks one model on one ONNX Runtime installation."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortcheck.config import folders, session_file
from ortcheck.config.provider import Provider
from ortcheck.config.settings import Settings, Source
from ortcheck.errors import Interrupted, UncheckedError, UsageError
from ortcheck.progress import Progress, silent
from ortcheck.report import earlier, record, writing
from ortcheck.results import Refusal, Result, RuntimeInfo, Verdict
from ortcheck.runtime import scratch
from ortcheck.runtime.pool import trial_pool

if TYPE_CHECKING:
    from ortcheck.runtime.runner import Runtime


@dataclass(frozen=True)
class Target:
    """The ONNX Runtime to test: that of a Python interpreter, a release to install, or by default ortcheck's own."""

    python: str | None = None
    release: str | None = None
    in_range: bool = False
    """Whether the release comes from a range, such as `1.17..latest`."""
    note: str | None = None
    """A note for the report if the range may be incomplete, as when the latest release could not be looked up."""
    failure: str | None = None
    """The reason why the range in `release` could not be expanded into single releases, if it could not."""


@dataclass(frozen=True)
class Job:
    """One model to check on one runtime, and where its files go."""

    model: Path
    target: Target
    settings: Settings
    root: Path
    """The folder in which the results of the whole run are gathered."""
    subfolder: str = ""
    """The folder for this job's files, relative to `root`."""
    model_folder: str = ""
    """The folder for files that all runtimes of this model share, relative to `root`."""

    def with_absolute_paths(self) -> "Job":
        """Return this job with absolute paths, so that it can run in another working directory."""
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
    """Return the distinct model files in `paths`, searching folders recursively.

    `results` is the `--out` folder, if any. Raise `UsageError` for a folder that contains no model.
    """
    found = []
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir can raise where this returns False
            found.append(path)
        elif below := _models_below(path, results):
            found += below
        else:
            raise UsageError(f"{path} contains no .onnx file; name a model, or a folder that has one.")
    distinct = {os.path.abspath(path): path for path in found}  # noqa: PTH100 - symlinks stay distinct
    return list(distinct.values())


def _models_below(top: Path, results: Path | None) -> list[Path]:
    """Return the model files under the folder `top`, without the fixes and reproducers that earlier runs wrote.

    If `top` is itself a results folder, its files are included, because the user asked for them. That does not apply if
    it is also this run's `results` folder.
    """
    models: set[Path] = set()
    written = set()
    for folder, files in folders.walk(top, skips=lambda name: name.endswith(earlier.SUFFIX)):
        models.update(folder / name for name in files if name.lower().endswith((".onnx", ".ort")))
        if folder != top or (results and writing.real(top) == writing.real(results)):
            written.update(record.listed_files(folder))
    return sorted(models - written)


def targets(settings: Settings) -> list[Target]:
    """Return the runtimes that `--python` and `--ort` ask for, with ranges expanded, or else ortcheck's own."""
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
    """Return a job for each model on each of its runtimes. If there are several, each gets a subfolder of `root`."""
    jobs = []
    for model, model_folder in zip(models, _model_folders(list(models)), strict=True):
        settings = models[model]
        runtimes = targets(settings)
        for target, runtime_folder in zip(runtimes, _runtime_folders(runtimes), strict=True):
            subfolder = "/".join(name for name in (model_folder, runtime_folder) if name)
            jobs.append(Job(model, target, settings, root, subfolder, model_folder))
    return jobs


def _model_folders(models: Sequence[Path]) -> list[str]:
    """Return a results subfolder name for each model, made from its path. A single model needs none, and gets ""."""
    if len(models) == 1:
        return [""]
    common = os.path.commonpath([model.absolute().parent for model in models])
    names = [os.path.relpath(model.parent / model.stem, common) for model in models]
    return _folder_names(names)


def _runtime_folders(runtimes: Sequence[Target]) -> list[str]:
    """Return a results subfolder name for each runtime. A single runtime needs none, and gets ""."""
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
    """Turn `names` into safe folder names that are distinct even on a case-insensitive file system."""
    taken = {record.REPORT, record.PAGE}
    folders = []
    for name in names:
        safe = re.sub(r"[^\w.-]+", "-", name).strip(".-")
        folder = safe[-100:] or "model"  # file systems limit the length of a name
        while folder.lower() in taken:
            folder += "_"
        taken.add(folder.lower())
        folders.append(folder)
    return folders


@contextlib.contextmanager
def opened(target: Target, settings: Settings) -> Iterator["Runtime"]:
    """Start the target's runtime with a scratch folder of its own, installing the release first if necessary."""
    if target.failure:
        raise UncheckedError(target.failure)
    python = target.python
    if target.release:
        from ortcheck.runtime import releases

        try:
            python = releases.install(target.release)
        except UncheckedError:
            # npm has releases that PyPI lacks. The web is then compared with ortcheck's own release.
            if settings.target != ("web",):
                raise
    provider = _provider(settings)
    if settings.custom_ops and not settings.custom_ops.is_file():
        raise UsageError(f"--custom-ops: {settings.custom_ops} does not exist; name the library's file.")
    with (
        scratch.folder("ortcheck-") as folder,
        contextlib.closing(trial_pool(python, settings.jobs)) as pool,
    ):
        # Imported after the workers have started, so that their slow imports run in parallel with ours.
        from ortcheck.graph.load import is_utf8
        from ortcheck.runtime.runner import Runtime

        if not is_utf8(folder):
            raise UsageError(f"ONNX Runtime cannot read from {folder.parent}, as its name is not UTF-8; set TMPDIR.")
        runtime = Runtime(pool, folder, settings.timeout, provider, settings.custom_ops, target.release)
        with contextlib.closing(runtime):
            yield runtime


def _provider(settings: Settings) -> Provider:
    """Return the execution provider from `--provider`, or else from the `--session` file, or else the CPU."""
    provider = Provider()
    if settings.session:  # read even if --provider overrides it, so that a bad file is refused early
        provider = session_file.read(settings.session).options.provider
    if settings.provider:
        provider = Provider.parse(settings.provider)
    return provider


def run(job: Job, progress: Progress = silent) -> Result | Refusal:
    """Check the job's model, and return the result, or a `Refusal` if the user's input is invalid.

    The job's folder is emptied first, so that a job whose process died can run again.
    """
    folder = job.root / job.subfolder
    shutil.rmtree(folder, ignore_errors=True)
    try:
        progress(f"preparing onnxruntime {job.target.release or ''}".rstrip())
        with opened(job.target, job.settings) as runtime:
            from ortcheck.checks.task import Task
            from ortcheck.pipeline.check import check

            task = Task.open(job.model, runtime, job.settings, folder, progress)
            return check(task).below(job.subfolder)
    except Interrupted as stop:
        raise Interrupted([result.below(job.subfolder) for result in stop.answers]) from None
    except UncheckedError as error:
        return unchecked(job, str(error))
    except MemoryError:
        return unchecked(job, "ortcheck ran out of memory; give fewer or smaller samples.")
    except UsageError as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Refusal(str(job.model), str(error))


def unchecked(job: Job, reason: str) -> Result:
    """Return the `unchecked` result for a job that could not finish, with `reason` as the explanation."""
    return Result(str(job.model), "", RuntimeInfo(job.target.release or "unknown"), Verdict.UNCHECKED, reason)
