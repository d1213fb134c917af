"""One model on one runtime: the unit of work that goes to an executor."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortcheck.config import session_file
from ortcheck.config.provider import Provider
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.report import record, writing
from ortcheck.results import Refusal, Result, RuntimeInfo, Verdict
from ortcheck.runtime import scratch
from ortcheck.runtime.pool import trial_pool

if TYPE_CHECKING:
    from ortcheck.runtime.runner import Runtime

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Target:
    """An interpreter, or a release to install; neither means our own interpreter."""

    python: str | None = None
    release: str | None = None
    in_range: bool = False


@dataclass(frozen=True)
class Job:
    model: Path
    target: Target
    settings: Settings
    root: Path
    """Where the whole run's results are gathered."""
    subfolder: str = ""
    model_folder: str = ""
    """Where what holds for all of the model's runtimes goes."""

    def anywhere(self) -> "Job":
        """For a process with another working directory."""
        old = self.settings
        lists: dict[str, Any] = {
            name: tuple(path.absolute() for path in getattr(old, name)) for name in ("inputs", "expected")
        }
        single: dict[str, Any] = {
            name: path.absolute() for name in ("custom_ops", "session") if (path := getattr(old, name))
        }
        settings = replace(old, **lists, **single)
        return replace(self, model=self.model.absolute(), root=self.root.absolute(), settings=settings)


def find_models(paths: Sequence[Path], results: Path) -> list[Path]:
    """`results` is the folder that this run writes to."""
    found = []
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where this says no
            found.append(path)
        elif below := _models_below(path, results):
            found += below
        else:
            raise UsageError(f"{path} holds no .onnx file; name a model, or a folder that has one.")
    return list({os.path.abspath(path): path for path in found}.values())  # noqa: PTH100 - links stay apart


def _models_below(top: Path, results: Path) -> list[Path]:
    """Without the fixes and reproducers of earlier runs, unless `top` is their folder and was named to check them."""
    models, written = set(), set()
    for place, subfolders, files in os.walk(top):
        folder = Path(place)
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and not name.endswith(".ortcheck")]
        models |= {folder / name for name in files if name.lower().endswith(".onnx") and not name.startswith(".")}
        if folder != top or writing.real(top) == writing.real(results):
            written.update(record.listed_files(folder))
    return sorted(models - written)


def targets(settings: Settings) -> list[Target]:
    found = [Target(python=python) for python in settings.python]
    for wanted in settings.ort:
        from ortcheck.runtime import releases

        try:
            found += [Target(release=release, in_range=".." in wanted) for release in releases.expand(wanted)]
        except UncheckedError:
            found.append(Target(release="latest"))  # its job will say what is wrong
    return list(dict.fromkeys(found)) or [Target()]


def plan(models: dict[Path, Settings], root: Path) -> list[Job]:
    """Where there are several models or runtimes, each has a subfolder."""
    common = os.path.commonpath([model.absolute().parent for model in models])
    names = _distinct([os.path.relpath(model.parent / model.stem, common) for model in models])
    jobs = []
    for (model, settings), model_folder in zip(models.items(), names if len(models) > 1 else [""], strict=True):
        found = targets(settings)
        labels = _distinct([f"ort-{t.release}" if t.release else f"python-{n + 1}" for n, t in enumerate(found)])
        for target, label in zip(found, labels if len(found) > 1 else [""], strict=True):
            jobs.append(Job(model, target, settings, root, "/".join(filter(None, [model_folder, label])), model_folder))
    return jobs


def _distinct(names: Sequence[str]) -> list[str]:
    """Safe names for folders, distinct also where case does not count."""
    found: dict[str, str] = dict.fromkeys((record.REPORT, record.PAGE), "")
    for name in names:
        name = re.sub(r"[^\w.-]+", "-", name).strip(".-")[-100:] or "model"
        while name.lower() in found:
            name += "_"
        found[name.lower()] = name
    return list(found.values())[2:]


@contextlib.contextmanager
def opened(target: Target, settings: Settings) -> Iterator["Runtime"]:
    """A runtime with its own scratch folder."""
    python = target.python
    if target.release:
        from ortcheck.runtime import releases

        python = releases.install(target.release)
    stored = session_file.read(settings.session) if settings.session else session_file.SessionFile()
    provider = Provider.parse(settings.provider) if settings.provider else stored.options.provider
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


def run(job: Job, progress: Progress = lambda _: None) -> Result | Refusal:
    """May be run again after a loss of its process."""
    folder = job.root / job.subfolder
    shutil.rmtree(folder, ignore_errors=True)
    try:
        progress(f"preparing onnxruntime {job.target.release or ''}")
        with opened(job.target, job.settings) as runtime:
            from ortcheck.pipeline.check import Check

            return Check(job.model, runtime, job.settings, folder, progress).run().below(job.subfolder)
    except UncheckedError as error:
        return unchecked(job, str(error))
    except UsageError as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Refusal(str(job.model), str(error))


def unchecked(job: Job, reason: str) -> Result:
    return Result(str(job.model), "", RuntimeInfo(job.target.release or "unknown"), Verdict.UNCHECKED, reason)
