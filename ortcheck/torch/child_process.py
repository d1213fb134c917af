"""Runs a function in a child process.

Only a process can be stopped in the middle of an exporter's C++ pass, and whatever the model or the exporter does to
torch, the weights or the random generators ends with it.
"""

import contextlib
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ortcheck.errors import UsageError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# What a spawned child runs. Its file holds two pickles: our import path, and then the work.
_RESUME = "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(file); pickle.load(file)()"


class StoppedError(Exception):
    """The child gave no answer. The message completes a sentence about it."""


def can_fork() -> bool:
    """Forking takes any module as it is, and at once; but CUDA and the libraries of other systems do not survive it."""
    return sys.platform == "linux" and not torch.cuda.is_initialized()


def run(function: Callable[[], T], timeout: float) -> T:
    """The function's result. Its `UsageError` is raised here too; any other end of the child is a `StoppedError`."""
    with tempfile.TemporaryDirectory(prefix="ortcheck-", ignore_cleanup_errors=True) as folder:
        answer = Path(folder) / "answer"
        work = partial(_work, function, answer)
        if can_fork():
            status = _fork(work, timeout)
        else:
            logger.debug("cannot fork here, so the module goes to a new interpreter")
            status = _spawn(work, timeout, Path(folder) / "work")
        if status is None:
            raise StoppedError(f"did not finish in {timeout:g} s")
        if status or not answer.exists():
            raise StoppedError(f"crashed with exit status {status}")
        result: T | UsageError = pickle.loads(answer.read_bytes())
    if isinstance(result, UsageError):
        raise result
    return result


def _work(function: Callable[[], Any], answer: Path) -> None:
    """In the child: call the function in silence, and write what came of it to `answer`."""
    torch.set_num_threads(1)  # a fork has none of its parent's OpenMP threads, and would wait for them for ever
    warnings.simplefilter("ignore")
    logging.disable()
    # Exporters print whole graphs when they fail, some from C++.
    with Path(os.devnull).open("w", encoding="utf-8") as silence:
        os.dup2(silence.fileno(), 1)
        os.dup2(silence.fileno(), 2)
        with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
            try:
                result = function()
            except UsageError as error:
                result = error
    answer.write_bytes(pickle.dumps(result))


def _fork(work: Callable[[], None], timeout: float) -> int | None:
    """The child's exit status, or None if it ran out of time."""
    child = multiprocessing.get_context("fork").Process(target=work)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about those same threads
        child.start()
    try:
        child.join(timeout)
        return child.exitcode
    finally:
        child.kill()
        child.join()


def _spawn(work: Callable[[], None], timeout: float, file: Path) -> int | None:
    """Not through multiprocessing, which would run the user's script again and cannot send a lambda."""
    import cloudpickle

    try:
        file.write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps(work))
    except (pickle.PickleError, TypeError, RuntimeError) as error:
        raise UsageError(f"the module cannot be sent to another process ({error}); remove that part of it.") from None
    try:
        return subprocess.run([sys.executable, "-c", _RESUME, file], timeout=timeout, check=False).returncode
    except subprocess.TimeoutExpired:
        return None
