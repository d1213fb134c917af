"""Runs a function in a child process, with a time limit.

Only a separate process can be stopped in the middle of an exporter's C++ pass. A child process also keeps the model and
the exporter from changing the caller's weights, random generators or PyTorch state.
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
# The program of a spawned child. Its argument is a file with two pickles: the parent's `sys.path`, then the function.
_SPAWN_SCRIPT = (
    "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(file); pickle.load(file)()"
)


class StoppedError(Exception):
    """The error raised when the child process crashes or times out.

    The message has no subject, as in "did not finish in 3 s", so that callers can supply one.
    """


def can_fork() -> bool:
    """Return True if the child process can be forked, which is safe only on Linux and before CUDA is initialized.

    Forking is preferred, because it is fast and the module need not be pickled.
    """
    return sys.platform == "linux" and not torch.cuda.is_initialized()


def run(function: Callable[[], T], timeout: float) -> T:
    """Call `function` in a child process, and return its result.

    A `UsageError` from the function is raised again here. Any other exception, a crash, or running for longer than
    `timeout` seconds raises `StoppedError`.
    """
    with tempfile.TemporaryDirectory(prefix="ortcheck-", ignore_cleanup_errors=True) as folder:
        result_file = Path(folder) / "answer"
        work = partial(_work, function, result_file)
        if can_fork():
            status = _fork(work, timeout)
        else:
            logger.debug("cannot fork here, so the module goes to a new interpreter")
            status = _spawn(work, timeout, Path(folder) / "work")
        if status is None:
            raise StoppedError(f"did not finish in {timeout:g} s")
        if status or not result_file.exists():
            raise StoppedError(f"crashed with exit status {status}")
        result: T | UsageError = pickle.loads(result_file.read_bytes())
    if isinstance(result, UsageError):
        raise result
    return result


def _work(function: Callable[[], Any], result_file: Path) -> None:
    """Call `function` with all output suppressed, and pickle its result or its `UsageError` to `result_file`.

    This runs in the child process.
    """
    torch.set_num_threads(1)  # a forked child lacks its parent's OpenMP threads, and would wait for them forever
    # The fast path of `nn.TransformerEncoder` gives zeros at padded positions, unlike its ordinary code and any export.
    torch.backends.mha.set_fastpath_enabled(False)
    warnings.simplefilter("ignore")
    logging.disable()
    # Exporters print whole graphs when they fail, some from C++.
    with Path(os.devnull).open("w", encoding="utf-8") as devnull:
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)
        with contextlib.redirect_stdout(devnull), contextlib.redirect_stderr(devnull):
            try:
                result = function()
            except UsageError as error:
                result = error
    result_file.write_bytes(pickle.dumps(result))


def _fork(work: Callable[[], None], timeout: float) -> int | None:
    """Run `work` in a forked process, and return the exit status, or None if the process timed out."""
    child = multiprocessing.get_context("fork").Process(target=work)
    # Python warns about forking a process that has threads. `_work` avoids using PyTorch's threads in the child.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    try:
        child.join(timeout)
        return child.exitcode
    finally:
        child.kill()
        child.join()


def _spawn(work: Callable[[], None], timeout: float, file: Path) -> int | None:
    """Run `work` in a new Python interpreter, and return the exit status, or None if the process timed out.

    `work` is passed through `file` with cloudpickle. `multiprocessing` is not used, because it would run the user's
    script again and cannot pickle a lambda.
    """
    import cloudpickle

    try:
        file.write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps(work))
    except (pickle.PickleError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"the module cannot be pickled for a child process ({error}); remove the attribute that causes this."
        ) from None
    try:
        return subprocess.run([sys.executable, "-c", _SPAWN_SCRIPT, file], timeout=timeout, check=False).returncode
    except subprocess.TimeoutExpired:
        return None
