"""Keeps warm worker processes, and hands each request to an idle one."""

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

Message = dict[str, Any]  # not the worker's: importing that would hold up its start for our own numpy
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_GRACE_SECONDS = 0.5  # for a worker to end by itself, before it is killed
_WARM_TRIAL_WORKERS = 2


class _Worker:
    """One worker process, which answers one request at a time over its standard input and output."""

    def __init__(self, command: Sequence[str]) -> None:
        # Threads of a BLAS would only slow the start, and make a fork unsafe.
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        # Huge pages: a trial touches most of its memory just once, and the faults can take a third of its time.
        environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is for ortcheck, which then closes the pipe
        )

    @cached_property
    def greeting(self) -> Message:
        """The worker's first message, which says what it has or why it cannot work. The first use waits for it."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b'{"'):  # a site's start-up hooks may print before the worker does
                greeting = dict(json.loads(line))
                if "version" in greeting:
                    logger.debug("worker %d has onnxruntime %s", self._process.pid, greeting["version"])
                return greeting
        return {"failure": "crash", "message": "it did not start"}

    def ask(self, request: Message) -> list[Message]:
        assert self._process.stdin and self._process.stdout
        try:
            if "failure" not in self.greeting:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                return list(json.loads(self._process.stdout.readline()))
        except (OSError, ValueError):
            pass
        raise UncheckedError("a worker process was stopped from outside, perhaps for lack of memory; try --jobs 1.")

    def stop(self) -> None:
        """Close the pipe, at which the worker ends its children and itself."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Pool:
    """At most `size` processes of one worker script under one interpreter.

    `warm` of them start at once, and the others when a request finds none idle.
    """

    def __init__(self, python: str, script: str, *arguments: str, size: int, warm: int = 1) -> None:
        self.python = python
        self.size = size
        self._command = [python, str(Path(__file__).with_name(script)), START_METHOD, *arguments]
        self._all = [_Worker(self._command) for _ in range(min(size, warm))]
        self._idle = deque(self._all)
        self._free_slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._closed = False

    @property
    def greeting(self) -> Message:
        """The first worker's greeting, which stands for all."""
        with self._lock:
            return self._all[0].greeting

    def ask(self, request: Message) -> list[Message]:
        """Send a request to a worker and wait for its events. Many threads may ask at once."""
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
                return self._idle.popleft()  # the one idle for longest has its next child ready
            worker = _Worker(self._command)
            self._all.append(worker)
            return worker

    def close(self) -> None:
        """End the workers, and refuse any later request."""
        with self._lock:
            self._closed = True
        for worker in self._all:
            worker.stop()


def trial_pool(python: str | None, size: int) -> Pool:
    """Start the workers that run trials, under the given interpreter or else our own."""
    try:
        return Pool(python or sys.executable, "worker.py", size=size, warm=_WARM_TRIAL_WORKERS)
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}; give --python a Python interpreter.") from None
