"""Decide what happens to the results that an earlier run left in a folder.

Reports and reproducers can be made again, so a run deletes them. A fix may be the file that the user ships, so it is
never lost: unless the run writes the very same file again, it is kept, or moved aside with a note.
"""

import contextlib
import filecmp
import math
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
    """The facts about the current run that decide whether earlier results are kept, replaced or moved."""

    reads: Collection[Path]
    """The files and folders that the run reads. They are never replaced or moved, whoever wrote them."""
    models: Collection[tuple[str, str]] = ()
    """The path and the hash of each model."""
    repaired: Collection[str] = ()
    """The hashes of the models that the run tried to fix. Its results supersede their earlier fixes."""


@dataclass
class Plan:
    """The earlier files to delete, move aside or keep, by their paths relative to `folder`."""

    folder: Path
    deleted: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    kept: list[StoredFix] = field(default_factory=list)

    @property
    def freed(self) -> set[str]:
        """The paths that are free for new files once the plan is carried out."""
        return {*self.deleted, *self.moved}

    @property
    def notes(self) -> list[str]:
        """The notes that tell the user which earlier fixes were moved or kept."""
        notes = []
        if self.moved:
            notes.append(f"The files of an earlier run ({_listed(self.moved)}) were moved to {self._aside}.")
        if self.kept:
            kept = _listed(fix.name for fix in self.kept)
            notes.append(f"{self.folder} also keeps {kept} from an earlier run.")
        return notes

    @property
    def _aside(self) -> Path:
        """The first unused `earlier-N.ortcheck` folder."""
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


def plan(folder: Path, run: CurrentRun, needed: Collection[str], staged: Path | None = None) -> Plan:
    """Plan how to make room for new files with the `needed` names, which are in `staged` once they exist.

    Files that the user wrote or edited are kept.
    """
    found = Plan(folder)
    for earlier in record.read_all(folder):
        unchanged = earlier.unchanged_files()
        fixes = {fix.name: fix for fix in earlier.fixes}
        for name in unchanged:
            is_read = writing.is_read(folder / name, run.reads)
            if name not in fixes:
                if not is_read:
                    found.deleted.append(name)
            elif is_read or _stays(fixes[name], earlier, run, needed):
                found.kept.append(fixes[name])
            elif staged and _is_written_again(name, folder, staged):
                found.deleted.append(name)
            else:
                found.moved.append(name)
        # An edited report is moved aside, as it would otherwise block the folder for good.
        for name in {earlier.path.name, PAGE}.intersection(needed).difference(unchanged, found.moved):
            if (folder / name).is_file() and not writing.is_read(folder / name, run.reads):
                found.moved.append(name)
    return found


def plan_withdrawal(folder: Path, run: CurrentRun) -> Plan:
    """Plan the removal of results whose model has changed since, for a run that writes no results of its own."""
    found = Plan(folder)
    for earlier in record.read_all(folder):
        outdated = {model for model in earlier.models if _is_outdated(*model, earlier, run)}
        fixes = {fix.name: fix for fix in earlier.fixes}
        unchanged = [name for name in earlier.unchanged_files() if not writing.is_read(folder / name, run.reads)]
        for name in unchanged:
            if name in fixes and _is_outdated(fixes[name].model, fixes[name].sha256, earlier, run):
                found.moved.append(name)
        # The record is kept while a fix remains, as only its hashes show that ortcheck wrote that fix.
        is_needed = any((folder / name).exists() for name in fixes.keys() - set(found.moved))
        if outdated == set(earlier.models) and not is_needed:
            found.deleted += [name for name in unchanged if name not in fixes]
    return found


def default_folder(stem: str, models: Collection[tuple[str, Path]]) -> tuple[Path, list[str]]:
    """Choose the results folder, and return it with any note for the user.

    It is `<stem>.ortcheck`, or `<stem>-2.ortcheck` and so on if that folder holds another model's results. `models` has
    the name and the file of each model of the run.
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
    """Return True if the folder has results for one of the models.

    An in-memory model has no path, so it is matched by its hash. A fix matches the model that it was made for.
    """
    records = record.read_all(folder)
    if any(_is_same_path(name, other) for name, _ in models for other, _ in _all_models(records)):
        return True
    hashes = {sha256 for _, sha256 in _all_models(records)}
    hashes.update(digest for one in records for digest in one.digests.values())
    return bool(hashes) and any(record.digest_of(file) in hashes for name, file in models if name.endswith(IN_MEMORY))


def _living_models(folder: Path) -> list[str]:
    """List the models that a folder has results for, except those whose file has been deleted."""
    names = dict.fromkeys(name for name, _ in _all_models(record.read_all(folder)))
    living = [name for name in names if name.endswith(IN_MEMORY) or os.path.lexists(name)]
    # A fix that was checked in place does not make the folder another model's.
    return [name for name in living if not writing.real(Path(name)).is_relative_to(writing.real(folder))]


def _all_models(records: Iterable[Record]) -> list[tuple[str, str]]:
    """List the path and hash of every model that the records or their fixes refer to."""
    models = []
    for one in records:
        models += one.models
        models += [(fix.model, fix.sha256) for fix in one.fixes]
    return models


def _is_same_path(name: str, other: str) -> bool:
    return not name.endswith(IN_MEMORY) and os.path.abspath(name) == os.path.abspath(other)  # noqa: PTH100


def _stays(fix: StoredFix, earlier: Record, run: CurrentRun, needed: Collection[str]) -> bool:
    """Return True if an earlier fix is still valid, and no new file needs its name."""
    if fix.name.removesuffix(".data") in needed:
        return False
    if _is_for_a_model_of(run, fix.model, fix.sha256, earlier):
        return fix.sha256 not in run.repaired
    # Checking one fix does not invalidate the other fixes of the same model.
    made_together = {earlier.digests.get(other.name) for other in earlier.fixes if other.sha256 == fix.sha256}
    return any(sha256 in made_together for _, sha256 in run.models)


def _is_written_again(name: str, folder: Path, staged: Path) -> bool:
    """Return True if `staged` has a fix of this name with the same content, including its external data.

    A different fix for the same model is no replacement, as it may be for another release, provider or tolerance.
    """
    model = name.removesuffix(".data")
    files = [file for file in (model, f"{model}.data") if (folder / file).exists()]
    same, _, _ = filecmp.cmpfiles(folder, staged, files, shallow=False)
    return same == files


def _is_outdated(model: str, sha256: str, earlier: Record, run: CurrentRun) -> bool:
    """Return True if the run checks the same path as an earlier result, but the file has changed."""
    is_checked_again = any(_is_same_path(name, model) and digest for name, digest in run.models)
    return is_checked_again and not _is_for_a_model_of(run, model, sha256, earlier)


def _is_for_a_model_of(run: CurrentRun, model: str, sha256: str, earlier: Record) -> bool:
    """Return True if an earlier result's model, with this path and hash, is one of the run's models.

    The hash does not cover external data. So a model with such data must have the same path, and data files that are
    older than the earlier record.
    """
    from ortcheck.graph.load import data_changed_since  # only now, as it imports onnx

    for name, digest in run.models:
        if digest != sha256:
            continue
        moment = earlier.path.stat().st_mtime if _is_same_path(name, model) else -math.inf
        if name.endswith(IN_MEMORY) or not data_changed_since(Path(name), moment):
            return True
    return False


def _listed(names: Iterable[str]) -> str:
    return words.some(sorted(name for name in names if not name.endswith(".data")), 3)
