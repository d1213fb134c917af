"""Searches a folder that the user named, so that nothing in it is passed over in silence."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ortcheck.errors import UsageError


def walk(top: Path, skips: Callable[[str], bool] = lambda _: False) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with the names of its files. Links are followed, and hidden names are left out.

    Raises `UsageError` for a folder that cannot be read, and for a link that leads nowhere and may stand for a folder.
    """

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}; repair it, or move it out of {top}.")

    home = Path(os.path.realpath(top))
    seen = {home}
    for place, subfolders, files in os.walk(top, onerror=refuse, followlinks=True):
        folder = Path(place)
        names = sorted(name for name in subfolders if not name.startswith(".") and not skips(name))
        subfolders.clear()
        for name in names:
            target = Path(os.path.realpath(folder / name))
            # A link to a place above or below `top` would find the same files once more.
            is_searched = target.is_relative_to(home) and not any(
                part.startswith(".") or skips(part) for part in target.relative_to(home).parts
            )
            is_a_loop = (folder / name).is_symlink() and (home.is_relative_to(target) or is_searched)
            if target not in seen and not is_a_loop:
                seen.add(target)
                subfolders.append(name)
        visible = [name for name in files if not name.startswith(".")]
        for name in visible:
            if not Path(name).suffix and not os.path.exists(folder / name):  # noqa: PTH110 - Path.exists may raise
                raise UsageError(f"the link {folder / name} leads nowhere; repair it, or move it out of {top}.")
        yield folder, visible
