"""Walks a folder that the user named, raising an error instead of silently skipping what cannot be read."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ortcheck.errors import UsageError


def walk(top: Path, skips: Callable[[str], bool] = lambda _: False) -> Iterator[tuple[Path, list[str]]]:
    """Yield `top` and each folder below it, with the names of its files.

    Symbolic links are followed. Hidden names are left out, and so are subfolders for whose name `skips` returns True.
    Raises `UsageError` for an unreadable folder, and for a broken link without a file extension, which may have pointed
    to a folder.
    """

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}; repair it, or move it out of {top}.")

    real_top = Path(os.path.realpath(top))
    seen = {real_top}
    for place, subfolders, files in os.walk(top, onerror=refuse, followlinks=True):
        folder = Path(place)
        names = sorted(name for name in subfolders if not name.startswith(".") and not skips(name))
        subfolders.clear()
        for name in names:
            target = Path(os.path.realpath(folder / name))
            # A link to a parent of `top`, or to a folder that is searched anyway, would find the same files twice.
            is_searched = target.is_relative_to(real_top) and not any(
                part.startswith(".") or skips(part) for part in target.relative_to(real_top).parts
            )
            is_redundant_link = (folder / name).is_symlink() and (real_top.is_relative_to(target) or is_searched)
            if target not in seen and not is_redundant_link:
                seen.add(target)
                subfolders.append(name)
        visible = [name for name in files if not name.startswith(".")]
        for name in visible:
            has_extension = Path(name).suffix[1:].isalpha()  # a folder may be named v3.1
            if not has_extension and not os.path.exists(folder / name):  # noqa: PTH110 - Path.exists may raise
                raise UsageError(f"the link {folder / name} is broken; repair it, or move it out of {top}.")
        yield folder, visible
