"""Decides what becomes of the results that an earlier run left in a folder.

Reports and reproducers can be made again, so a run deletes them. A fix may be the file that the user ships. It is
replaced by a newer one for the same model, or it stays, or it is moved aside with a note. It is never just deleted.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ortcheck.report import record, writing
from ortcheck.report.record import PAGE, Record
from ortcheck.report.render import words
from ortcheck.results import IN_MEMORY, StoredFix

SUFFIX = ".ortcheck"
"""No folder with this suffix is searched for models."""


@dataclass(frozen=True)
class CurrentRun:
    """What the present run means for earlier results."""

    record: str
    """The name of the record that it writes."""
    reads: Collection[Path]
    """These files and folders are never replaced or moved, whoever wrote them."""
    models: Collection[tuple[str, str]] = ()
    """The path and the hash of each model."""
    repaired: Collection[str] = ()
    """The hashes of those that it sought fixes for. Whatever it found supersedes the earlier fixes."""


@dataclass
class Plan:
    """What happens to each earlier file, by its name in the folder."""

    folder: Path
    deleted: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    kept: list[StoredFix] = field(default_factory=list)

    @property
    def freed(self) -> set[str]:
        """The names that a new file may take."""
        return {*self.deleted, *self.moved}

    @property
    def notes(self) -> list[str]:
        """Tell where the earlier fixes are now."""
        notes = []
        if self.moved:
            notes.append(f"The earlier {_listed(self.moved)} no longer applies, and was moved to {self._aside}.")
        if self.kept:
            kept = _listed(fix.name for fix in self.kept)
            notes.append(f"{self.folder} also keeps {kept} from an earlier run.")
        return notes

    @property
    def _aside(self) -> Path:
        places = (self.folder / f"earlier-{number}{SUFFIX}" for number in count(1))
        return next(place for place in places if not os.path.lexists(place))

    def carry_out(self) -> None:
        """Move and delete the files, and remove the folders that are empty then."""
        aside = self._aside
        for name in self.moved:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(aside / name)
        for one in record.read_all(self.folder) if self.moved else ():
            shutil.copy(one.path, aside)  # it says what those files were made for
        for name in (*self.moved, *self.deleted):
            (self.folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()


def plan(folder: Path, run: CurrentRun, needed: Collection[str]) -> Plan:
    """Make room for a run that writes files of the `needed` names. What the user wrote or edited stays."""
    found = Plan(folder)
    for earlier in record.read_all(folder):
        unchanged = earlier.unchanged_files()
        fixes = {fix.name: fix for fix in earlier.fixes}
        for name in unchanged:
            is_read = writing.is_read(folder / name, run.reads)
            if name not in fixes:
                found.deleted += [] if is_read else [name]
            elif is_read or _stays(fixes[name], earlier, run, needed):
                found.kept.append(fixes[name])
            elif _is_replaced(fixes[name], earlier, run, needed):
                found.deleted.append(name)
            else:
                found.moved.append(name)
        # An edited report must not lock the folder for good.
        for name in {earlier.path.name, PAGE}.intersection(needed).difference(unchanged, found.moved):
            if (folder / name).is_file() and not writing.is_read(folder / name, run.reads):
                found.moved.append(name)
    return found


def plan_withdrawal(folder: Path, run: CurrentRun) -> Plan:
    """For a run that writes nothing, take away the results for earlier versions of its models."""
    found = Plan(folder)
    for earlier in record.read_all(folder):
        outdated = {model for model in earlier.models if _is_outdated(*model, earlier, run)}
        fixes = {fix.name: fix for fix in earlier.fixes}
        unchanged = [name for name in earlier.unchanged_files() if not writing.is_read(folder / name, run.reads)]
        for fix in (fixes[name] for name in unchanged if name in fixes):
            found.moved += [fix.name] if _is_outdated(fix.model, fix.sha256, earlier, run) else []
        # The record stays as long as it is the proof that some fix is ortcheck's.
        is_needed = any((folder / name).exists() for name in fixes.keys() - set(found.moved))
        if outdated == set(earlier.models) and not is_needed:
            found.deleted += [name for name in unchanged if name not in fixes]
    return found


def default_folder(stem: str, models: Collection[tuple[str, Path]]) -> tuple[Path, list[str]]:
    """Return `stem.ortcheck`, or `stem-2.ortcheck` and so on if another model's results are there, with a note.

    `models` has the name and the file of each model of the run.
    """
    usual = Path(stem + SUFFIX)
    numbered = re.compile(rf"{re.escape(stem)}-\d+{re.escape(SUFFIX)}")
    for folder in (usual, *sorted(path for path in Path().glob(f"*{SUFFIX}") if numbered.fullmatch(path.name))):
        if _holds_one_of(folder, models):
            break
    else:
        folders = (usual if number == 1 else Path(f"{stem}-{number}{SUFFIX}") for number in count(1))
        folder = next(folder for folder in folders if not _living_models(folder))
    others = _living_models(usual) if folder != usual else []
    return folder, [f"{usual} is for {words.some(others, 1)}, so these results are in {folder}."] if others else []


def _holds_one_of(folder: Path, models: Collection[tuple[str, Path]]) -> bool:
    """A model in memory has no path, so it goes by its hash. A fix counts as the model that it was made for."""
    records = record.read_all(folder)
    if any(_is_same_path(name, other) for name, _ in models for other, _ in _all_models(records)):
        return True
    hashes = {sha256 for _, sha256 in _all_models(records)}
    hashes.update(digest for one in records for digest in one.digests.values())
    return bool(hashes) and any(record.digest_of(file) in hashes for name, file in models if name.endswith(IN_MEMORY))


def _living_models(folder: Path) -> list[str]:
    """List the models that a folder has results for, and that may still exist."""
    names = dict.fromkeys(name for name, _ in _all_models(record.read_all(folder)))
    return [name for name in names if name.endswith(IN_MEMORY) or os.path.lexists(name)]


def _all_models(records: Iterable[Record]) -> list[tuple[str, str]]:
    return [model for one in records for model in (*one.models, *((fix.model, fix.sha256) for fix in one.fixes))]


def _is_same_path(name: str, other: str) -> bool:
    return not name.endswith(IN_MEMORY) and os.path.abspath(name) == os.path.abspath(other)  # noqa: PTH100


def _stays(fix: StoredFix, earlier: Record, run: CurrentRun, needed: Collection[str]) -> bool:
    if fix.name.removesuffix(".data") in needed:
        return False
    if _is_for_a_model_of(run, fix.sha256, earlier):
        return fix.sha256 not in run.repaired
    # To check one fix says nothing against the others that were made with it.
    made_together = {earlier.digests.get(other.name) for other in earlier.fixes if other.sha256 == fix.sha256}
    return any(sha256 in made_together for _, sha256 in run.models)


def _is_replaced(fix: StoredFix, earlier: Record, run: CurrentRun, needed: Collection[str]) -> bool:
    """The files of `tune` and of `check` have the same names, but answer different questions."""
    is_same_question = fix.record == run.record and _is_for_a_model_of(run, fix.sha256, earlier)
    return is_same_question and fix.name.removesuffix(".data") in needed


def _is_outdated(model: str, sha256: str, earlier: Record, run: CurrentRun) -> bool:
    is_checked_again = any(_is_same_path(name, model) and digest for name, digest in run.models)
    return is_checked_again and not _is_for_a_model_of(run, sha256, earlier)


def _is_for_a_model_of(run: CurrentRun, sha256: str, earlier: Record) -> bool:
    """The hash does not cover a model's external data, so that must be older than the record."""
    from ortcheck.graph.load import data_changed_since  # only now, as it imports onnx

    written = earlier.path.stat().st_mtime
    same = [name for name, digest in run.models if digest == sha256]
    return any(name.endswith(IN_MEMORY) or not data_changed_since(Path(name), written) for name in same)


def _listed(names: Iterable[str]) -> str:
    return words.some(sorted(name for name in names if not name.endswith(".data")), 3)
