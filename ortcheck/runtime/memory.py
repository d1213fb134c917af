"""Holds trials back while those that run would, together with them, take too much memory."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from google.protobuf.message import DecodeError
from onnx import ModelProto

from ortcheck.graph import weights
from ortcheck.graph.model import Model

_COPIES = 3  # of its weights, that loading a model can hold at once
_MOST = 4 << 30  # bytes for trials side by side, however much is free; one alone may take more
_GRAPH_ONLY = 1 << 24  # a file this small may keep its weights elsewhere


class Memory:
    def __init__(self) -> None:
        self._budget, self._used = min(_available() * 3 // 4, _MOST), 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def room_for(self, model: Model | Path) -> Iterator[None]:
        need = _COPIES * (model.weight_bytes if isinstance(model, Model) else _weight_bytes(model))
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + need <= self._budget)
            self._used += need
        try:
            yield
        finally:
            with self._changed:
                self._used -= need
                self._changed.notify_all()


def _weight_bytes(path: Path) -> int:
    size = path.stat().st_size
    with contextlib.suppress(DecodeError):
        return size if size > _GRAPH_ONLY else weights.total_bytes(ModelProto.FromString(path.read_bytes()))
    return size


def _available() -> int:
    """In a container, the machine's figure is not the limit."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
