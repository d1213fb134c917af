"""The options, each declared once for all commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ortcheck.config.settings import tool_names

Command = TypeVar("Command", bound=Callable[..., Any])


def _value(metavar: str, kind: type, text: str, *, repeats: bool = False) -> dict[str, Any]:
    return {"metavar": metavar, "type": kind, "help": text, "multiple": repeats}


def _flag(text: str) -> dict[str, Any]:
    return {"is_flag": True, "default": None, "help": text}


_OPTIONS = {
    "inputs": _value("PATH", Path, "Your samples: arrays, images or lines of text.", repeats=True),
    "expected": _value("PATH", Path, "The source framework's outputs for --inputs.", repeats=True),
    "reference": _value("MODEL", Path, "The file that this one was converted from."),
    "shape": _value("NAME:DIMS", str, "An input's shape, as x:1x3x224x224.", repeats=True),
    "dim": _value("NAME=N[,N]", str, "Sizes for a named dimension.", repeats=True),
    "samples": _value("N", int, "How many ordinary samples to generate."),
    "seed": _value("N", int, "Seed of the generated samples."),
    "atol": _value("X", float, "Accept this absolute error at the outputs."),
    "rtol": _value("X", float, "Accept this relative error at the outputs."),
    "python": _value("PATH", str, "Test this interpreter's ONNX Runtime.", repeats=True),
    "ort": _value("V[,V]|A..B", str, "Install and test these releases.", repeats=True),
    "provider": _value("NAME[:K=V]", str, "Execution provider (default CPU)."),
    "target": _value("NAME", str, "Also check on web, arm64 or x86-avx2.", repeats=True),
    "custom-ops": _value("LIBRARY", Path, "A library of custom operators."),
    "tool": _value("NAME", str, f"{', '.join(tool_names())} or none.", repeats=True),
    "model-type": _value("T", str, "The transformer optimizer's model type."),
    "session": _value("FILE", Path, "Check exactly the options of this session.json."),
    "require-fusion": _value("NAME", str, "Fail unless this pattern is fused everywhere.", repeats=True),
    "accept": _value("REPORT", Path, "Ignore the errors listed in this report.json."),
    "strict": _flag("Warnings become errors."),
    "no-fix": _flag("Find the cause, but write no fix."),
    "out": _value("DIR", Path, "Write the results here, also on a pass."),
    "json": _flag("Print the report as JSON."),
    "junit": _value("FILE", Path, "Write JUnit XML, for CI."),
    "markdown": _value("FILE", Path, "Write Markdown, for a pull request."),
    "jobs": _value("N", int, "How many sessions run at once."),
    "timeout": _value("S", float, "Seconds for one load or run (default 120)."),
    "scheduler": _value("ADDRESS", str, "Run the jobs on this Dask cluster."),
    "verbose": _flag("Log each step and model run to standard error."),
}
ALL = " ".join(_OPTIONS)


def taking(names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the named options, separated by spaces, to a Click command.

    An option that is not given arrives as None, so that `pyproject.toml` can supply it.
    """

    def decorate(command: Command) -> Command:
        for name in reversed(names.split()):
            command = click.option(f"--{name}", **_OPTIONS[name], callback=_as_given)(command)
        return command

    return decorate


def _as_given(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
    if isinstance(value, tuple):  # a repeatable option, which Click makes empty if it is not given
        return list(value) or None
    return value
