"""Reads the `[tool.ortcheck]` settings from `pyproject.toml`.

Two files can apply to a model: the nearest at or above the working directory, and the nearest above the model. Each has
a common table, and optional tables for the models that match a path pattern.
"""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from ortcheck.config.settings import Settings, Source, interpret, option_names
from ortcheck.errors import UsageError, suggest

FILE = "pyproject.toml"
_KEYS = [name.replace("_", "-") for name in option_names()]


@dataclass(frozen=True)
class Project:
    """The settings in one `pyproject.toml`: the common settings, and those for models that match a pattern."""

    file: Path
    common: dict[str, Any] = field(default_factory=dict)
    by_pattern: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The folder that relative paths and patterns start from."""
        return self.file.parent

    def layers(self, model: Path) -> list[dict[str, Any]]:
        """Return the tables of settings that apply to a model, from lowest to highest priority."""
        return [self.common, *(table for pattern, table in self.by_pattern.items() if self._matches(pattern, model))]

    def unmatched_patterns(self, models: Collection[Path]) -> list[str]:
        """List the model patterns that match neither one of `models` nor any file on disk.

        The settings under a mistyped pattern would be ignored, which could make a CI check less strict unnoticed.
        """
        unmatched = []
        for pattern in self.by_pattern:
            files = chain(models, self._files_near(pattern))
            if not any(self._matches(pattern, file) for file in files):
                unmatched.append(pattern)
        return unmatched

    def _files_near(self, pattern: str) -> Iterator[Path]:
        """Yield all files below the deepest folder that the pattern names before its first wildcard."""
        before_wildcard = re.split(r"[*?[]", pattern)[0]
        start = before_wildcard.rpartition("/")[0]
        for folder, subfolders, files in os.walk(self.folder / start):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for name in files:
                yield Path(folder, name)

    def _matches(self, pattern: str, model: Path) -> bool:
        """Return True if the pattern matches the model's path, as it was named or with links resolved on both sides."""
        name = Path(os.path.relpath(model, self.folder)).as_posix()
        if name == pattern or fnmatchcase(name, pattern):
            return True
        parts = Path(pattern).parts
        literal = list(takewhile(lambda part: not re.search(r"[*?[]", part), parts))
        start = Path(os.path.realpath(self.folder.joinpath(*literal)))
        real = Path(os.path.realpath(model))
        rest = Path(*parts[len(literal) :])
        return real.is_relative_to(start) and fnmatchcase(real.relative_to(start).as_posix(), rest.as_posix())


class Projects:
    """The `pyproject.toml` files of a run: that of the working directory, and those found above the models."""

    def __init__(self) -> None:
        try:
            here = Path.cwd()
        except OSError:
            raise UsageError("the working directory no longer exists; change to another directory.") from None
        self._by_file: dict[Path, Project | None] = {}
        self._notes: list[str] = []
        self._own = self._nearest(here, is_own=True)

    @property
    def files(self) -> list[Path]:
        """The `pyproject.toml` files that have been read."""
        return list(self._by_file)

    def settings(self, model: Path, options: Mapping[str, Any]) -> Settings:
        """Build the settings for one model from `pyproject.toml` files and the caller's options.

        The caller's options override the model's project, which overrides the working directory's project.
        """
        given = interpret(options)
        stored = _merged(self._own.layers(model) if self._own else [])
        model_project = self._nearest(Path(os.path.abspath(model)).parent)  # noqa: PTH100 - a link belongs to where it lies
        if model_project and model_project is not self._own:
            model_settings = _merged(model_project.layers(model))
            # Options that the caller overrides are blanked, as the project's values for them are never used.
            _refuse_programs(model_project, _merged([model_settings, dict.fromkeys(given, ())]))
            stored = _merged([stored, model_settings])

        merged = _merged([stored, given])
        if stored.get("expected") and "inputs" in given and "expected" not in given:
            # The stored outputs belong to the stored inputs, so those are checked too.
            inputs = stored.get("inputs", ())
            is_same = _are_same(inputs, given["inputs"])
            merged.update(expected=stored["expected"], inputs_of_expected=() if is_same else inputs)
        return Settings(**merged)

    def notes(self, models: Collection[Path]) -> list[str]:
        """Return notes for the user about settings that have no effect: misspelled tables and unmatched patterns."""
        notes = list(self._notes)
        for project in filter(None, self._by_file.values()):
            for pattern in project.unmatched_patterns(models):
                notes.append(
                    f"The pattern {pattern!r} of [tool.ortcheck.models] matches no file, "
                    "so its settings apply to nothing."
                )
        return notes

    def _nearest(self, start: Path, *, is_own: bool = False) -> Project | None:
        """Return the settings of the nearest `pyproject.toml` with `[tool.ortcheck]` at or above `start`, or None.

        `is_own` says that `start` is the working directory.
        """
        for path in filter(os.path.isfile, (folder / FILE for folder in (start, *start.parents))):
            # The working directory's nearest file is always parsed. Other files are parsed only if they mention
            # ortcheck, so that a syntax error in an unrelated project does not stop the run.
            if path not in self._by_file and (is_own or _mentions_ortcheck(path)):
                self._by_file[path] = self._read(path)
            if project := self._by_file.get(path):
                return project
            is_own = False
        return None

    def _read(self, path: Path) -> Project | None:
        """Read a `pyproject.toml` and note any misspelled tables. Return None if it has no `[tool.ortcheck]`."""
        document = _load(path)
        for name in _misspelled_tables(document):
            self._notes.append(f"{path} has [{name}], which is not read; write [tool.ortcheck].")
        tools = document.get("tool", {})
        try:
            return _project(tools["ortcheck"], path) if "ortcheck" in tools else None
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge tables of settings into one, with later tables overriding earlier tables."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "python" in layer or "ort" in layer:  # either replaces all earlier runtimes
            merged.update(python=(), ort=())
        if layer.get("inputs") and merged.get("inputs") and not _are_same(layer["inputs"], merged["inputs"]):
            merged.pop("expected", None)  # those outputs belong to the earlier samples
        merged.update(layer)
    return merged


def _refuse_programs(project: Project, settings: Mapping[str, Any]) -> None:
    """Raise `UsageError` if a model's project sets `python` or `custom-ops`, both of which name code to run.

    A folder that was downloaded with a model must not be able to choose the code that ortcheck runs.
    """
    for name in ("python", "custom_ops"):
        if settings.get(name):
            key = name.replace("_", "-")
            raise UsageError(
                f"{project.file} sets {key}, which names code to run, and is not the working directory's project; "
                f"run ortcheck in {project.folder}, or give --{key}."
            )


def _mentions_ortcheck(path: Path) -> bool:
    try:
        return b"ortcheck" in path.read_bytes().replace(b"\0", b"").lower()  # UTF-16 has a zero after each letter
    except OSError:
        return False


def _are_same(inputs: Iterable[Source], others: Iterable[Source]) -> bool:
    """Return True if two values of `inputs` name the same files."""
    return list(map(_absolute, inputs)) == list(map(_absolute, others))


def _absolute(source: Source) -> object:
    return os.path.realpath(source) if isinstance(source, Path) else source


def _misspelled_tables(document: Mapping[str, Any]) -> list[str]:
    """List the tables whose names look like a misspelling of `tool.ortcheck`, and would be silently ignored."""

    def is_near(name: str) -> bool:
        # The cutoff allows about one wrong, missing or extra letter.
        return bool(get_close_matches(name.lower(), ["ortcheck"], cutoff=0.85))

    names = list(filter(is_near, document))
    for section, tables in document.items():
        if section.lower() in ("tool", "tools") and isinstance(tables, dict):
            names += [f"{section}.{name}" for name in tables if is_near(name)]
    return [name for name in names if name != "tool.ortcheck"]


def _load(path: Path) -> dict[str, Any]:
    """Parse a `pyproject.toml`, or raise `UsageError` if it is unreadable or its `tool` entry is not a table."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested too deeply; flatten it.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}; it must be valid TOML in UTF-8.") from None
    if not isinstance(document.get("tool", {}), dict):
        # `tool = "none"` is probably an ortcheck setting written above its table heading, and others may be there too.
        raise UsageError(f"{path}: tool must be a table; put ortcheck's settings below the line [tool.ortcheck].")
    return document


def _project(value: Any, path: Path) -> Project:
    """Build a `Project` from the value of `[tool.ortcheck]` in the file at `path`."""
    table = dict(_table(value, "tool.ortcheck"))
    model_tables = _table(table.pop("models", {}), "tool.ortcheck.models")
    common = _read(table, path, [*_KEYS, "models"])
    by_pattern = {}
    for pattern, model_table in model_tables.items():
        if "\0" in pattern:
            raise UsageError("a pattern of [tool.ortcheck.models] holds a null character; remove it.")
        settings = _read(_table(model_table, f"models.{pattern}"), path, _KEYS)
        by_pattern[pattern.removeprefix("./")] = settings
    return Project(path, common, by_pattern)


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a table; write [tool.ortcheck] or [tool.ortcheck.models."path/*.onnx"].')
    return value


def _read(table: Mapping[str, Any], path: Path, keys: list[str]) -> dict[str, Any]:
    """Convert one table of the file at `path` into `Settings` fields. Raise `UsageError` for a key not in `keys`."""
    for key in table:
        if key not in keys:
            raise UsageError(f"[tool.ortcheck] has no setting {key!r}; {suggest(key, keys)}")
    options = {key.replace("-", "_"): value for key, value in table.items()}
    return interpret(options, path.parent)
