"""Defines the options of a check, and validates their values from the command line, Python or `pyproject.toml`.

A reader function converts one option's value. It raises `UsageError` with only the advice, and `interpret` puts the
option's name and value in front.
"""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ortcheck.config.provider import TARGETS
from ortcheck.errors import UsageError, suggest

_MAX_SAMPLES = 10_000  # all samples and their outputs are held in memory
_RELEASE = r"(latest|1\.([2-9]|[1-9]\d+)(\.\d+)?)"
_NUMBERS = r"\s*\d+(\s*[xX,]\s*\d+)*,?\s*"
# 1x3 or 1,3, optionally in brackets; empty brackets mean a scalar
_SIZES = rf"{_NUMBERS}|\s*[\[(]({_NUMBERS})?[\])]\s*"


def tool_names() -> list[str]:
    """List the names of the offline tools, one for each module in `variants/tools/`.

    The modules are not imported, so that `--help` stays fast.
    """
    files = sorted((Path(__file__).parents[1] / "variants" / "tools").glob("[!_]*.py"))
    return [file.stem.replace("_", "-") for file in files]


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class ExportSettings:
    """The extra settings of a check that `ortcheck.torch.export` starts.

    In such a check, expected outputs must have exactly the model's output shapes, and a different ONNX Runtime release
    is not suggested as a fix.
    """

    margins: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The absolute error that is always accepted, by sample name and then by output name."""
    needs_evidence: bool = True
    """If False, agreement counts even on an output or a graph region that no sample exercised.

    `export` uses this to learn why a file is `unchecked`. It never returns the report of such a check.
    """
    maybe_frozen: frozenset[str] = frozenset()
    """The outputs that may depend on the inputs in PyTorch, although no sample changed them."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """Samples that a Python caller passed instead of a path: an array, a list of arrays, or a dict of arrays."""

    value: Any

    def __str__(self) -> str:
        return "(arrays)"


Source = Path | InMemory


@dataclass(frozen=True)
class Settings:
    """The options for checking one model, named as on the command line."""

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
    target: tuple[str, ...] = ()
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

    # The remaining fields are set by ortcheck itself, and are not user options.
    export: ExportSettings | None = None
    """The extra settings from `ortcheck.torch.export`, or None for any other check."""
    disputed: frozenset[str] = frozenset()
    """The nodes whose results differed when this ONNX Runtime release was compared with another release."""
    inputs_of_expected: tuple[Source, ...] = ()
    """The inputs from `pyproject.toml`, if `expected` belongs to them and the caller gave different `inputs`."""
    concurrency: int = 1
    """How many requests share the session at once. `ortcheck tune` sets it."""
    shares_reference: bool = False
    """Whether other models in the same run are compared with the same `--reference` file."""

    def __post_init__(self) -> None:
        if self.expected and not self.inputs:
            raise UsageError("--expected needs the samples that it belongs to; add --inputs.")
        if self.target and self.provider:
            raise UsageError("--target runs the CPU provider of another machine; check --provider with --target none.")

    @property
    def needs_evidence(self) -> bool:
        """Whether a pass requires samples that exercise every output and every rewritten graph region."""
        return self.export is None or self.export.needs_evidence

    @property
    def files(self) -> list[Path]:
        """The input files and folders that the settings name."""
        data = [*self.inputs, *self.inputs_of_expected, *self.expected]
        named = [*data, self.reference, self.custom_ops, self.session, self.accept]
        return [path for path in named if isinstance(path, Path)]


def option_names() -> list[str]:
    """List the fields of `Settings` that a user can set."""
    return list(_readers(None))


def interpret(options: Mapping[str, Any], base: Path | None = None) -> dict[str, Any]:
    """Validate the user's options, and convert them into keyword arguments for `Settings`.

    An option whose value is None is skipped. `base` is the folder of the `pyproject.toml` that the options come from,
    if any, and relative paths start there. Raises `TypeError` for an unknown option and `UsageError` for a bad value.
    """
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
            if base is None:  # the option is not from pyproject.toml
                option = f"--{option}"
            raise UsageError(f"{option} cannot be {_brief_repr(value)}; {advice}") from None
    return fields


def _readers(base: Path | None) -> dict[str, Callable[[Any], Any]]:
    """Map each option name to the function that validates and converts its value."""
    return {
        "inputs": partial(_sources, base=base),
        "expected": partial(_sources, base=base),
        "reference": partial(_path, base=base),
        "shape": _shapes,
        "dim": _dims,
        "samples": partial(_whole_number, least=1, most=_MAX_SAMPLES),
        "seed": partial(_whole_number, least=0),
        "atol": partial(_number, least=0),
        "rtol": partial(_number, least=0),
        "python": partial(_interpreters, base=base),
        "ort": _releases,
        "provider": _name,
        "target": _targets,
        "custom_ops": partial(_path, base=base),
        "tool": _tools,
        "model_type": _name,
        "session": partial(_path, base=base),
        "require_fusion": _fusions,
        "accept": partial(_path, base=base),
        "strict": _switch,
        "no_fix": _switch,
        "jobs": partial(_whole_number, least=1),
        "timeout": partial(_number, least=0.001),
        "verbose": _switch,
    }


def _path(value: Any, base: Path | None) -> Path:
    if b"\0" in os.fsencode(value):
        raise UsageError("give a path without a null character.")
    return Path(base or "", os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on ~nobody


def _sources(value: Any, base: Path | None) -> tuple[Source, ...]:
    """Convert the value of `inputs` or `expected` into paths or in-memory samples."""
    if base and isinstance(value, Mapping):
        raise UsageError("give a path; numpy.savez can write the arrays to a file.")
    if isinstance(value, Mapping) or _is_array(value):
        return (InMemory(value),)
    items = _as_list(value)
    # A caller's empty list probably comes from a glob that matched nothing. In pyproject.toml it is allowed, so that a
    # model's table can clear the common setting.
    if not items and base is None:
        raise UsageError("give at least one sample, or leave it out.")
    if any(map(_is_array, items)):
        return (InMemory(items),)
    return tuple(_path(item, base) if base else _source(item) for item in items)


def _source(item: Any) -> Source:
    """Convert one item of a list into a path or an in-memory sample.

    An item that is itself a list of arrays is one sample, as `InferenceSession.run` returns it.
    """
    if isinstance(item, Mapping):
        return InMemory(item)
    if isinstance(item, list | tuple) and any(map(_is_array, item)):
        return InMemory(list(item))
    if isinstance(item, list | tuple | Real):
        raise UsageError("give a path or an array, or put lists of numbers in a dict under the tensor's name.")
    return _path(item, None)


def _is_array(value: Any) -> bool:
    """Return True for a numpy array, a PyTorch tensor or similar. A `numpy.str_` is treated as a path instead."""
    return hasattr(value, "__array__") and not isinstance(value, str)


def _interpreters(value: Any, base: Path | None) -> tuple[str, ...]:
    """Convert `python` values: a path is made absolute, and a bare command name is left to be found on PATH."""
    interpreters = []
    for item in _as_list(value):
        # Do not resolve links: a virtual environment's python is a link to an interpreter outside the environment.
        file = _path(item, base).absolute()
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


def _brief_repr(value: Any) -> str:
    """Format a value for an error message as one short line, however long or deeply nested the value is."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    brief = reprlib.Repr()
    brief.maxlevel = 2
    brief.maxstring = 80
    try:
        return " ".join(brief.repr(value).split())
    except ValueError:  # Python does not print an integer of thousands of digits
        return "so large"


def _as_list(value: Any) -> list[Any]:
    """Return the items of an iterable as a list, or wrap a single value or string in a list. Reject a mapping."""
    if isinstance(value, Mapping):
        raise UsageError("give one value, or a list.")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def _of_type(value: Any, kind: type, description: str) -> Any:
    """Return the value if it has the type `kind`, and otherwise raise `UsageError` asking for `description`."""
    if not isinstance(value, kind):
        raise UsageError(f"give {description}.")
    return value


def _whole_number(value: Any, least: int, most: int | None = None) -> int:
    """Return the value as an int, or raise `UsageError` unless it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"give a whole number of at least {least}.")
    if most and int(value) > most:
        raise UsageError(f"give at most {most:,}.")
    return int(value)


def _number(value: Any, least: float) -> float:
    """Return the value as a float, or raise `UsageError` unless it is a number from `least` to one million."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= 1e6:
        raise UsageError(f"give a number from {least} to a million.")
    return float(value)


def _shapes(value: Any) -> dict[str, tuple[int, ...]]:
    return _named_sizes(value, ":", "NAME:1x3x224x224")


def _dims(value: Any) -> dict[str, tuple[int, ...]]:
    """Convert the value of `dim` into the sizes to test for each dimension name."""
    form = "NAME=8 or NAME=8,64"
    if not isinstance(value, Mapping):
        assignments = []
        for item in _as_list(value):
            assignments += _assignments(item)
        value = assignments
    dims = _named_sizes(value, "=", form)
    if not all(dims.values()):  # a dimension needs a size, whereas a scalar's shape is empty
        raise UsageError(f"write it as {form}.")
    return dims


def _assignments(item: Any) -> list[Any]:
    """Split text such as `batch=1,2,seq=5` into `batch=1,2` and `seq=5`. Any other value is wrapped in a list."""
    return re.split(r"(?<=[\d\])])\s*,\s*(?=[^\W\d][^,=]*=)", item) if isinstance(item, str) else [item]


def _named_sizes(value: Any, separator: str, form: str) -> dict[str, tuple[int, ...]]:
    """Parse sizes by name from a mapping, or from text such as `input:0:[1,3]`.

    The name ends at the last `separator`. `form` is the example of correct syntax that an error message shows.
    """
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = []
        for item in _as_list(value):
            text = _of_type(item, str, f"text such as {form}")
            name, _, sizes = text.rpartition(separator)
            pairs.append((name, sizes))
    found = {}
    for name, sizes in pairs:
        if isinstance(sizes, str):
            if not name or not re.fullmatch(_SIZES, sizes):
                raise UsageError(f"write it as {form}.")
            sizes = [int(digits) for digits in re.findall(r"\d+", sizes)]
        found[name] = tuple(_whole_number(size, 0) for size in _as_list(sizes))
    return found


def _split_at_commas(value: Any, description: str) -> list[str]:
    """Split one string, or each of several strings, at commas, and return all the parts."""
    parts = []
    for item in _as_list(value):
        text = _of_type(item, str, description)
        parts += [part.strip() for part in text.split(",")]
    return parts


def _releases(value: Any) -> tuple[str, ...]:
    """Convert the value of `ort` into ONNX Runtime releases and ranges of releases, validating their syntax."""
    releases = _split_at_commas(value, 'releases as text, such as "1.20"')
    for release in releases:
        if not re.fullmatch(rf"{_RELEASE}(\.\.{_RELEASE})?", release):
            raise UsageError("give releases from 1.2 on, as in 1.17.3,1.23,latest or 1.17..latest.")
    return tuple(releases)


def _fusions(value: Any) -> tuple[str, ...]:
    """Convert the value of `require_fusion` into distinct fusion names.

    The names are validated later, once the model is loaded, so that the error can list the patterns that it contains.
    """
    return tuple(dict.fromkeys(_split_at_commas(value, "a name, such as LayerNorm")))


def _tools(value: Any) -> tuple[str, ...]:
    """Convert the value of `tool` into distinct tool names, or raise `UsageError` for an unknown name."""
    names = tuple(dict.fromkeys(_split_at_commas(value, "a name")))
    known = [*tool_names(), "none"]
    for name in names:
        if name not in known:
            raise UsageError(suggest(name, known))
    if "none" in names and len(names) > 1:
        raise UsageError("'none' cannot be combined with another tool.")
    return names


def _targets(value: Any) -> tuple[str, ...]:
    """Convert the value of `target` into distinct names, or raise `UsageError` for an unknown name."""
    names = tuple(dict.fromkeys(_split_at_commas(value, "a name")))
    if names == ("none",):  # overrides the project's setting
        return ()
    for name in names:
        if name not in TARGETS:
            raise UsageError(f"choose from {', '.join(TARGETS)}.")
    return names
