"""The public Python interface: `check`, `session` and `Report`."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ortcheck import results
from ortcheck.batch import run
from ortcheck.config import session_file
from ortcheck.config.settings import ExportSettings, cores
from ortcheck.report.render import snippets, terminal
from ortcheck.runtime import scratch, worker

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]
Samples = Paths | Mapping[str, Any] | Iterable[Any]

if TYPE_CHECKING:
    from onnx import ModelProto

    AnyModel = AnyPath | ModelProto


class Report(results.Report):
    """The result of `check`. It has the fields of `report.json`, plus `exit_status`, `to_dict()` and `to_json()`."""

    folder: Path | None = None
    """The results folder, or None if nothing was written. Paths in the report are relative to it."""

    def __str__(self) -> str:
        return "\n".join(line.text for line in terminal.lines(self, None))

    def raise_for_status(self) -> None:
        """Raise an `AssertionError` with the command's terminal output, unless every model passed."""
        __tracebackhide__ = True  # pytest then points at the test
        if self.exit_status:
            raise AssertionError(str(self))


def check(
    model: "AnyModel | Iterable[AnyModel]",
    *,
    inputs: Samples | None = None,
    expected: Samples | None = None,
    reference: "AnyModel | None" = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    dim: Mapping[str, int | Sequence[int]] | None = None,
    samples: int | None = None,
    seed: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    python: Paths | None = None,
    ort: str | Iterable[str] | None = None,
    provider: str | None = None,
    custom_ops: AnyPath | None = None,
    target: str | Iterable[str] | None = None,
    tool: str | Iterable[str] | None = None,
    model_type: str | None = None,
    session: AnyPath | None = None,
    require_fusion: str | Iterable[str] | None = None,
    accept: AnyPath | None = None,
    strict: bool | None = None,
    no_fix: bool | None = None,
    jobs: int | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    junit: AnyPath | None = None,
    markdown: AnyPath | None = None,
    scheduler: str | None = None,
    verbose: bool | None = None,
) -> Report:
    """Check one or more models as `ortcheck check` does, and return the report.

    The keywords are the command's options. A model may also be a `ModelProto`. `inputs` and `expected` may also be an
    array, a dict of arrays, or a list of either.

    Raises `ValueError` for bad usage or an unreadable file (the command's exit status 2), and if the results cannot be
    written to `out`.
    """
    options = dict(locals())
    del options["model"]
    for name in ("inputs", "expected"):
        if isinstance(options[name], Iterator):
            options[name] = list(options[name])
    is_several = isinstance(model, Iterable) and not isinstance(model, str | bytes)
    models: list[Any] = list(cast(Iterable[Any], model)) if is_several else [model]
    if not all(_is_proto(one) or isinstance(one, str | os.PathLike) for one in models):
        raise TypeError("model must be a path or an onnx.ModelProto, or several.")

    with contextlib.ExitStack() as stack:
        names: dict[str, str] = {}

        def path_of(one: Any, name: str) -> Any:
            if not _is_proto(one):
                return one
            from ortcheck.graph.save import save_proto

            # A cluster sees our files, but not our temporary folder.
            path = stack.enter_context(scratch.folder(".ortcheck-", Path.cwd() if scheduler else None)) / name
            save_proto(one, path)
            names[str(path)] = name + results.IN_MEMORY
            return path

        options["reference"] = path_of(reference, "reference.onnx")
        numbers = range(1, len(models) + 1) if len(models) > 1 else [""]
        paths = [Path(path_of(one, f"model{number}.onnx")) for one, number in zip(models, numbers, strict=False)]
        return check_paths(paths, options, names=names)


def _is_proto(model: Any) -> bool:
    """Return True for an `onnx.ModelProto`. It avoids importing onnx, which would delay starting the workers."""
    return type(model).__name__ == "ModelProto"


def check_paths(
    paths: Sequence[Path],
    keywords: Mapping[str, Any],
    *,
    export: ExportSettings | None = None,
    names: Mapping[str, str] | None = None,
) -> Report:
    """Check model files and return the report. This is the shared core of `check` and `ortcheck.torch.export`.

    `names` maps the temporary file of an in-memory model to its name in the report.
    """
    options = dict(keywords)
    destinations = {}
    for name in ("out", "junit", "markdown"):
        if path := options.pop(name, None):
            destinations[name] = Path(path)
    to = run.Destinations(**destinations)
    scheduler = options.pop("scheduler", None)
    finished = run.check(paths, options, to, scheduler, lambda _: None, export=export, names=names)
    report = Report(**vars(finished.report))
    object.__setattr__(report, "folder", finished.folder)  # the fields of report.json are frozen
    if to.out and finished.refusal:
        finished.refusal.add_note(str(report))
        raise finished.refusal
    return report


def session(model: AnyPath, options: AnyPath, *, custom_ops: AnyPath | None = None) -> Any:
    """Create an `onnxruntime.InferenceSession` for `model` with the options of a `session.json` file.

    Warns if the options were verified on another release of ONNX Runtime or for another model, or were tuned for
    another number of cores.
    """
    stored = session_file.read(Path(options))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case it was imported earlier
    if stored.runtime not in (None, onnxruntime.__version__):
        message = f"{options} was verified on onnxruntime {stored.runtime}, and this is {onnxruntime.__version__}"
        warnings.warn(f"{message}; run ortcheck with --session to check it here.", stacklevel=2)
    with Path(model).open("rb") as file:
        if stored.sha256 and stored.sha256 != hashlib.file_digest(file, "sha256").hexdigest():
            warnings.warn(f"{options} was verified for a different model than {model}.", stacklevel=2)
    if stored.cores not in (None, cores()):
        message = f"The thread count in {options} was tuned for {stored.cores} cores, and this process has {cores()}"
        warnings.warn(f"{message}; run ortcheck tune here.", stacklevel=2)

    session_options = stored.options
    if session_options.disabled:
        # `set_providers` recreates the session without the `disabled_optimizers` keyword, but keeps config entries.
        session_options = session_options.with_entry(snippets.DISABLE_KEY, snippets.disable_value(session_options))
    if not hasattr(onnxruntime.GraphOptimizationLevel, worker.LEVELS[session_options.level]):
        session_options = replace(
            session_options, level=results.Level.ALL
        )  # in older releases, `all` includes `layout`
    library = str(Path(custom_ops).absolute()) if custom_ops else None
    request = {"model": os.fspath(model), "custom_ops": library, **session_options.as_request()}
    return worker.open_session(request)
