"""Finds the ONNX Runtime releases that an exported file must work on, and an opset that all of them can load."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortcheck.batch import jobs
from ortcheck.config import project
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.support import newest_opset

USUAL_OPSET = 20  # the default: this opset has Gelu, and loads on ONNX Runtime 1.17 and later
_NOT_SETTINGS = ("out", "junit", "markdown", "scheduler")  # keywords of `check` that are not fields of `Settings`


@dataclass(frozen=True)
class Targets:
    """The runtimes that an exported file must work on, as chosen by the user's keywords and project settings."""

    settings: Settings
    by_version: dict[str, jobs.Target]
    opset: int
    """The newest opset that every target runtime loads, up to the requested opset."""
    limited_by: str | None
    """The version of the runtime that forced a lower opset. None if every runtime loads the requested opset."""

    @classmethod
    def find(cls, model: Path, options: Mapping[str, Any], opset: int) -> "Targets":
        """Start each runtime that `options` selects, and return them with the newest common opset up to `opset`.

        A runtime that does not start is skipped here; the check of the exported file reports the reason later.
        """
        given = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
        settings = project.Projects().settings(model, given)
        by_version = {}
        limited_by = None
        for target in jobs.targets(settings):
            with contextlib.suppress(UncheckedError, UsageError), jobs.opened(target, settings) as runtime:
                by_version[runtime.version] = target
                newest = newest_opset(runtime, opset)
                if newest and newest < opset:
                    opset = newest
                    limited_by = runtime.version
        return cls(settings, by_version, opset, limited_by)

    @contextlib.contextmanager
    def opened(self, version: str) -> Iterator[Runtime]:
        """Start the target runtime of this ONNX Runtime version, and yield it for the duration of the `with` block."""
        with jobs.opened(self.by_version[version], self.settings) as runtime:
            yield runtime
