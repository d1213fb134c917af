"""Keep a pool of running worker processes, and send each request to an idle worker.

Requests and replies are lines of JSON. `docs/internals/worker-protocol.md` describes them.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ortcheck.errors import UncheckedError, UsageError

logger = logging.getLogger(__name__)

# Not imported from the worker modules: importing numpy in this process first would delay the workers' start.
Message = dict[str, Any]
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_GRACE_SECONDS = 0.5  # how long a worker gets to exit by itself before it is killed
_WARM_TRIAL_WORKERS = 2  # started up front, so that a baseline and a candidate can run in parallel


class _Worker:
    """One worker process, which answers one request at a time over its standard input and output."""

    def __init__(self, command: Sequence[str]) -> None:
        # BLAS threads would slow down the start and make forking unsafe.
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        # Use huge pages: a trial touches most of its memory only once, so page faults can take a third of its time.
        # A "plain" worker does without, so that its times and sizes are those of a user's own process.
        if command[-1] != "plain":
            environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C must reach only ortcheck, which then closes the pipe
        )

    @cached_property
    def greeting(self) -> Message:
        """The worker's first message: its capabilities, or why it cannot work. The first access waits for it."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b'{"'):  # start-up hooks such as sitecustomize may print first
                greeting = dict(json.loads(line))
                if "version" in greeting:
                    logger.debug("worker %d has onnxruntime %s", self._process.pid, greeting["version"])
                return greeting
        return {"failure": "crash", "message": "it did not start"}

    def ask(self, request: Message) -> list[Message]:
        """Send a request and return the events of the reply. Raise `UncheckedError` if the worker is not working."""
        assert self._process.stdin and self._process.stdout
        try:
            if "failure" not in self.greeting:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                return list(json.loads(self._process.stdout.readline()))
        except (OSError, ValueError):
            pass
        raise UncheckedError("a worker process was killed, perhaps for lack of memory; try --jobs 1.")

    def stop(self) -> None:
        """Close the worker's input pipe so that it exits with its children, and kill it if it does not exit."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Pool:
    """Up to `size` worker processes that run the same script under the same Python interpreter.

    `warm` workers start immediately. Another starts whenever a request finds no idle worker. `emulator` is a
    command, such as qemu, that runs the interpreter.
    """

    def __init__(
        self, python: str, script: str, *arguments: str, size: int, warm: int = 1, emulator: Sequence[object] = ()
    ) -> None:
        self.python = python
        self.size = size
        self._command = [*map(str, emulator), python, str(Path(__file__).with_name(script)), START_METHOD, *arguments]
        self._all = [_Worker(self._command) for _ in range(min(size, warm))]
        self._idle = deque(self._all)
        self._free_slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._closed = False

    def with_arguments(self, *arguments: str, size: int) -> "Pool":
        """Return a pool whose workers start like these, but with further arguments and only when they are needed."""
        pool = Pool(self.python, "worker.py", size=size, warm=0)
        pool._command = [*self._command, *arguments]
        return pool

    @property
    def greeting(self) -> Message:
        """The first worker's start-up message, which is the same for every worker in the pool."""
        with self._lock:
            return self._all[0].greeting

    def ask(self, request: Message) -> list[Message]:
        """Send a request to an idle worker and return the events of its reply. This is thread-safe."""
        with self._free_slots:
            worker = self._take_worker()
            events = worker.ask(request)
            self._idle.append(worker)
            return events

    def _take_worker(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise UncheckedError("the check was stopped.")
            if self._idle:
                return self._idle.popleft()  # the longest-idle worker has had time to start its next child
            worker = _Worker(self._command)
            self._all.append(worker)
            return worker

    def close(self) -> None:
        """Stop all workers and reject any later request."""
        with self._lock:
            self._closed = True
        for worker in self._all:
            worker.stop()


def trial_pool(python: str | None, size: int) -> Pool:
    """Start a pool of trial workers under the interpreter `python`, or under the current one if that is None."""
    try:
        return Pool(python or sys.executable, "worker.py", size=size, warm=_WARM_TRIAL_WORKERS)
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}; pass a Python interpreter to --python.") from None
