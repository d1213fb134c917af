"""Tells which files of a results folder ortcheck wrote, so that it never removes or replaces another.

`report.json` and `tuning.json` are records. Each has the hash of the files that were written with it (`digests`) and of
its own content (`seal`). Timings stay out of both, so that the same input gives the same report. `report.html` shows
timings, so it carries its own hash, in its last line.

Records of release 0.1.0 have no hashes. There the proof is a file's name, its age and what the record says of it.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from ortcheck.results import SCHEMA, SESSION, Report
from ortcheck.tuning_results import Tuning

REPORT = "report.json"
PAGE = "report.html"
TUNING = "tuning.json"

_Document = TypeVar("_Document", Report, Tuning)

_REPORT_FIELDS = {"schema", "results", "errors", "notes", "files"}
_RESULT_FIELDS = {"model", "sha256", "runtime", "verdict", "levels", "findings", "fixes", "coverage"}
_TUNING_FIELDS = {"schema", "model", "sha256", "runtime", "sample", "culprits", "candidates", "session", "snippets"}
_IN_REPRODUCER = re.compile(
    r"model\.onnx(\.data)?|optimized\.onnx(\.data)?|inputs\.npz|issue\.md|repro\.py"
    r"|test_data_set_0/(input|output)_\d+\.pb"
)
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
# A record was written last and moved in last, but a copy of the folder has its files in any order. In seconds:
_WRITTEN_LATER = 0.05
_MOVED_LATER = 2


@dataclass(frozen=True)
class Record:
    """A `report.json` or `tuning.json` that has ortcheck's form, though it may have been edited since."""

    path: Path
    content: dict[str, Any]
    names: list[str]
    """The files that it says were written with it."""

    def proved_files(self) -> list[Path]:
        """Those that are still as ortcheck wrote them. The record is the last, as the proof of the others."""
        if "seal" in self.content and self.content["seal"] != _seal(self.content):
            return []
        proved = [self.path.parent / name for name in self.names if self._is_unchanged(name)]
        return [*proved, self.path]

    def _is_unchanged(self, name: str) -> bool:
        path = self.path.parent / name
        try:
            if not _is_plain_file(self.path.parent, name):
                return False
            if "seal" not in self.content:
                return self._is_unchanged_without_hash(name)
            if name == PAGE:
                return _is_sealed_page(path.read_bytes())
            return bool(self.content["digests"][name] == _digest(path))
        except _UNREADABLE:
            return False

    def _is_unchanged_without_hash(self, name: str) -> bool:
        path = self.path.parent / name
        file = path.stat()
        record = self.path.stat()
        if file.st_size == 0:  # nothing in it can be lost
            return True
        if file.st_mtime > record.st_mtime + _WRITTEN_LATER or file.st_ctime > record.st_ctime + _MOVED_LATER:
            return False
        for described in self._descriptions_of(name):
            stored = json.loads(path.read_bytes())
            if any(stored[key] != value for key, value in described.items()):
                return False
        return True

    def _descriptions_of(self, name: str) -> Iterator[dict[str, Any]]:
        """Fields that the file must have, if it holds session options."""
        if self.path.name == TUNING:
            yield self.content["session"] | {"sha256": self.content["sha256"]}
            return
        for result in self.content["results"]:
            for fix in result["fixes"]:
                if fix["session_file"] == name:
                    yield fix["session"] | {"sha256": result["sha256"]}


def read_report(folder: Path) -> Record | None:
    """The folder's `report.json`. None if there is none, or if it is some other program's."""
    with contextlib.suppress(*_UNREADABLE):
        content = _read(folder / REPORT, _REPORT_FIELDS)
        has_results = all(result.keys() >= _RESULT_FIELDS for result in content["results"])
        if has_results and PAGE in content["files"]:
            names = [name for name in content["files"] if _is_accounted_for(name, content)]
            return Record(folder / REPORT, content, names)
    return None


def read_all(folder: Path) -> list[Record]:
    """The records in a folder: that of a tuning, that of a check, both or none."""
    records = []
    with contextlib.suppress(*_UNREADABLE):
        content = _read(folder / TUNING, _TUNING_FIELDS)
        names = {SESSION, *content.get("digests", ())}
        if content.get("page"):
            names.add(PAGE)
        records.append(Record(folder / TUNING, content, sorted(names)))
    if report := read_report(folder):
        records.append(report)
    return records


def listed_files(folder: Path) -> list[Path]:
    """The results in a folder, edited or not."""
    listed = []
    for record in read_all(folder):
        listed.append(record.path)
        listed.extend(folder / name for name in record.names)
    return listed


def proved_files(folder: Path) -> list[Path]:
    """The results in a folder that are still as ortcheck wrote them."""
    proved = []
    for record in read_all(folder):
        with contextlib.suppress(RecursionError):
            proved += record.proved_files()
    return proved


def listing(folder: Path) -> list[str]:
    """Every file below a folder, as a sorted list of relative paths."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def sealed(document: _Document, staged: Path) -> _Document:
    """With the hashes of the files in `staged`, and its own."""
    digests = {name: _digest(staged / name) for name in listing(staged) if name != PAGE}
    document = replace(document, digests=digests)
    return replace(document, seal=_seal(json.loads(document.to_json())))


def sealed_page(page: bytes) -> bytes:
    """The HTML page with its own hash in a last line."""
    return page + f"<!-- ortcheck {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _is_sealed_page(data: bytes) -> bool:
    page = data.rpartition(b"<!-- ortcheck ")[0]
    return data == sealed_page(page)


def _read(path: Path, fields: set[str]) -> dict[str, Any]:
    if not _is_plain_file(path.parent, path.name):
        raise FileNotFoundError(path)
    content: dict[str, Any] = json.loads(path.read_bytes())
    if not content.keys() >= fields or content["schema"] != SCHEMA:
        raise ValueError(f"{path} is not ortcheck's")
    return content


def _is_accounted_for(name: str, report: dict[str, Any]) -> bool:
    """Whether the report has a hash of this file, or a finding or a fix that it belongs to."""
    if name == PAGE or name in report.get("digests", ()):
        return True
    for result in report["results"]:
        for fix in result["fixes"]:
            if name == fix["session_file"] or name.removesuffix(".data") == fix["model"]:
                return True
        for finding in result["findings"]:
            start = f"{finding['reproducer']}/"
            if name.startswith(start) and _IN_REPRODUCER.fullmatch(name.removeprefix(start)):
                return True
    return False


def _is_plain_file(folder: Path, name: str) -> bool:
    """ortcheck writes no links, and nothing outside the folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        return False
    steps = [relative, *relative.parents[:-1]]
    return (folder / relative).is_file() and not any((folder / step).is_symlink() for step in steps)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(content: dict[str, Any]) -> str:
    covered = _without_timings(content | {"seal": None})
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def _without_timings(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_timings(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_timings(item) for key, item in value.items() if key != "milliseconds"}
    return value
