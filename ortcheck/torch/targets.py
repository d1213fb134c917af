"""The runtimes that an exported file is for, and the opset that all of them load."""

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

USUAL_OPSET = 20  # it has Gelu, and loads on ONNX Runtime 1.17 and later
_NOT_SETTINGS = ("out", "junit", "markdown", "scheduler")


@dataclass(frozen=True)
class Targets:
    """The runtimes that the keywords of `check` and the project's settings name."""

    settings: Settings
    by_version: dict[str, jobs.Target]
    opset: int
    """The newest that all of them load, up to the one that was asked for."""
    limited_by: str | None
    """The version of a runtime that loads no newer one. None if all load the one that was asked for."""

    @classmethod
    def find(cls, model: Path, options: Mapping[str, Any], opset: int) -> "Targets":
        """Start each runtime once. One that does not start is left to the check, which says why."""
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
        """The runtime of this version, for the length of the block."""
        with jobs.opened(self.by_version[version], self.settings) as runtime:
            yield runtime
