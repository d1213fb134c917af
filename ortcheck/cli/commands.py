"""The commands. Each imports what it needs, so that `--help` is quick."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from ortcheck.cli import options, progress
from ortcheck.config.settings import Settings, interpret
from ortcheck.report.render import terminal
from ortcheck.tuning_results import Goal

app = click.Group(context_settings={"help_option_names": ["-h", "--help"]})


def _version(context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from ortcheck.runtime.pool import trial_pool

        with contextlib.closing(trial_pool(None, 1)) as pool:
            print(f"ortcheck {version('ortcheck')}, onnxruntime {pool.greeting.get('version', 'not found')}")
        context.exit()


@app.command(epilog="Exit status: 0 pass, 1 fault or broken, 2 bad usage, 3 unchecked.")
@click.argument("models", metavar="MODEL...", type=Path, nargs=-1, required=True)
@options.taking(options.ALL)
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_version, help="Show the versions."
)
def check(models: tuple[Path, ...], json: bool | None, scheduler: str | None, **given: Any) -> int:
    """Find the ONNX Runtime optimization that breaks a model, and write a model that works. MODEL may be a folder of
    models. The word `check` is optional.

    \b
    Other commands, each with its own --help:
      ortcheck tune MODEL    find the fastest correct session options
      ortcheck optimizers    list the optimizers of a runtime, by level
      ortcheck view PATH     open a result or a model in Netron
    """
    with progress.shown() as show:
        from ortcheck.batch import run

        to = run.Destinations(given.pop("out"), given.pop("junit"), given.pop("markdown"))
        finished = run.check(models, given, to, scheduler, show)
    report = finished.report
    if json:
        sys.stdout.write(report.to_json())
    else:
        terminal.show(terminal.lines(report, finished.folder))
    return report.exit_status


@app.command()
@click.argument("model", type=Path)
@click.option("--goal", type=click.Choice([goal.value for goal in Goal]), help="What to optimize (default latency).")
@click.option(
    "--concurrency", metavar="N", type=click.IntRange(1, 256), help="Requests that share the session at once."
)
@options.taking("inputs shape dim samples seed atol rtol python ort provider custom-ops out json timeout verbose")
def tune(model: Path, out: Path | None, json: bool | None, **given: Any) -> int:
    """Find the best session options that give correct results, and write them to session.json.

    All of --inputs are timed, or else one generated sample. Lossy switches are chosen only within --atol or --rtol.
    """
    with progress.shown() as show:
        from ortcheck.batch import tuning

        tuned, folder = tuning.tune(model, given, out, show)
    if json:
        sys.stdout.write(tuned.to_json())
    else:
        terminal.show(terminal.tuning(tuned, folder))
    return 0


@app.command()
@options.taking("python ort")
def optimizers(**given: Any) -> None:
    """List the optimizer names of a runtime by level, as `disabled_optimizers` takes them."""
    from ortcheck.batch import jobs
    from ortcheck.variants.optimizers import by_level

    settings = Settings(**interpret(given | {"jobs": 1}))
    for target in jobs.targets(settings):
        with jobs.opened(target, settings) as runtime:
            names = by_level(runtime)
            if names:
                print(f"onnxruntime {runtime.version}")
            else:
                print(f"onnxruntime {runtime.version} cannot disable optimizers; that needs 1.8 or later.")
        for level, steps in names.items():
            print(f"\n{level}", *steps, sep="\n  ")


@app.command()
@click.argument("path", type=Path)
def view(path: Path) -> None:
    """Open a model in Netron, served on this machine only. PATH is a model, a finding, or a results folder. Faulty
    nodes and inserted no-ops have `ortcheck` in their names.
    """
    import time
    import webbrowser

    from ortcheck.report.view import serving

    with serving(path) as shown, contextlib.suppress(KeyboardInterrupt):
        terminal.show(terminal.viewing(shown.model, shown.url, shown.marked))
        sys.stdout.flush()
        if sys.stdout.isatty():
            webbrowser.open(shown.url)
        while True:
            time.sleep(1)
