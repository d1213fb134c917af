"""Recognize which files of a results folder ortcheck wrote, and which model each fix was made for.

A record is a `report.json` or a `tuning.json`. It holds the hashes of the files that were written with it (`digests`)
and of its own content (`seal`). Timings are excluded from both, so that the same input gives the same report.
`report.html` shows timings, so it carries its own hash in its last line.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from ortcheck.results import SCHEMA, Report, StoredFix
from ortcheck.tuning_results import Tuning

REPORT = "report.json"
PAGE = "report.html"
TUNING = "tuning.json"

_Sealable = TypeVar("_Sealable", Report, Tuning)
_MEASURED = ("milliseconds", "cost")  # these fields of report.json differ from run to run
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Record:
    """A parsed `report.json` or `tuning.json`. The user may have edited it since it was written."""

    path: Path
    content: dict[str, Any]
    models: list[tuple[str, str]]
    """The path and the hash of each model that the record covers."""
    digests: dict[str, str]
    fixes: list[StoredFix]
    """The fixed models and session files, including those of earlier runs that were left in place."""

    def unchanged_files(self) -> list[str]:
        """List the files that are unchanged since ortcheck wrote them, including the record and report.html."""
        folder = self.path.parent
        names = []
        for name, digest in self.digests.items():
            with contextlib.suppress(*_UNREADABLE):
                if _is_plain_file(folder, name) and digest_of(folder / name) == digest:
                    names.append(name)
        with contextlib.suppress(*_UNREADABLE):
            if _is_plain_file(folder, PAGE) and _is_sealed_page((folder / PAGE).read_bytes()):
                names.append(PAGE)
        with contextlib.suppress(*_UNREADABLE):
            if self.content["seal"] == _seal(self.content):
                names.append(self.path.name)
        return names


def read(folder: Path, name: str = REPORT) -> Record | None:
    """Read `report.json` or `tuning.json` from a folder. Return None if it is missing or not an ortcheck file."""
    with contextlib.suppress(*_UNREADABLE):
        if _is_plain_file(folder, name):
            content = json.loads((folder / name).read_bytes())
            results = content["results"] if name == REPORT else [content]
            models = [(str(result["model"]), str(result["sha256"])) for result in results]
            digests = dict(content.get("digests", {}))
            fixes = [StoredFix(**kept) for kept in content.get("kept", ())]
            fixes += _fixes_in(name, results, list(digests))
            if content["schema"] == SCHEMA and (models or content["errors"]):
                return Record(folder / name, content, models, digests, list(_first_of_each(fixes)))
    return None


def read_all(folder: Path) -> list[Record]:
    """Read whichever of `tuning.json` and `report.json` the folder has."""
    return list(filter(None, (read(folder, name) for name in (TUNING, REPORT))))


def _fixes_in(record: str, results: list[dict[str, Any]], names: list[str]) -> Iterator[StoredFix]:
    """Yield the files among `names` that a record offers as fixes."""
    for result in results:
        offered = names
        if record == REPORT:
            offered = [fix[key] for fix in result["fixes"] for key in ("model", "session_file")]
            offered += result.get("tested_files", ())
        for name in names:
            if name.removesuffix(".data") in offered:
                yield StoredFix(name, result["model"], result["sha256"], record)


def _first_of_each(fixes: list[StoredFix]) -> Iterator[StoredFix]:
    yield from {fix.name: fix for fix in reversed(fixes)}.values()


def listed_files(folder: Path) -> list[Path]:
    """List the paths of all files that the folder's records name, whether or not they were edited."""
    return [folder / name for record in read_all(folder) for name in (record.path.name, PAGE, *record.digests)]


def listing(folder: Path) -> list[str]:
    """List every file below a folder, as sorted relative paths."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def sealed(document: _Sealable, staged: Path, folder: Path) -> _Sealable:
    """Return the document with hashes of the staged files, of the fixes kept in `folder`, and of its own content."""
    digests = {name: digest_of(staged / name) for name in listing(staged) if name != PAGE}
    digests |= {fix.name: digest_of(folder / fix.name) for fix in document.kept}
    document = replace(document, digests=digests)
    return replace(document, seal=_seal(json.loads(document.to_json())))


def sealed_page(page: bytes) -> bytes:
    """Return the HTML page with its own hash in a last line."""
    return page + f"<!-- ortcheck {hashlib.sha256(page).hexdigest()} -->\n".encode()


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_sealed_page(data: bytes) -> bool:
    page = data.rpartition(b"<!-- ortcheck ")[0]
    return data == sealed_page(page)


def _is_plain_file(folder: Path, name: str) -> bool:
    """Return True for a regular file inside the folder that is not reached through a link.

    ortcheck writes no links and nothing outside the folder, so a record that names such a path is not trusted.
    """
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        return False
    steps = [relative, *relative.parents[:-1]]
    return (folder / relative).is_file() and not any((folder / step).is_symlink() for step in steps)


def _seal(content: dict[str, Any]) -> str:
    """Hash a record's content, without its timings and without the `seal` field itself."""
    covered = _without_timings(content | {"seal": None})
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def _without_timings(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_timings(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_timings(item) for key, item in value.items() if key not in _MEASURED}
    return value
