"""Reads `[tool.ortcheck]` from the nearest `pyproject.toml`."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

from ortcheck.config.settings import Settings, interpret, option_names
from ortcheck.errors import UsageError, suggest

FILE = "pyproject.toml"
_KEYS = [name.replace("_", "-") for name in option_names()]


@dataclass(frozen=True)
class Project:
    """The settings that a `pyproject.toml` stores: for all models, and for those that match a pattern."""

    folder: Path
    common: dict[str, Any] = field(default_factory=dict)
    by_pattern: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def settings(self, model: Path, options: Mapping[str, Any]) -> Settings:
        """The caller's options win over the model's table, and that over the common one."""
        layers = [self.common]
        for pattern, table in self.by_pattern.items():
            if self._matches(pattern, model):
                layers.append(table)
        layers.append(interpret(options))

        merged: dict[str, Any] = {}
        for layer in layers:
            if "python" in layer or "ort" in layer:  # either replaces all earlier runtimes
                merged.update(python=(), ort=())
            if "inputs" in layer:  # earlier expected outputs belong to other samples
                merged.update(expected=())
            merged.update(layer)
        return Settings(**merged)

    def unmatched_patterns(self, models: Collection[Path]) -> list[str]:
        """The patterns that match no file at all. A mistyped one would weaken a gate unnoticed."""
        unmatched = []
        for pattern in self.by_pattern:
            files = chain(models, self._files_near(pattern))
            if not any(self._matches(pattern, file) for file in files):
                unmatched.append(pattern)
        return unmatched

    def _files_near(self, pattern: str) -> Iterator[Path]:
        """The files below the last folder that the pattern names without a wildcard."""
        before_wildcard = re.split(r"[*?[]", pattern)[0]
        start = before_wildcard.rpartition("/")[0]
        for folder, subfolders, files in os.walk(self.folder / start):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for name in files:
                yield Path(folder, name)

    def _matches(self, pattern: str, model: Path) -> bool:
        name = Path(os.path.relpath(model, self.folder)).as_posix()
        return name == pattern or fnmatchcase(name, pattern)


def find() -> Project:
    """The project of the working directory. Without a `pyproject.toml` there or above, it has no settings."""
    try:
        here = Path.cwd()
    except OSError:
        raise UsageError("the working directory no longer exists; change to another.") from None
    candidates = (folder / FILE for folder in (here, *here.parents))
    path = next(filter(os.path.isfile, candidates), None)
    if path is None:
        return Project(here)
    document = _load(path)
    table = document.get("tool", {}).get("ortcheck", {})
    notes = [f"{path} has [{name}], which is not read; write [tool.ortcheck]." for name in _near_misses(document)]
    try:
        return replace(_project(table, path), notes=notes)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _near_misses(document: Mapping[str, Any]) -> list[str]:
    """Tables that were likely meant for ortcheck. A gate would run without their settings, unnoticed."""

    def is_near(name: str) -> bool:
        return bool(get_close_matches(name.lower(), ["ortcheck"], cutoff=0.85))

    names = list(filter(is_near, document))
    for section, tables in document.items():
        if section.lower() in ("tool", "tools") and isinstance(tables, dict):
            names += [f"{section}.{name}" for name in tables if is_near(name)]
    return [name for name in names if name != "tool.ortcheck"]


def _load(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested too deeply; flatten it.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}; it must be valid TOML in UTF-8.") from None
    if not isinstance(document.get("tool", {}), dict):
        # Not ignored: `tool = "none"` is likely a setting of ours above its heading, and others may be there too.
        raise UsageError(f"{path}: tool must be a table; put ortcheck's settings below the line [tool.ortcheck].")
    return document


def _project(value: Any, path: Path) -> Project:
    """From the value of `[tool.ortcheck]` in the file at `path`."""
    table = dict(_table(value, "tool.ortcheck"))
    model_tables = _table(table.pop("models", {}), "tool.ortcheck.models")
    common = _read(table, path, [*_KEYS, "models"])
    by_pattern = {}
    for pattern, model_table in model_tables.items():
        if "\0" in pattern:
            raise UsageError("a pattern of [tool.ortcheck.models] holds a null character; remove it.")
        settings = _read(_table(model_table, f"models.{pattern}"), path, _KEYS)
        by_pattern[pattern.removeprefix("./")] = settings
    return Project(path.parent, common, by_pattern)


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a table; write [tool.ortcheck] or [tool.ortcheck.models."path/*.onnx"].')
    return value


def _read(table: Mapping[str, Any], path: Path, keys: list[str]) -> dict[str, Any]:
    for key in table:
        if key not in keys:
            raise UsageError(f"[tool.ortcheck] has no setting {key!r}; {suggest(key, keys)}")
    options = {key.replace("-", "_"): value for key, value in table.items()}
    return interpret(options, path.parent)
