"""Logs a run's progress, and implements `--verbose`, which prints ortcheck's whole log to standard error."""

import contextlib
import logging
import platform
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from ortcheck.config.settings import Settings
from ortcheck.progress import Progress
from ortcheck.report.render.words import printable

logger = logging.getLogger(__name__)
_package_logger = logging.getLogger("ortcheck")
_package_logger.addHandler(logging.NullHandler())  # without a handler, Python prints warnings to standard error


@contextlib.contextmanager
def logged_run(models: Mapping[Path, Settings], progress: Progress) -> Iterator[Progress]:
    """Log the package versions and the settings, and yield the function that reports each stage of the run.

    The yielded function logs its message. It also passes the message to `progress`, unless `--verbose` is on, because a
    spinner would garble the log.
    """
    is_verbose = any(settings.verbose for settings in models.values())

    def step(text: str) -> None:
        logger.info("%s", text)
        if not is_verbose:
            progress(text)

    with contextlib.ExitStack() as stack:
        if is_verbose:
            stack.enter_context(_standard_error.showing_log())
        if logger.isEnabledFor(logging.INFO):  # reading the versions takes time
            logger.info("%s", _versions())
            for model, settings in models.items():
                logger.info("settings for %s: %s", model, _described(settings))
        step("starting")
        yield step


class _Formatter(logging.Formatter):
    """A formatter that prints the elapsed seconds, the module and the message on one line.

    Control characters, which names in a model may contain, are escaped.
    """

    def __init__(self) -> None:
        super().__init__()
        self._start = time.time()

    def format(self, record: logging.LogRecord) -> str:
        seconds = record.created - self._start
        module = record.name.removeprefix("ortcheck.")
        return printable(f"{seconds:7.2f}s {module}: {super().format(record)}")


class _StandardError:
    """A log handler for standard error that concurrent verbose runs share, attached while any of them lasts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def showing_log(self) -> Iterator[None]:
        """Print ortcheck's log to standard error for the duration of the context."""
        with self._lock:
            if self._calls == 0:
                self._undo.enter_context(_handler_attached())
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if self._calls == 0:
                    self._undo.close()


_standard_error = _StandardError()


@contextlib.contextmanager
def _handler_attached() -> Iterator[None]:
    """Send all of ortcheck's log records to standard error, and restore the logger's settings on exit."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    old_level = _package_logger.level
    old_propagate = _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.DEBUG)
    _package_logger.propagate = False  # the application's own handlers would print each line again
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(old_level)
        _package_logger.propagate = old_propagate
        handler.close()


def _versions() -> str:
    """Return one line with the versions of ortcheck, its main dependencies and Python, and the platform."""
    from importlib import metadata

    versions = []
    for package in ("ortcheck", "onnxruntime", "onnx", "numpy"):
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:  # for example, if the installed package is onnxruntime-gpu
            versions.append(f"{package} unknown")
    return f"{', '.join(versions)}, Python {platform.python_version()} on {sys.platform} {platform.machine()}"


def _described(settings: Settings) -> str:
    """Format the settings that have a value, as in `seed=0 jobs=4`."""
    parts = []
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if value is None or value is False or value in ((), {}, frozenset()):
            continue
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        parts.append(f"{setting.name}={value}")
    return " ".join(parts)
