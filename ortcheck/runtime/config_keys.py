"""Warn about session config keys that ONNX Runtime does not recognize, since it ignores them silently."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_PROVIDER_KEY_PREFIX = "ep."  # these keys are defined in the execution providers' own libraries


def notes_on_unknown(keys: Iterable[str], library: Path, version: str) -> list[str]:
    """Return a note for each session config key that this release does not know, with a spelling suggestion.

    ONNX Runtime has no API that lists its keys, so this searches its compiled `library` for each key as a C string.
    """
    asked = sorted(key for key in keys if not key.startswith(_PROVIDER_KEY_PREFIX))
    if not asked:
        return []
    binary = library.read_bytes()
    unknown = []
    for key in asked:
        c_string = key.encode(errors="replace") + b"\0"
        # Every real key has a dot. A bare word could match any unrelated string in the library.
        if "." not in key or c_string not in binary:
            unknown.append(key)
    if not unknown:
        return []
    known = {key.decode() for key in re.findall(rb"(?:session|optimization|mlas)\.[a-z0-9_.]+(?=\0)", binary)}
    if not known:  # this build keeps its keys in another file, so the search proves nothing
        return []
    notes = []
    for key in unknown:
        note = f"onnxruntime {version} does not know the session config key {key!r} and ignores it"
        close = get_close_matches(key, sorted(known), n=1, cutoff=0.75)
        notes.append(f"{note}; did you mean {close[0]!r}?" if close else f"{note}.")
    return notes
