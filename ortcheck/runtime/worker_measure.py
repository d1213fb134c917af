"""Measure a session's time and memory, and read the CPU's features, in a worker. This must run on Python 3.8."""

from __future__ import annotations

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterator

# Requests that each thread makes between two events. The supervisor's timeout applies from event to event.
_RUNS_PER_EVENT = 200
# The instruction sets by which ONNX Runtime picks its kernels, under numpy's names.
_FEATURES = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMD", "ASIMDHP", "ASIMDDP", "SVE")


def cpu_features() -> list[str]:
    """List the instruction sets of the CPU that this process sees, which may be an emulated one."""
    kernels = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get("numpy.core._multiarray_umath")
    present = getattr(kernels, "__cpu_features__", {})
    return [name for name in _FEATURES if present.get(name)]


class MemoryMeter:
    """Measures how much resident memory this process gains after the meter is created."""

    def __init__(self) -> None:
        self._start = _resident_bytes("VmRSS")

    def peak(self) -> int | None:
        """Return the largest gain so far in bytes, or None if the operating system does not report it."""
        peak = _resident_bytes("VmHWM")
        return None if peak is None or self._start is None else max(peak - self._start, 0)


def _resident_bytes(field: str) -> int | None:
    """Return a field of Linux's process status in bytes. macOS reports only the peak, which then serves for both."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text("latin-1"))
    except OSError:
        return None
    return 1024 * int(match[1]) if match else None


def time_runs(run: Callable[[Any], Any], feeds: list[Any], request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Warm a session up, and then time `timed_passes` passes over the feeds, with `concurrency` requests at once.

    Each event has the `latencies` of some runs and their total wall time in `seconds`. The first event is the very
    first run, and events of the warm-up have `is_warm_up` set.
    """
    concurrency = request["concurrency"]

    def timed(feed: Any) -> float:
        start = time.perf_counter()
        run(feed)
        return time.perf_counter() - start

    def in_turn(share: Iterator[Any]) -> list[float]:
        return [timed(feed) for feed in share]

    with ThreadPoolExecutor(concurrency) as threads:
        # A single stream of requests stays on the main thread, as it would in a script.
        each: Any = map if concurrency == 1 else threads.map

        def event(batch: list[Any], *, is_warm_up: bool) -> dict[str, Any]:
            start = time.perf_counter()
            # The threads share one iterator, so none is idle while requests are waiting.
            shares = list(each(in_turn, [iter(batch)] * concurrency))
            latencies = list(chain.from_iterable(shares))
            return {"latencies": latencies, "seconds": time.perf_counter() - start, "is_warm_up": is_warm_up}

        first = event(feeds[:1], is_warm_up=True)
        yield first
        # Keep each event well within the timeout, even if other samples are slower than the first.
        size = concurrency * int(min(max(request["timeout"] / 20 / max(first["seconds"], 1e-6), 1), _RUNS_PER_EVENT))
        # A session plans its memory for each input size in the first run, and allocates it in the second.
        warm_up = feeds * max(2, concurrency // len(feeds))
        for runs, is_warm_up in ((warm_up, True), (feeds * request["timed_passes"], False)):
            for start in range(0, len(runs), size):
                yield event(runs[start : start + size], is_warm_up=is_warm_up)
