"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ortcheck.render.words import printable
from ortcheck.settings import TOOLS, Settings, parse_dims, parse_shapes

if TYPE_CHECKING:
    from ortcheck.runtime.runner import Runtime

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Python = Annotated[str | None, Option(metavar="PATH", help="Test the ONNX Runtime of this interpreter.")]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        with _runtime(None) as runtime:
            print(f"ortcheck {version('ortcheck')}, onnxruntime {runtime.version}")
        raise typer.Exit


@app.command("check", epilog="Exit status: 0 pass, 1 fault or broken, 2 bad usage, 3 unchecked.")
def check(
    model: Annotated[Path, Argument(metavar="MODEL", show_default=False)],
    inputs: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Your samples, in place of invented ones.")
    ] = None,
    expected: Annotated[list[Path] | None, Option(metavar="PATH", help="The source framework's outputs.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="NAME:DIMS", help="An input's shape: x:1x3x224x224.")] = None,
    dim: Annotated[list[str] | None, Option(metavar="NAME=N[,N]", help="Sizes for a named dimension.")] = None,
    samples: Annotated[int | None, Option(metavar="N", help="How many ordinary samples to invent.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of the invented samples.")] = 0,
    atol: Annotated[float | None, Option(metavar="X", help="Accept this absolute error at outputs.")] = None,
    rtol: Annotated[float | None, Option(metavar="X", help="Accept this relative error at outputs.")] = None,
    python: Python = None,
    tool: Annotated[list[str] | None, Option(metavar="NAME", help=f"An offline optimizer: {', '.join(TOOLS)}.")] = None,
    model_type: Annotated[str | None, Option(metavar="T", help="The transformer optimizer's model type.")] = None,
    strict: Annotated[bool, Option("--strict", help="Warnings become errors.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Always write results, and here.")] = None,
    no_fix: Annotated[bool, Option("--no-fix", help="Stop after blame.")] = False,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    jobs: Annotated[int | None, Option(metavar="N", help="How many trials run at once.")] = None,
    timeout: Annotated[float, Option(metavar="S", help="Seconds for one load or run.")] = 120,
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the versions.")] = False,
) -> int:
    """Find the ONNX Runtime optimization that breaks MODEL, and write a model that works. The word `check` is optional.

    \b
    Other commands, each with its own --help:
      ortcheck optimizers    the optimizer names of a runtime, by level
    """
    settings = Settings(
        inputs=tuple(inputs or ()),
        expected=tuple(expected or ()),
        shape=parse_shapes(shape or ()),
        dim=parse_dims(dim or ()),
        samples=samples,
        seed=seed,
        atol=atol,
        rtol=rtol,
        tool=tuple(tool or ()),
        model_type=model_type,
        strict=strict,
        fix=not no_fix,
        jobs=Settings().jobs if jobs is None else jobs,
        timeout=timeout,
    )
    with _progress() as progress:
        from ortcheck import gate

        report, folder = gate.run(model, python, settings, out, progress)
    if json:
        sys.stdout.write(report.to_json())
    else:
        from ortcheck.render import terminal

        terminal.show(report, folder)
    return report.exit_status


@app.command("optimizers")
def optimizers(python: Python = None) -> None:
    """List the optimizer names of a runtime by level, as `disabled_optimizers` takes them."""
    from ortcheck.optimizers.levels import names_by_level

    with _runtime(python) as runtime:
        names = names_by_level(runtime)
        print(
            f"onnxruntime {runtime.version}" + " cannot switch optimizers off; 1.8 is the first that can." * (not names)
        )
    for level, steps in names.items():
        print(f"\n{level}", *steps, sep="\n  ")


@contextlib.contextmanager
def _runtime(python: str | None) -> Iterator["Runtime"]:
    from ortcheck.runtime.runner import Runtime

    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Runtime(python, Path(scratch))) as runtime:
        yield runtime


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Only on a terminal: logs and pipes get the result alone."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as status:
        yield lambda text: status.update(Text(printable(text)))
