"""Reads and writes `session.json`, the file that stores verified session options for a model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import DEFAULTS, SessionOptions
from ortcheck.errors import UsageError, suggest
from ortcheck.results import CPU, SCHEMA, Level

_FIELD_DEFAULTS: dict[str, Any] = {
    "schema": SCHEMA,
    "level": Level.ALL,
    "disabled_optimizers": [],
    "config": {},
    "provider": CPU,
    "provider_options": {},
    "intra_op_threads": None,
    "inter_op_threads": None,
    "execution_mode": "sequential",
    "enable_mem_pattern": True,
    "enable_cpu_mem_arena": True,
    "cores": None,
    "runtime": None,
    "sha256": None,
}


@dataclass(frozen=True)
class SessionFile:
    """The contents of a `session.json`: session options, and the runtime and model that they were verified on."""

    options: SessionOptions = DEFAULTS
    runtime: str | None = None
    """The version of ONNX Runtime."""
    sha256: str | None = None
    """The SHA-256 hash of the model."""
    cores: int | None = None
    """The number of CPU cores that the thread counts were tuned for, if they were."""

    def write(self, path: Path) -> None:
        """Write the session options to `path` as JSON."""
        provider = self.options.provider
        fields = {"schema": SCHEMA, **asdict(self.options.described())}
        fields |= {"provider": provider.name, "provider_options": provider.options}
        verified_on = {"cores": self.cores, "runtime": self.runtime, "sha256": self.sha256}
        stored = fields | {key: value for key, value in verified_on.items() if value is not None}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def read(path: Path) -> SessionFile:
    """Read a `session.json`. Raise `UsageError`, naming the file and the cause, if it is unreadable or invalid."""
    try:
        return parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give a session.json that ortcheck wrote.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; give a session.json that ortcheck wrote.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}); correct it.") from None


def parse(stored: Any) -> SessionFile:
    """Build a `SessionFile` from parsed JSON. Raise `UsageError` for an unknown field or an invalid value.

    Validation is strict because ONNX Runtime silently ignores options that it does not understand.
    """
    if not isinstance(stored, Mapping):
        raise UsageError("session options must be one JSON object; give a session.json that ortcheck wrote.")
    fields = {**_FIELD_DEFAULTS, **stored}
    _check_schema(fields["schema"])
    for key in stored:
        if key not in _FIELD_DEFAULTS:
            raise UsageError(f"there is no field {key!r}; {suggest(key, _FIELD_DEFAULTS)}")
    fields["level"] = _level_named(fields["level"])
    if fields["level"] not in list(Level):
        raise UsageError(f"there is no level {fields['level']!r}; {suggest(str(fields['level']), Level)}")
    if isinstance(fields["execution_mode"], str):  # ONNX Runtime's own name is ORT_PARALLEL
        fields["execution_mode"] = fields["execution_mode"].lower().removeprefix("ort_")
    _check_types(fields)
    options = SessionOptions(
        level=Level(fields["level"]),
        disabled=frozenset(fields["disabled_optimizers"]),
        config=frozenset(fields["config"].items()),
        threads=fields["intra_op_threads"] or 0,
        provider=Provider(fields["provider"], fields["provider_options"]),
        inter_op_threads=fields["inter_op_threads"] or 0,
        is_parallel=fields["execution_mode"] == "parallel",
        has_mem_pattern=fields["enable_mem_pattern"],
        has_arena=fields["enable_cpu_mem_arena"],
    )
    return SessionFile(options, fields["runtime"], fields["sha256"], fields["cores"])


def _level_named(name: object) -> object:
    """Translate ONNX Runtime's name for a level, such as `ORT_ENABLE_BASIC`, to `basic`. Keep any other value."""
    if not isinstance(name, str):
        return name
    short = name.lower().removeprefix("ort_").removeprefix("enable_").replace("disable_all", "disable")
    return short if short in list(Level) else name


def _check_schema(schema: object) -> None:
    """Raise `UsageError` unless the file's schema version is the version that this release reads."""
    if schema == SCHEMA:
        return
    is_newer = isinstance(schema, int) and schema > SCHEMA
    advice = "upgrade ortcheck" if is_newer else f"write the number {SCHEMA}"
    raise UsageError(f"schema {schema!r} is not supported by this release of ortcheck; {advice}.")


def _check_types(fields: Mapping[str, Any]) -> None:
    """Raise `UsageError` if a field of `session.json` has the wrong type."""
    names = fields["disabled_optimizers"]
    requirements = {
        "disabled_optimizers must be a list of names": isinstance(names, list) and _all_text(names),
        "config must map keys to text": _maps_to_text(fields["config"]),
        "provider must be a name": isinstance(fields["provider"], str),
        "provider_options must map keys to text": _maps_to_text(fields["provider_options"]),
        'execution_mode must be "sequential" or "parallel"': fields["execution_mode"] in ("sequential", "parallel"),
    }
    for key in ("intra_op_threads", "inter_op_threads", "cores"):
        requirements[f"{key} must be a whole number"] = fields[key] is None or (
            type(fields[key]) is int and fields[key] >= 0
        )
    for key in ("enable_mem_pattern", "enable_cpu_mem_arena"):
        requirements[f"{key} must be true or false"] = isinstance(fields[key], bool)
    for requirement, is_met in requirements.items():
        if not is_met:
            raise UsageError(f"{requirement}; correct it.")


def _maps_to_text(value: object) -> bool:
    return isinstance(value, dict) and _all_text(value.values())


def _all_text(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)
