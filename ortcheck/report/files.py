"""Writes the files of one result."""

from dataclasses import replace
from pathlib import Path

from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import SessionOptions
from ortcheck.report.render.snippets import snippets
from ortcheck.results import FIXED_MODEL, SESSION, Session
from ortcheck.runtime.runner import Runtime


def fixed_by(tool: str) -> str:
    return f"model.{tool}.fixed.onnx"


def write_session(
    folder: Path, options: SessionOptions, runtime: Runtime, sha256: str, *, with_threads: bool
) -> SessionFile:
    stored = SessionFile(options if with_threads else replace(options, threads=0), runtime.version, sha256)
    stored.write(folder / SESSION)
    return stored


def described(stored: SessionFile, model: Path, runtime: Runtime) -> tuple[Session, dict[str, str]]:
    """The options as a report gives them: as data, and as code."""
    library = (
        f"./{runtime.custom_ops.name}" if runtime.custom_ops else None
    )  # a bare name is sought on the system's path
    return Session(
        stored.options.level, sorted(stored.options.disabled), dict(sorted(stored.options.config))
    ), snippets(stored, model.name, library)


def discard_fixes(folder: Path) -> None:
    (folder / SESSION).unlink(missing_ok=True)
    discard_model(folder / FIXED_MODEL)


def discard_model(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
