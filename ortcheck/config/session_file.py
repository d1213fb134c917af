"""Reads and writes `session.json`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError, suggest
from ortcheck.results import CPU, LEVELS, SCHEMA


@dataclass(frozen=True)
class SessionFile:
    schema: int = SCHEMA
    level: str = "all"
    disabled_optimizers: list[str] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    provider: str = CPU
    provider_options: dict[str, str] = field(default_factory=dict)
    intra_op_threads: int | None = None
    runtime: str | None = None
    """The release that the options were proved on."""
    sha256: str | None = None
    """Of the model that they were proved for."""

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {key: value for key, value in asdict(self).items() if value is not None}
        path.write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def read(path: Path) -> SessionFile:
    try:
        return parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; name a session.json that ortcheck wrote.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; name a session.json that ortcheck wrote.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}); correct it.") from None


def parse(stored: Any) -> SessionFile:
    """Strictly, because ONNX Runtime itself silently ignores what it does not understand."""
    if not isinstance(stored, Mapping):
        raise UsageError("session options must be one JSON object; name a session.json that ortcheck wrote.")
    if (schema := stored.get("schema", SCHEMA)) != SCHEMA:
        advice = "upgrade ortcheck" if isinstance(schema, int) and schema > SCHEMA else f"write the number {SCHEMA}"
        raise UsageError(f"schema {schema!r} is not one that this release reads; {advice}.")
    keys = [known.name for known in fields(SessionFile)]
    for key in stored:
        if key not in keys:
            raise UsageError(f"there is no field {key!r}; {suggest(key, keys)}")
    found = SessionFile(**stored)
    if found.level not in LEVELS:
        raise UsageError(f"there is no level {found.level!r}; {suggest(str(found.level), LEVELS)}")
    names, threads = found.disabled_optimizers, found.intra_op_threads
    checks = {
        "disabled_optimizers must be a list of names": isinstance(names, list) and _all_text(names),
        "config must map keys to text": isinstance(found.config, dict) and _all_text(found.config.values()),
        "provider must be a name": isinstance(found.provider, str),
        "provider_options must map keys to text": isinstance(found.provider_options, dict)
        and _all_text(found.provider_options.values()),
        "intra_op_threads must be a whole number": threads is None or (type(threads) is int and threads >= 0),
    }
    for rule in (rule for rule, holds in checks.items() if not holds):
        raise UsageError(f"{rule}; correct it.")
    return found


def _all_text(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)
