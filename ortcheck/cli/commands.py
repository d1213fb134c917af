"""The commands. Each imports what it needs, so that `--help` is quick."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from ortcheck.cli import options as o
from ortcheck.render import terminal
from ortcheck.render.words import printable
from ortcheck.settings import Settings, interpret

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from ortcheck.runtime.pool import trial_pool

        with contextlib.closing(trial_pool(None, 1)) as pool:
            print(f"ortcheck {version('ortcheck')}, onnxruntime {pool.greeting.get('version', 'not found')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the versions.")]


@app.command("check", epilog="Exit status: 0 pass, 1 fault or broken, 2 bad usage, 3 unchecked.")
def check(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Models, or folders of them.")],
    inputs: o.Inputs = None,
    expected: o.Expected = None,
    shape: o.Shape = None,
    dim: o.Dim = None,
    samples: o.Samples = None,
    seed: o.Seed = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    python: o.Python = None,
    ort: o.Ort = None,
    provider: o.Provider = None,
    custom_ops: o.CustomOps = None,
    tool: o.Tool = None,
    model_type: o.ModelType = None,
    session: o.Session = None,
    strict: o.Strict = None,
    no_fix: o.NoFix = None,
    out: o.Out = None,
    json: o.Json = False,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    jobs: o.Jobs = None,
    timeout: o.Timeout = None,
    scheduler: o.Scheduler = None,
    version: Version = False,
) -> int:
    """Find the ONNX Runtime optimization that breaks a model, and write a model that works. The word `check` is
    optional.

    \b
    Other commands, each with its own --help:
      ortcheck tune MODEL    the fastest session options that are still right
      ortcheck optimizers    the optimizer names of a runtime, by level
      ortcheck view PATH     open a result or a model in Netron
    """
    others = ("models", "out", "json", "junit", "markdown", "scheduler", "version")
    given = {name: value for name, value in locals().items() if name not in (*others, "others")}
    with _progress() as progress:
        from ortcheck.gate import run

        report, folder = run.check(models, given, run.Destinations(out, junit, markdown), scheduler, progress)
    if json:
        sys.stdout.write(report.to_json())
    else:
        terminal.show(terminal.lines(report, folder))
    return report.exit_status


@app.command("tune")
def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    inputs: o.Inputs = None,
    shape: o.Shape = None,
    dim: o.Dim = None,
    samples: o.Samples = None,
    seed: o.Seed = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    python: o.Python = None,
    ort: o.Ort = None,
    provider: o.Provider = None,
    custom_ops: o.CustomOps = None,
    out: o.Out = None,
    json: o.Json = False,
    timeout: o.Timeout = None,
) -> int:
    """Find the fastest session options that are still right, and write them to session.json.

    The first sample is the one that is timed. Lossy switches are chosen only within --atol or --rtol.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "out", "json")}
    with _progress() as progress:
        from ortcheck.gate import tuning

        tuned, folder = tuning.tune(model, given, out, progress)
    if json:
        sys.stdout.write(tuned.to_json())
    else:
        terminal.show(terminal.tuning(tuned, folder))
    return 0


@app.command("optimizers")
def optimizers(python: o.Python = None, ort: o.Ort = None) -> None:
    """List the optimizer names of a runtime by level, as `disabled_optimizers` takes them."""
    from ortcheck.gate import jobs
    from ortcheck.optimizers.levels import names_by_level

    settings = Settings(**interpret({"python": python, "ort": ort, "jobs": 1}))
    for target in jobs.targets(settings):
        with jobs.opened(target, settings) as runtime:
            names = names_by_level(runtime)
            print(f"onnxruntime {runtime.version}" + " cannot switch optimizers off; 1.8 can." * (not names))
        for level, steps in names.items():
            print(f"\n{level}", *steps, sep="\n  ")


@app.command("view")
def view(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A model, a finding, or a results folder.")],
) -> None:
    """Open a model in Netron, served on this machine only. Guilty nodes and fences have `ortcheck` in their names.

    Netron's page contacts its maker's analytics and location services.
    """
    import time
    import webbrowser

    from ortcheck.output.view import serving

    with serving(path) as shown, contextlib.suppress(KeyboardInterrupt):
        terminal.show(terminal.viewing(shown.model, shown.url, shown.marked))
        sys.stdout.flush()
        if sys.stdout.isatty():
            webbrowser.open(shown.url)
        while True:
            time.sleep(1)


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
