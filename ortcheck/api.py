"""The Python interface."""

import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ortcheck import results
from ortcheck.batch import run
from ortcheck.config import session_file
from ortcheck.config.settings import ExportTerms
from ortcheck.report.render import snippets, terminal
from ortcheck.runtime import worker

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]


class Report(results.Report):
    """The fields of `report.json` as attributes, with `exit_status`, `to_dict()` and `to_json()`."""

    def __str__(self) -> str:
        return "\n".join(text for text, _ in terminal.lines(self, None))

    def raise_for_status(self) -> None:
        """Raise an `AssertionError` that reads like the command's output, unless everything passed."""
        __tracebackhide__ = True  # pytest then points at the test
        if self.exit_status:
            raise AssertionError(str(self))


def check(
    model: Paths,
    *,
    inputs: Paths | None = None,
    expected: Paths | None = None,
    reference: AnyPath | None = None,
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
    tool: str | Iterable[str] | None = None,
    model_type: str | None = None,
    session: AnyPath | None = None,
    require_fusion: str | Iterable[str] | None = None,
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
    """Do what `ortcheck check` does, and return the report that `--json` prints.

    The keywords are the command's options. Where the command stops with one line and exit status 2, this raises
    `ValueError`. So it does if the results cannot go to `out`, where the caller would look for them next.
    """
    options = dict(locals())
    del options["model"]
    is_several = isinstance(model, Iterable) and not isinstance(model, str | bytes)
    paths: list[Any] = list(cast(Iterable[Any], model)) if is_several else [model]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError("model must be a path, or several; write a loaded model to a file with onnx.save.")
    return check_paths(list(map(Path, paths)), options)


def check_paths(paths: Sequence[Path], keywords: Mapping[str, Any], *, export: ExportTerms | None = None) -> Report:
    """`check`, for the export helper too. It is not public."""
    options = dict(keywords)
    destinations = {}
    for name in ("out", "junit", "markdown"):
        if path := options.pop(name, None):
            destinations[name] = Path(path)
    to = run.Destinations(**destinations)
    scheduler = options.pop("scheduler", None)
    finished = run.check(paths, options, to, scheduler, lambda _: None, export=export)
    report = Report(**vars(finished.report))
    if to.out and finished.refusal:
        finished.refusal.add_note(str(report))
        raise finished.refusal
    return report


def session(model: AnyPath, options: AnyPath, *, custom_ops: AnyPath | None = None) -> Any:
    """An `onnxruntime.InferenceSession` for `model` with the options of a `session.json`.

    It warns if they were proved on another release of ONNX Runtime, or for another model.
    """
    stored = session_file.read(Path(options))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case it was imported earlier
    if stored.runtime not in (None, onnxruntime.__version__):
        message = f"{options} was proved on onnxruntime {stored.runtime}, and this is {onnxruntime.__version__}"
        warnings.warn(f"{message}; run ortcheck with --session to check it here.", stacklevel=2)
    with Path(model).open("rb") as file:
        if stored.sha256 and stored.sha256 != hashlib.file_digest(file, "sha256").hexdigest():
            warnings.warn(f"{options} was proved for another model than {model}.", stacklevel=2)

    session_options = stored.options
    if session_options.disabled:  # the key outlives `set_providers`, which forgets the keyword
        session_options = session_options.with_entry(snippets.DISABLE_KEY, snippets.disable_value(session_options))
    if not hasattr(onnxruntime.GraphOptimizationLevel, worker.LEVELS[session_options.level]):
        session_options = replace(session_options, level=results.Level.ALL)  # which did what `layout` does now
    library = str(Path(custom_ops).absolute()) if custom_ops else None
    request = {"model": os.fspath(model), "custom_ops": library, **session_options.as_request()}
    return worker.open_session(request)
