"""Finds session config keys that a runtime does not seem to know. It ignores those without a word."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_OF_PROVIDERS = "ep."  # these are in the providers' own libraries


def notes_on_unknown(keys: Iterable[str], library: Path, version: str) -> list[str]:
    """A release lists its keys nowhere, but each is a string in its `library`."""
    asked = sorted(key for key in keys if not key.startswith(_OF_PROVIDERS))
    if not asked:
        return []
    binary = library.read_bytes()
    unknown = [key for key in asked if "." not in key or key.encode(errors="replace") + b"\0" not in binary]
    if not unknown:
        return []
    known = {key.decode() for key in re.findall(rb"(?:session|optimization|mlas)\.[a-z0-9_.]+(?=\0)", binary)}
    if not known:  # this build keeps them in another file
        return []
    notes = []
    for key in unknown:
        note = f"No config key {key!r} is known in onnxruntime {version}, which ignores unknown keys"
        close = get_close_matches(key, sorted(known), n=1, cutoff=0.75)
        notes.append(f"{note}; did you mean {close[0]!r}?" if close else f"{note}.")
    return notes
