"""Limit how many trials run at once, so that together they fit in memory."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from google.protobuf.message import DecodeError
from onnx import ModelProto

from ortcheck.graph import weights
from ortcheck.graph.model import Model

logger = logging.getLogger(__name__)

_WEIGHT_COPIES = 3  # loading a model can hold this many copies of its weights at once
_SHARE_OF_FREE = 0.75  # leaves a margin, because a trial's need is estimated from its weights alone
# Bytes that concurrent trials may use, however much memory is free. A trial that runs alone may use more.
_MAX_BUDGET_BYTES = 4 << 30
# Bytes. A file up to this size may have external data, so it is parsed to find the size of its weights.
_MAX_PARSED_FILE_BYTES = 16 << 20
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MemoryBudget:
    """The memory shared by concurrent trials. Each trial's need is estimated from the size of its weights."""

    def __init__(self) -> None:
        self._budget = min(int(_available() * _SHARE_OF_FREE), _MAX_BUDGET_BYTES)
        self._used = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def room_for(self, model: Model | Path) -> Iterator[None]:
        """Reserve memory for a trial of `model` for the duration of the `with` block.

        This waits until the trial fits in the budget, or until no other trial holds a reservation.
        """
        needed = _WEIGHT_COPIES * _weight_bytes(model)
        with self._changed:
            while self._used and self._used + needed > self._budget:
                logger.debug("waiting for %d bytes of memory; %d of %d are in use", needed, self._used, self._budget)
                self._changed.wait()
            self._used += needed
        try:
            yield
        finally:
            with self._changed:
                self._used -= needed
                self._changed.notify_all()


def _weight_bytes(model: Model | Path) -> int:
    """Estimate the size of a model's weights in bytes, including external data."""
    if isinstance(model, Model):
        return model.weight_bytes
    file_size = model.stat().st_size
    if file_size > _MAX_PARSED_FILE_BYTES:
        return file_size
    try:
        return weights.total_bytes(ModelProto.FromString(model.read_bytes()))
    except DecodeError:
        return file_size


def _available() -> int:
    """Return the free memory in bytes, capped at the container's memory limit if there is one."""
    free = int(psutil.virtual_memory().available)
    try:
        return min(free, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # not in a container, or the limit is "max"
        return free
