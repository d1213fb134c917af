"""The log of a run: its steps, and `--verbose`, which shows all that ortcheck logs on standard error."""

import contextlib
import logging
import platform
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from ortcheck.batch.jobs import ProgressCallback
from ortcheck.config.settings import Settings
from ortcheck.report.render.words import printable

logger = logging.getLogger(__name__)
_package_logger = logging.getLogger("ortcheck")
_package_logger.addHandler(logging.NullHandler())  # or Python would print warnings that nobody asked for


@contextlib.contextmanager
def logged_run(models: Mapping[Path, Settings], progress: ProgressCallback) -> Iterator[ProgressCallback]:
    """Logs the versions and the settings, and gives the function that the run announces each step to.

    That function logs the step. It also passes it to `progress`, unless the log is shown, which a spinner would garble.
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
    """One line to a record, whatever a model's names hold: the seconds since the start, the module, the message."""

    def __init__(self) -> None:
        super().__init__()
        self._start = time.time()

    def format(self, record: logging.LogRecord) -> str:
        seconds = record.created - self._start
        module = record.name.removeprefix("ortcheck.")
        return printable(f"{seconds:7.2f}s {module}: {super().format(record)}")


class _StandardError:
    """Shows the log while any verbose call lasts. Calls in several threads share one handler."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def showing_log(self) -> Iterator[None]:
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
    from importlib import metadata

    versions = []
    for package in ("ortcheck", "onnxruntime", "onnx", "numpy"):
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:  # as when the build is onnxruntime-gpu
            versions.append(f"{package} unknown")
    return f"{', '.join(versions)}, Python {platform.python_version()} on {sys.platform} {platform.machine()}"


def _described(settings: Settings) -> str:
    """The settings that have a value, as `seed=0 jobs=4`."""
    parts = []
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if value is None or value is False or value in ((), {}, frozenset()):
            continue
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        parts.append(f"{setting.name}={value}")
    return " ".join(parts)
