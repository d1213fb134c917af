"""What the user asked for, from any of the command line, Python and `pyproject.toml`."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError, suggest

_MAX_SAMPLES = 10_000  # all of them, and their outputs, are held in memory
_RELEASE = r"(latest|1\.([2-9]|[1-9]\d+)(\.\d+)?)"
_NUMBERS = r"\s*\d+(\s*[xX,]\s*\d+)*,?\s*"
_SIZES = rf"{_NUMBERS}|\s*[\[(]({_NUMBERS})?[\])]\s*"  # 1x3 or 1,3; or that, or nothing, in brackets


def tool_names() -> list[str]:
    """One for each file of `variants/tools/`. They are listed and not imported, so that `--help` stays quick."""
    files = sorted((Path(__file__).parents[1] / "variants" / "tools").glob("[!_]*.py"))
    return [file.stem.replace("_", "-") for file in files]


def cores() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class ExportTerms:
    """Marks a check as the export helper's: expected outputs have their exact shapes, and the runtime is a given."""

    margins: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By the name of a sample and of an output, a distance from the expected value that is accepted in any case."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """Samples that a Python caller gave in place of a path: an array, a list of arrays, or a dict of them."""

    value: Any

    def __str__(self) -> str:
        return "(arrays)"


Source = Path | InMemory


@dataclass(frozen=True)
class Settings:
    """The options of one model's check, under the names that the command line gives them."""

    inputs: tuple[Source, ...] = ()
    expected: tuple[Source, ...] = ()
    reference: Path | None = None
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
    require_fusion: tuple[str, ...] = ()
    accept: Path | None = None
    strict: bool = False
    no_fix: bool = False
    jobs: int = field(default_factory=lambda: min(cores(), 4))
    timeout: float = 120
    verbose: bool = False
    export: ExportTerms | None = None
    """It is no option: the export helper sets it."""
    disputed: frozenset[str] = frozenset()
    """Nor is this: the nodes on which the comparison of releases found another one to differ."""
    inputs_of_expected: tuple[Source, ...] = ()
    """Nor this: the project's inputs, if `expected` belongs to those and the caller gave others."""
    is_one_of_several: bool = False
    """Nor this: other models of the run have the same reference."""

    def __post_init__(self) -> None:
        if self.expected and not self.inputs:
            raise UsageError("--expected needs the samples that it belongs to; add --inputs.")

    @property
    def files(self) -> list[Path]:
        """The files and folders that these settings make a check read."""
        named = [*self.inputs, *self.inputs_of_expected, *self.expected]
        return [
            path
            for path in (*named, self.reference, self.custom_ops, self.session, self.accept)
            if isinstance(path, Path)
        ]


def option_names() -> list[str]:
    """List the fields of `Settings` that a user can set."""
    return list(_readers(None))


def interpret(options: Mapping[str, Any], base: Path | None = None) -> dict[str, Any]:
    """Fields of `Settings` from options as users give them. None means not given; paths start at `base`."""
    readers = _readers(base)
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in readers:
            raise TypeError(f"no option {name!r}; {suggest(name, readers)}")
        if value is None:
            continue
        try:
            fields[name] = readers[name](value)
        except (TypeError, ValueError, OverflowError) as error:
            advice = error if isinstance(error, UsageError) else "see ortcheck --help."
            option = name.replace("_", "-")
            if base is None:  # it is not from a file
                option = f"--{option}"
            raise UsageError(f"{option} cannot be {_shown(value)}; {advice}") from None
    return fields


def _readers(base: Path | None) -> dict[str, Callable[[Any], Any]]:
    """For each option, the function that checks a user's value and converts it."""
    return {
        "inputs": partial(_sources, base=base),
        "expected": partial(_sources, base=base),
        "reference": partial(_path, base=base),
        "shape": _shapes,
        "dim": _dims,
        "samples": partial(_whole, least=1, most=_MAX_SAMPLES),
        "seed": partial(_whole, least=0),
        "atol": partial(_number, least=0),
        "rtol": partial(_number, least=0),
        "python": partial(_interpreters, base=base),
        "ort": _releases,
        "provider": _name,
        "custom_ops": partial(_path, base=base),
        "tool": _tools,
        "model_type": _name,
        "session": partial(_path, base=base),
        "require_fusion": _fusions,
        "accept": partial(_path, base=base),
        "strict": _switch,
        "no_fix": _switch,
        "jobs": partial(_whole, least=1),
        "timeout": partial(_number, least=0.001),
        "verbose": _switch,
    }


def _path(value: Any, base: Path | None) -> Path:
    if b"\0" in os.fsencode(value):
        raise UsageError("give a path without a null character.")
    return Path(base or "", os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on ~nobody


def _sources(value: Any, base: Path | None) -> tuple[Source, ...]:
    if base and isinstance(value, Mapping):
        raise UsageError("give a path; numpy.savez writes arrays to one.")
    if isinstance(value, Mapping) or _is_array(value):
        return (InMemory(value),)
    items = _several(value)
    if not items and base is None:  # as from a glob that matches nothing; in a file it undoes the common table
        raise UsageError("give at least one sample, or leave it out.")
    if any(map(_is_array, items)):
        return (InMemory(items),)
    return tuple(_path(item, base) if base else _source(item) for item in items)


def _source(item: Any) -> Source:
    """One of several. A list of arrays is a sample, as `InferenceSession.run` returns one."""
    if isinstance(item, Mapping):
        return InMemory(item)
    if isinstance(item, list | tuple) and any(map(_is_array, item)):
        return InMemory(list(item))
    if isinstance(item, list | tuple | Real):
        raise UsageError("give a path or an array, or put lists of numbers in a dict under the tensor's name.")
    return _path(item, None)


def _is_array(value: Any) -> bool:
    """Of numpy, PyTorch or the like. A path may be one of numpy's texts, which have `__array__` too."""
    return hasattr(value, "__array__") and not isinstance(value, str)


def _interpreters(value: Any, base: Path | None) -> tuple[str, ...]:
    interpreters = []
    for item in _several(value):
        file = _path(item, base).absolute()  # not resolved: a virtual environment's python is a link out of it
        name = os.fspath(item)
        if os.sep in name or "/" in name:
            interpreters.append(str(file))
        else:  # to be found on PATH
            interpreters.append(name)
    return tuple(interpreters)


def _name(value: Any) -> Any:
    return _of_type(value, str, "a name")


def _switch(value: Any) -> Any:
    return _of_type(value, bool, "true or false")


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
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def _of_type(value: Any, kind: type, description: str) -> Any:
    if not isinstance(value, kind):
        raise UsageError(f"give {description}.")
    return value


def _whole(value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"give a whole number of at least {least}.")
    if most and int(value) > most:
        raise UsageError(f"give at most {most:,}.")
    return int(value)


def _number(value: Any, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= 1e6:
        raise UsageError(f"give a number from {least} to a million.")
    return float(value)


def _shapes(value: Any) -> dict[str, tuple[int, ...]]:
    return _named_sizes(value, ":", "NAME:1x3x224x224")


def _dims(value: Any) -> dict[str, tuple[int, ...]]:
    form = "NAME=8 or NAME=8,64"
    if not isinstance(value, Mapping):
        value = [part for item in _several(value) for part in _assignments(item)]
    dims = _named_sizes(value, "=", form)
    if not all(dims.values()):  # unlike a shape, which is empty for a scalar
        raise UsageError(f"write it as {form}.")
    return dims


def _assignments(item: Any) -> list[Any]:
    """`batch=1,2,seq=5` is two."""
    return re.split(r"(?<=[\d\])])\s*,\s*(?=[^\W\d][^,=]*=)", item) if isinstance(item, str) else [item]


def _named_sizes(value: Any, separator: str, form: str) -> dict[str, tuple[int, ...]]:
    """From a mapping, or from text such as `input:0:[1,3]`. `form` is the example that an error shows."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = []
        for item in _several(value):
            text = _of_type(item, str, f"text such as {form}")
            name, _, sizes = text.rpartition(separator)
            pairs.append((name, sizes))
    found = {}
    for name, sizes in pairs:
        if isinstance(sizes, str):
            if not name or not re.fullmatch(_SIZES, sizes):
                raise UsageError(f"write it as {form}.")
            sizes = [int(digits) for digits in re.findall(r"\d+", sizes)]
        found[name] = tuple(_whole(size, 0) for size in _several(sizes))
    return found


def _listed(value: Any, description: str) -> list[str]:
    """From one text or several, each of which may hold more between commas."""
    return [part.strip() for item in _several(value) for part in _of_type(item, str, description).split(",")]


def _releases(value: Any) -> tuple[str, ...]:
    releases = _listed(value, 'releases as text, such as "1.20"')
    for release in releases:
        if not re.fullmatch(rf"{_RELEASE}(\.\.{_RELEASE})?", release):
            raise UsageError("give releases from 1.2 on, as in 1.17.3,1.23,latest or 1.17..latest.")
    return tuple(releases)


def _fusions(value: Any) -> tuple[str, ...]:
    """Whether they are known is asked once the models are, so that a refusal can say which they hold."""
    return tuple(dict.fromkeys(_listed(value, "a name, such as LayerNorm")))


def _tools(value: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(_listed(value, "a name")))
    known = [*tool_names(), "none"]
    for name in names:
        if name not in known:
            raise UsageError(suggest(name, known))
    if "none" in names and len(names) > 1:
        raise UsageError("none cannot go with another tool.")
    return names
