"""The main loop of a worker process, whatever its job. Like `worker.py`, this runs on Python 3.8.

Requests and replies are lines of JSON on standard input and output. The worker first writes a greeting, and then
answers each request with the list of events that its job gave. The worker itself only supervises: each job runs in a
child of its own, because ONNX Runtime can crash, hang, print and spoil its heap.

An event that reports trouble has a `message`, and one of these as its `failure`:

    error      the job raised an exception
    crash      the child died
    hang       the child gave no event within the request's `timeout`
    killed     the system killed the child, most likely for its memory
    disk       the disk is full
    unchecked  this runtime cannot be asked that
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
"""A greeting, a request or an event."""
RequestHandler = Callable[[Message], Iterator[Message]]
"""Takes a request, and yields its events."""

STDIN = 0
STDOUT = 1
STDERR = 2
LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_PR_SET_PDEATHSIG = 1  # of Linux's prctl: the signal that a process gets when its parent dies
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def serve(job: RequestHandler, describe: Callable[[], Message]) -> None:
    """Answer requests until the pipe closes. `describe` imports what the job needs, and gives the greeting."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)  # it would discard the session options
    _forbid_core_dumps()

    # Replies get a descriptor of their own, so that nothing that a library prints is taken for one.
    replies = os.fdopen(os.dup(STDOUT), "w")
    os.dup2(STDERR, STDOUT)
    requests: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=_listen, args=(os.dup(STDIN), requests), daemon=True).start()
    # No child may inherit that pipe: on Windows, starting Python waits for the read that is pending on it.
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), STDIN)

    try:
        greeting = describe()
    except Exception as error:
        greeting = {**failure(error), "module": getattr(error, "name", None)}
    print(json.dumps(greeting), file=replies, flush=True)

    while True:
        # Nobody waits for a child to start or to end: together those take as long as a small trial.
        with in_new_child(job) as run_job:
            request = requests.get()
            events = list(run_job(request))
            print(json.dumps(events), file=replies, flush=True)


def failure(error: BaseException) -> Message:
    """The event that reports an exception."""
    name = type(error).__name__
    is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL  # then the model is not at fault
    cause = "disk" if is_disk_full else "error"
    return {"failure": cause, "message": str(error) or name, "exception": name}


def start_method() -> str:
    """How children start, `fork` or `spawn`. It is the first argument of every worker script."""
    return sys.argv[1]


@contextlib.contextmanager
def in_new_child(job: RequestHandler) -> Iterator[RequestHandler]:
    """Start a child now, and give a function that runs the job in it, once. The child ends with the block."""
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
    """Wait for one request, and send its events and then None. What the job prints goes to the request's log."""
    if sys.platform == "linux":
        LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor_pid:  # it died before that call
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
    """The job's events; a crash, or silence beyond the time limit, is the last."""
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
    died_of_signal = exit_code < 0
    cause = signal.Signals(-exit_code).name if died_of_signal else f"exit status {exit_code}"
    kind = "killed" if cause == "SIGKILL" else "crash"
    return {"failure": kind, "message": f"the process died with {cause}"}


def _listen(descriptor: int, requests: queue.Queue[Message]) -> None:
    """Queue the requests. The pipe closes however ortcheck ends, and then so does everything here."""
    try:
        for line in os.fdopen(descriptor, "rb"):
            requests.put(json.loads(line))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


def _forbid_core_dumps() -> None:
    """A search may crash hundreds of children."""
    with contextlib.suppress(ImportError):  # Windows has no such module
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
