"""What the user asked for, from any of the command line, Python and `pyproject.toml`."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError, suggest

TOOLS = ("transformers", "onnxruntime-tools", "onnxsim", "none")
_RELEASE = r"(latest|1\.([2-9]|[1-9]\d+)(\.\d+)?)"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Settings:
    """The options of one model's check, under the names that the command line gives them."""

    inputs: tuple[Path, ...] = ()
    expected: tuple[Path, ...] = ()
    shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dim: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    python: tuple[str, ...] = ()
    ort: tuple[str, ...] = ()
    provider: str | None = None
    custom_ops: Path | None = None
    tool: tuple[str, ...] = ()
    model_type: str | None = None
    session: Path | None = None
    strict: bool = False
    no_fix: bool = False
    jobs: int = field(default_factory=lambda: min(cores(), 4))
    timeout: float = 120
    exact_shapes: bool = False
    """Whether `expected` must have its batch axis too. It is no option: the export helper sets it."""

    def __post_init__(self) -> None:
        if self.expected and not self.inputs:
            raise UsageError("--expected needs the samples that it belongs to; add --inputs.")

    @property
    def files(self) -> list[Path]:
        return [*self.inputs, *self.expected, *filter(None, (self.custom_ops, self.session))]


def interpret(options: Mapping[str, Any], base: Path | None = None) -> dict[str, Any]:
    """Fields of `Settings` from options as users give them. None means not given; paths start at `base`."""

    def path(value: Any) -> Path:
        if b"\0" in os.fsencode(value):
            raise UsageError("give a path without a null character.")
        return Path(base or "", os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on ~nobody

    def files(value: Any) -> tuple[Path, ...]:
        if isinstance(value, Mapping):
            raise UsageError("give a path; numpy.savez writes arrays to one.")
        return tuple(map(path, _several(value)))

    def interpreter(value: Any) -> str:
        # Not resolved: a virtual environment's python is a link out of it.
        file = path(value).absolute()
        name: str = os.fspath(value)
        if os.sep in name or "/" in name:
            return str(file)
        return name

    readers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("inputs", "expected"), files),
        **dict.fromkeys(("custom_ops", "session"), path),
        **dict.fromkeys(("provider", "model_type"), lambda value: _of_type(value, str, "a name")),
        **dict.fromkeys(("strict", "no_fix"), lambda value: _of_type(value, bool, "true or false")),
        **dict.fromkeys(("samples", "jobs"), lambda value: _whole(value, 1)),
        **dict.fromkeys(("atol", "rtol"), lambda value: _number(value, 0)),
        "seed": lambda value: _whole(value, 0),
        "timeout": lambda value: _number(value, 0.001),
        "shape": lambda value: _named_sizes(value, ":", "NAME:1x3x224x224"),
        "dim": lambda value: _named_sizes(value, "=", "NAME=8 or NAME=8,64"),
        "python": lambda value: tuple(map(interpreter, _several(value))),
        "ort": _releases,
        "tool": _tools,
    }
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in readers:
            raise TypeError(f"no option {name!r}; {suggest(name, readers)}")
        try:
            fields |= {} if value is None else {name: readers[name](value)}
        except (TypeError, ValueError, OverflowError) as error:
            advice = error if isinstance(error, UsageError) else "see ortcheck --help."
            option = name.replace("_", "-")
            if base is None:
                option = f"--{option}"
            raise UsageError(f"{option} cannot be {_shown(value)}; {advice}") from None
    return fields


def _shown(value: Any) -> str:
    """On one short line, however long or deeply nested it is."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    brief = reprlib.Repr()
    brief.maxlevel = 2
    brief.maxstring = 80
    try:
        return " ".join(brief.repr(value).split())
    except ValueError:  # Python does not print an integer of thousands of digits
        return "so large"


def _several(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        raise UsageError("give one value, or a list.")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _of_type(value: Any, kind: type, description: str) -> Any:
    if not isinstance(value, kind):
        raise UsageError(f"give {description}.")
    return value


def _whole(value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"give a whole number of at least {least}.")
    return int(value)


def _number(value: Any, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= 1e6:
        raise UsageError(f"give a number from {least} to a million.")
    return float(value)


def _named_sizes(value: Any, separator: str, form: str) -> dict[str, tuple[int, ...]]:
    """From a mapping, or from text such as `input:0:[1,3]`."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = [_of_type(text, str, f"text such as {form}") for text in _several(value)]
        pairs = [text.rpartition(separator)[::2] for text in texts]
    found = {}
    for name, sizes in pairs:
        if isinstance(sizes, str):
            numbers = r"\s*\d+(\s*[xX,]\s*\d+)*,?\s*"
            if not name or not re.fullmatch(rf"{numbers}|\s*[\[(]({numbers})?[\])]\s*", sizes):
                raise UsageError(f"write it as {form}.")
            sizes = map(int, re.findall(r"\d+", sizes))
        found[name] = tuple(_whole(size, 0) for size in _several(sizes))
        if separator == "=" and not found[name]:
            raise UsageError(f"write it as {form}.")
    return found


def _releases(value: Any) -> tuple[str, ...]:
    texts = (_of_type(text, str, 'releases as text, such as "1.20"') for text in _several(value))
    found = tuple(part.strip() for text in texts for part in text.split(","))
    if not all(re.fullmatch(rf"{_RELEASE}(\.\.{_RELEASE})?", part) for part in found):
        raise UsageError("give releases from 1.2 on, as in 1.17.3,1.23,latest or 1.17..latest.")
    return found


def _tools(value: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(_of_type(name, str, "a name") for name in _several(value)))
    for name in set(names) - set(TOOLS):
        raise UsageError(suggest(name, TOOLS))
    if "none" in names and len(names) > 1:
        raise UsageError("none cannot go with another tool.")
    return names
