"""Tells inputs from outputs, where a folder or an archive holds both."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from ortcheck.errors import UsageError

_Item = TypeVar("_Item")


class Direction(StrEnum):
    """Whether tensors go into a model or come out of it."""

    INPUT = "input"
    OUTPUT = "output"


_WORDS = {
    Direction.INPUT: {"in", "input", "inputs"},
    Direction.OUTPUT: {"out", "output", "outputs", "expected"},
}


@dataclass(frozen=True)
class Side:
    """The inputs or the outputs of a model."""

    direction: Direction
    names: list[str]
    other_names: list[str]
    """Those of the other side."""
    other_paths: Collection[Path] = ()
    """Where the other side is read from."""
    sequences: Collection[str] = ()
    """Those of `names` that are lists of tensors."""

    def own_files(self, folder: Path, files: list[Path]) -> list[Path]:
        """Those of a folder's files that are for this side, by their names."""
        own = [path for path in files if self._is_own(path.stem) is True]
        other = [path for path in files if self._is_own(path.stem) is False]
        unclear = [path for path in files if self._is_own(path.stem) is None]
        holds_both_sides = any(path.exists() and path.samefile(folder) for path in self.other_paths)
        if not holds_both_sides:
            # Samples may well be called in_focus.npy and zoomed_out.npy, so only a name that says no more counts here.
            kept = [path for path in files if path not in other or not self._is_bare(path.stem)]
            return kept or files
        if own and other and unclear:
            raise _undecided(unclear[0])
        if own:
            return own
        if not other and len(files) > 1 and files[0].suffix.lower() == ".npy":
            raise _undecided(files[0])
        return unclear

    def own_arrays(self, arrays: dict[str, _Item]) -> dict[str, _Item]:
        """Those of one sample's arrays that are not for the other side."""
        if arrays.keys().isdisjoint(self.names):
            return arrays
        return {name: array for name, array in arrays.items() if name in self.names or name not in self.other_names}

    def _is_bare(self, stem: str) -> bool:
        """Whether it is a name of the other side or a single word, with at most a number."""
        return stem in self.other_names or bool(re.fullmatch(r"[\W\d_]*[A-Za-z]+[\W\d_]*", stem))

    def _is_own(self, stem: str) -> bool | None:
        """None if the name does not tell. The model's own names count for more than words such as `input`."""
        if stem in self.names:
            return True
        if stem in self.other_names:
            return False
        unnumbered = re.sub(r"[_.-]?\d+$", "", stem)
        if (unnumbered in self.names) != (unnumbered in self.other_names):
            return unnumbered in self.names
        words = set(re.findall("[a-z]+", stem.lower()))
        directions = [direction for direction, telling in _WORDS.items() if words & telling]
        if len(directions) != 1:
            return None
        return directions[0] == self.direction


def _undecided(path: Path) -> UsageError:
    return UsageError(
        f"cannot tell whether {path} is an input or an output; name the files after the model's tensors, "
        "or give --inputs and --expected a folder each."
    )
