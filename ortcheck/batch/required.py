"""Refuses a `--require-fusion` that could never fail, before any model is run."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError, UsageError, suggest
from ortcheck.runtime import scratch


def refuse_idle_names(models: Mapping[Path, Settings]) -> None:
    """Raises `UsageError` for a name that is no pattern, or that none of the models which require it holds."""
    names = dict.fromkeys(name for settings in models.values() for name in settings.require_fusion)
    if not names:
        return
    from ortcheck.rules.fusions import is_among, patterns  # only now, as it imports onnx

    known = [pattern.name for pattern in patterns()]
    held_by_model: dict[Path, list[str]] = {}
    for name in names:
        wanted = next((pattern.name for pattern in patterns() if is_among(pattern, [name])), None)
        paths = [path for path, settings in models.items() if name in settings.require_fusion]
        held: list[str] = []
        for found in _patterns_of(paths, held_by_model):
            held += found
            if wanted in held:
                break
        is_none_readable = not any(path in held_by_model for path in paths)
        if wanted in held or (wanted and is_none_readable):
            continue
        subject = "the model holds" if len(paths) == 1 else "the models hold"
        holdings = f"{subject} {', '.join(sorted(set(held))) or 'no known pattern'}"
        if wanted:
            raise UsageError(f"--require-fusion: there is no {wanted} to fuse; {holdings}.")
        raise UsageError(f"--require-fusion: no pattern is named {name!r}, and {holdings}; {suggest(name, known)}")


def _patterns_of(paths: list[Path], known: dict[Path, list[str]]) -> Iterator[list[str]]:
    """The names that each model holds, which are added to `known`. One that cannot be read is for its job to refuse."""
    from ortcheck.checks.fusions.inventory import Inventory
    from ortcheck.graph.load import load

    for path in paths:
        if path not in known:
            # A LookupError is of a node that lacks an input, so of a model that no runtime loads.
            with contextlib.suppress(UsageError, UncheckedError, LookupError), scratch.folder("ortcheck-") as folder:
                known[path] = [pattern.name for pattern in Inventory.of(load(path, folder)).sites]
        yield known.get(path, [])
