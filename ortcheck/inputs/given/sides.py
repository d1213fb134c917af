"""Separates inputs from expected outputs when one folder or archive holds both."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from ortcheck.errors import UsageError

_Item = TypeVar("_Item")


class Direction(StrEnum):
    """Whether tensors are inputs or outputs of a model."""

    INPUT = "input"
    OUTPUT = "output"


# Words in a file name that indicate its direction.
_WORDS = {
    Direction.INPUT: {"in", "input", "inputs"},
    Direction.OUTPUT: {"out", "output", "outputs", "expected"},
}


@dataclass(frozen=True)
class Side:
    """The side of a model that data is being read for: either its inputs or its outputs."""

    direction: Direction
    names: list[str]
    other_names: list[str]
    """The tensor names of the opposite side, such as the outputs when inputs are being read."""
    other_paths: Collection[Path] = ()
    """The paths that the opposite side is read from."""
    sequences: Collection[str] = ()
    """The names of the model's inputs and outputs that are sequences of tensors."""

    def own_files(self, folder: Path, files: list[Path]) -> list[Path]:
        """Select the files of a folder that belong to this side, judging by their names.

        Raises `UsageError` if the folder was given for both sides and the names do not show which file is which.
        """
        own = [path for path in files if self._is_own(path.stem) is True]
        other = [path for path in files if self._is_own(path.stem) is False]
        unclear = [path for path in files if self._is_own(path.stem) is None]
        holds_both_sides = any(path.exists() and path.samefile(folder) for path in self.other_paths)
        if not holds_both_sides:
            # Samples may be called in_focus.npy or zoomed_out.npy, so drop only plain names such as output_0.npy.
            kept = [path for path in files if path not in other or not self._is_bare(path.stem)]
            return kept or files
        if own and other and unclear:
            raise _ambiguous_file_error(unclear[0])
        if own:
            return own
        if not other and len(files) > 1 and files[0].suffix.lower() == ".npy":
            raise _ambiguous_file_error(files[0])
        return unclear

    def own_arrays(self, arrays: dict[str, _Item]) -> dict[str, _Item]:
        """Drop the arrays of a sample that are named after the opposite side, if any array is named after this side."""
        if arrays.keys().isdisjoint(self.names):
            return arrays
        return {name: array for name, array in arrays.items() if name in self.names or name not in self.other_names}

    def _is_bare(self, stem: str) -> bool:
        """Return True if a file stem is a tensor name of the opposite side, or a single word with optional numbers."""
        return stem in self.other_names or bool(re.fullmatch(r"[\W\d_]*[A-Za-z]+[\W\d_]*", stem))

    def _is_own(self, stem: str) -> bool | None:
        """Return True if a file stem indicates this side, False for the opposite side, and None if it is unclear.

        The model's own tensor names take priority over words such as `input`.
        """
        if stem in self.names:
            return True
        if stem in self.other_names:
            return False
        unnumbered = re.sub(r"[_.-]?\d+$", "", stem)
        if (unnumbered in self.names) != (unnumbered in self.other_names):
            return unnumbered in self.names
        words = set(re.findall("[a-z]+", stem.lower()))
        directions = [direction for direction, indicators in _WORDS.items() if words & indicators]
        if len(directions) != 1:
            return None
        return directions[0] == self.direction


def _ambiguous_file_error(path: Path) -> UsageError:
    return UsageError(
        f"cannot tell whether {path} is an input or an output; name the files after the model's tensors, "
        "or give --inputs and --expected a folder each."
    )
