"""The command line: parse the arguments, run a command, and turn errors into exit statuses."""

import atexit
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import click

from ortcheck.cli import streams
from ortcheck.cli.commands import app
from ortcheck.errors import UncheckedError, UsageError, suggest
from ortcheck.report.render.words import printable


def main() -> None:
    """Run the `ortcheck` program, and end the process with its exit status."""
    # Garbage collection during imports, and threads for an unused BLAS, would cost a fifth of a small check's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # SIGTERM raises SystemExit, so that the workers and the scratch folder are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with streams.guarded():
            _run()
    except SystemExit as stop:
        if stop.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            # All is cleaned up by now, and Python would wait for a thread that still generates or compares samples.
            os._exit(int(stop.code))
        raise


def _run() -> None:
    """Run the command, and report each kind of error with one line and its exit status."""
    try:
        sys.exit(app(_with_data_options(_with_command(sys.argv[1:])), prog_name="ortcheck", standalone_mode=False))
    except (KeyboardInterrupt, click.Abort):
        sys.exit(130)
    except UncheckedError as error:
        print(f"ortcheck: unchecked: {printable(str(error))}", file=sys.stderr)
        sys.exit(3)
    except MemoryError:
        print("ortcheck: unchecked: ortcheck ran out of memory; give fewer or smaller samples.", file=sys.stderr)
        sys.exit(3)
    except UsageError as error:
        message = str(error)
    except click.ClickException as error:
        message = f"{error.format_message().rstrip('.')}; see ortcheck --help."
    except Exception:
        # Python's own exit status would read as a fault in the model.
        traceback.print_exc()
        print("ortcheck: this is a bug in ortcheck, and the model is unchecked; please report it.", file=sys.stderr)
        sys.exit(3)
    print(f"ortcheck: {printable(message)}", file=sys.stderr)
    sys.exit(2)


def _with_command(words: list[str]) -> list[str]:
    """Insert the default command `check`, unless the first argument names a command.

    A first argument without `.` or `/` is taken for a command, so that a typo gets a suggestion.
    """
    if not words or words[0] in ("-h", "--help"):
        return ["check", "--help"]
    first = words[0]
    if first in app.commands:
        return words
    is_path = any(mark in first for mark in "./\\")
    if not is_path and not first.startswith("-"):
        hint = suggest(first, app.commands)
        raise UsageError(f"no command {first!r}; {hint} For a file or folder, write ./{first}")
    return ["check", *words]


def _with_data_options(words: list[str]) -> list[str]:
    """Repeat `--inputs` or `--expected` before each further data file that follows the option.

    A shell expands `--inputs *.npz` to `--inputs a.npz b.npz`, and Click would take `b.npz` for a model.
    """
    has_model_first = len(words) > 1 and not words[1].startswith("-")
    result: list[str] = []
    for word in words:
        option, previous = result[-2:] if len(result) > 1 else ("", "")
        if option in ("--inputs", "--expected") and _is_more_data(word, previous, may_be_model=not has_model_first):
            result.append(option)
        result.append(word)
    return result


def _is_more_data(word: str, previous: str, *, may_be_model: bool) -> bool:
    """Return True if an argument that follows the data file `previous` is another data file, not a model."""
    path, before = Path(word), Path(previous)
    suffix = path.suffix.lower()
    if word.startswith("-"):
        return False
    if suffix in (".npz", ".npy") or path.name.startswith("test_data_set_"):
        return True
    if may_be_model:  # each of the forms below may also name a model
        return False
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return not any(path.rglob("*.[oO][nN][nN][xX]"))
    return suffix == ".json" or suffix == before.suffix.lower() == ".pb"
