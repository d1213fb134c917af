"""Holds trials back while those that run would, together with them, take too much memory."""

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

_WEIGHT_COPIES = 3  # that loading a model can hold at once
_SHARE_OF_FREE = 0.75
_LARGEST_BUDGET = 4 << 30  # bytes for trials side by side, however much is free; one alone may take more
_LARGEST_GRAPH_ONLY = 16 << 20  # bytes; a file this small may keep its weights elsewhere
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MemoryBudget:
    """The memory that trials share, each by an estimate from its weights."""

    def __init__(self) -> None:
        self._budget = min(int(_available() * _SHARE_OF_FREE), _LARGEST_BUDGET)
        self._used = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def room_for(self, model: Model | Path) -> Iterator[None]:
        """Wait until a trial of this model fits, or would run alone, and hold its share during the block."""
        needed = _WEIGHT_COPIES * _weight_bytes(model)
        with self._changed:
            while self._used and self._used + needed > self._budget:
                logger.debug("waiting for %d bytes, as %d of %d are in use", needed, self._used, self._budget)
                self._changed.wait()
            self._used += needed
        try:
            yield
        finally:
            with self._changed:
                self._used -= needed
                self._changed.notify_all()


def _weight_bytes(model: Model | Path) -> int:
    if isinstance(model, Model):
        return model.weight_bytes
    file_size = model.stat().st_size
    if file_size > _LARGEST_GRAPH_ONLY:
        return file_size
    try:
        return weights.total_bytes(ModelProto.FromString(model.read_bytes()))
    except DecodeError:
        return file_size


def _available() -> int:
    """The free bytes. In a container, the machine's figure is not the limit."""
    free = int(psutil.virtual_memory().available)
    try:
        return min(free, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # no container, or one whose limit is "max"
        return free
