"""Lets the checks of one test process share their worker processes, which take longer to start than most tests to run.

A worker keeps nothing from one trial to the next, as each runs in a child of its own.
"""

import os
import threading

from ortcheck.runtime.pool import _Worker

_MAX_PARKED = 24
_parked = []
_lock = threading.Lock()


class Lease:
    """Stands in for a worker: one that was started in the same way before, or a new one."""

    def __init__(self, command):
        self._key = command, {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self._is_busy = self._has_ended = False
        with _lock:
            place = next((i for i, (key, _) in enumerate(_parked) if key == self._key), None)
            self._worker = _Worker(command) if place is None else _parked.pop(place)[1]

    @property
    def greeting(self):
        return self._worker.greeting

    def ask(self, request):
        self._is_busy = True
        events = self._worker.ask(request)
        self._is_busy = False
        return events

    def stop(self):
        with _lock:
            if self._is_busy:
                self._worker.stop()
            elif not self._has_ended:
                _parked.append((self._key, self._worker))
            self._has_ended = True
            if len(_parked) > _MAX_PARKED:
                _parked.pop(0)[1].stop()
