"""Provide the request loop that every worker script uses. This must run on Python 3.8.

The worker itself only supervises. Each job runs in a new child process, because ONNX Runtime can crash, hang, print,
and corrupt its heap. `docs/internals/worker-protocol.md` describes the messages.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import multiprocessing
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Dict, Iterator

Message = Dict[str, Any]
"""One JSON object of the protocol: a start-up message, a request or an event."""
RequestHandler = Callable[[Message], Iterator[Message]]
"""A function that takes a request and yields the events of the reply."""

STDIN = 0
STDOUT = 1
STDERR = 2
LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_PR_SET_PDEATHSIG = 1  # Linux prctl option: the signal that a process receives when its parent dies
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def serve(job: RequestHandler, describe: Callable[[], Message]) -> None:
    """Answer requests with `job` until standard input closes.

    `describe` runs once at start-up. It imports what the job needs and returns the start-up message.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)  # this variable would override the session options
    _forbid_core_dumps()

    # Replies use their own file descriptor, so that a library's output is never mistaken for a reply.
    replies = os.fdopen(os.dup(STDOUT), "w")
    os.dup2(STDERR, STDOUT)
    requests: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=_listen, args=(os.dup(STDIN), requests), daemon=True).start()
    # Children must not inherit the request pipe: on Windows, Python's start-up blocks while a read is pending on it.
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), STDIN)

    try:
        greeting = describe()
    except Exception as error:
        greeting = {**failure(error), "module": getattr(error, "name", None)}
    print(json.dumps(greeting), file=replies, flush=True)

    while True:
        # Start the child before the request arrives, and stop it after replying, so that the client waits for neither.
        # Together they take as long as a small trial.
        with in_new_child(job) as run_job:
            request = requests.get()
            events = list(run_job(request))
            print(json.dumps(events), file=replies, flush=True)


def failure(error: BaseException) -> Message:
    """Build the failure event that reports an exception."""
    name = type(error).__name__
    is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL  # then the model is not at fault
    cause = "disk" if is_disk_full else "error"
    return {"failure": cause, "message": str(error) or name, "exception": name}


def start_method() -> str:
    """Return how child processes start, `fork` or `spawn`, from the worker script's first argument."""
    return sys.argv[1]


@contextlib.contextmanager
def in_new_child(job: RequestHandler) -> Iterator[RequestHandler]:
    """Start a child process, and yield a function that runs `job` in that child for a single request.

    The child is killed when the `with` block ends.
    """
    context: Any = multiprocessing.get_context(start_method())
    our_end, childs_end = context.Pipe()
    child = context.Process(target=_child_main, args=(job, childs_end, os.getpid()))
    child.start()
    childs_end.close()
    try:
        yield functools.partial(_supervise, child, our_end)
    finally:
        child.kill()
        child.join()
        our_end.close()


def _child_main(job: RequestHandler, pipe: Any, supervisor_pid: int) -> None:
    """Wait for one request, run the job, and send its events followed by None.

    Anything that the job prints goes to the request's log file.
    """
    if sys.platform == "linux":
        LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor_pid:  # the supervisor died before the prctl call
            os._exit(1)
    request = pipe.recv()
    try:
        log = os.open(request["scratch"] + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, STDOUT)
        os.dup2(log, STDERR)
        for event in job(request):
            pipe.send(event)
    except Exception as error:
        pipe.send(failure(error))
    pipe.send(None)
    os._exit(0)


def _supervise(child: Any, pipe: Any, request: Message) -> Iterator[Message]:
    """Send a request to the child and yield its events, ending with a failure event if it dies or times out."""
    timeout = request["timeout"]
    try:
        pipe.send(request)
        while pipe.poll(timeout):
            event = pipe.recv()
            if event is None:
                return
            yield event
        yield {"failure": "hang", "message": f"no answer within {timeout:g} s", "waited": timeout}
    except (EOFError, OSError):
        child.join()
        yield _death_event(child.exitcode)


def _death_event(exit_code: int) -> Message:
    """Build the failure event for a child process that died with this exit code."""
    died_of_signal = exit_code < 0
    cause = signal.Signals(-exit_code).name if died_of_signal else f"exit status {exit_code}"
    kind = "killed" if cause == "SIGKILL" else "crash"
    return {"failure": kind, "message": f"the process died with {cause}"}


def _listen(descriptor: int, requests: queue.Queue[Message]) -> None:
    """Put incoming requests on the queue. When the pipe closes, kill all children and exit the process.

    The pipe closes however ortcheck ends, so a worker never outlives it.
    """
    try:
        for line in os.fdopen(descriptor, "rb"):
            requests.put(json.loads(line))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


def _forbid_core_dumps() -> None:
    """Disable core dumps, because isolating one crash may crash hundreds of child processes."""
    with contextlib.suppress(ImportError):  # Windows has no such module
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
