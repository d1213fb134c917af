"""Reads `[tool.ortcheck]` from the nearest `pyproject.toml`."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ortcheck.config.settings import Settings, interpret
from ortcheck.errors import UsageError, suggest

FILE = "pyproject.toml"
_KEYS = [setting.name.replace("_", "-") for setting in fields(Settings) if setting.name != "exact_shapes"]


@dataclass(frozen=True)
class Project:
    folder: Path
    common: dict[str, Any] = field(default_factory=dict)
    by_pattern: dict[str, dict[str, Any]] = field(default_factory=dict)

    def settings(self, model: Path, options: Mapping[str, Any]) -> Settings:
        """The caller's options win over the model's table, and that over the common one."""
        matching = (table for pattern, table in self.by_pattern.items() if self._matches(pattern, model))
        merged: dict[str, Any] = {}
        for layer in (self.common, *matching, interpret(options)):
            # These come in pairs: a runtime or a sample set given later stands in for the earlier one.
            merged |= {"python": (), "ort": ()} if layer.keys() & {"python", "ort"} else {}
            merged |= {"expected": ()} if "inputs" in layer else {}
            merged |= layer
        return Settings(**merged)

    def idle_patterns(self, models: Collection[Path]) -> list[str]:
        """Those that match no file at all. A mistyped one would weaken a gate unnoticed."""

        def candidates(pattern: str) -> Iterator[Path]:
            yield from models
            start = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
            for folder, subfolders, files in os.walk(self.folder / start):
                subfolders[:] = [name for name in subfolders if not name.startswith(".")]
                yield from (Path(folder, name) for name in files)

        return [p for p in self.by_pattern if not any(self._matches(p, path) for path in candidates(p))]

    def _matches(self, pattern: str, model: Path) -> bool:
        name = Path(os.path.relpath(model, self.folder)).as_posix()
        return name == pattern or fnmatchcase(name, pattern)


def find() -> Project:
    try:
        here = Path.cwd()
    except OSError:
        raise UsageError("the working directory no longer exists; change to another.") from None
    candidates = (folder / FILE for folder in (here, *here.parents))
    path = next(filter(os.path.isfile, candidates), None)
    if path is None:
        return Project(here)
    try:
        tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested too deeply; flatten it.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}; it must be valid TOML in UTF-8.") from None
    if not isinstance(tools, dict):
        # Not ignored: `tool = "none"` is likely a setting of ours above its heading, and others may be there too.
        raise UsageError(f"{path}: tool must be a table; put ortcheck's settings below the line [tool.ortcheck].")
    table = tools.get("ortcheck", {})
    try:
        models = _table(_table(table, "tool.ortcheck").get("models", {}), "tool.ortcheck.models")
        common = _read({key: value for key, value in table.items() if key != "models"}, path, [*_KEYS, "models"])
        if any("\0" in pattern for pattern in models):
            raise UsageError("a pattern of [tool.ortcheck.models] holds a null character; remove it.")
        patterns = {name: _read(_table(own, f"models.{name}"), path, _KEYS) for name, own in models.items()}
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return Project(path.parent, common, {name.removeprefix("./"): own for name, own in patterns.items()})


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a table; write [tool.ortcheck] or [tool.ortcheck.models."path/*.onnx"].')
    return value


def _read(table: Mapping[str, Any], path: Path, keys: list[str]) -> dict[str, Any]:
    for key in table:
        if key not in keys:
            raise UsageError(f"[tool.ortcheck] has no setting {key!r}; {suggest(key, keys)}")
    return interpret({key.replace("-", "_"): value for key, value in table.items()}, path.parent)
