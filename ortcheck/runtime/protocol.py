"""Send trials to `worker.py` as requests, and decode the replies.

A reply is a list of events. An event is a JSON object that reports how the model loaded, or how one sample ran.
"""

import contextlib
import re
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary, finalize

from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.memory import MemoryBudget
from ortcheck.runtime.pool import Message, Pool
from ortcheck.runtime.trial import NO_MEMORY, Failure, Sample, Values
from ortcheck.runtime.trial_log import log_trial
from ortcheck.runtime.worker_values import read_values, write_values

# Severities of ONNX Runtime's log.
LOG_VERBOSE = 0  # the log then says which execution provider runs each node
LOG_INFO = 1  # the log then says which optimizers ran

_OPTIMIZER_LINE = re.compile(r"GraphTransformer (\S+) modified: ([01])")
_BAD_LIBRARY = re.compile(r"Failed to load library|RegisterCustomOps")
_SCRATCH_PATH = re.compile(r"Load model from .*? failed:")


@dataclass(frozen=True)
class Reply:
    """A worker's reply to one trial: the result of loading the model, and of running each sample."""

    load: Message
    """The event that reports whether the model loaded."""
    runs: list[Message]
    """One event per sample. The list ends early at a sample that crashed or hung the process."""
    log: str
    """What ONNX Runtime printed while it loaded the model."""

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that the trial added to its process. None if the operating system does not report it."""
        return max(filter(None, (event.get("peak") for event in (self.load, *self.runs))), default=None)

    def optimizers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the names of the optimizers that ran, in order, and the names of those that changed the graph.

        Both are read from the log, so they are empty unless the trial's log level was `LOG_INFO` or more verbose.
        """
        lines = _OPTIMIZER_LINE.findall(self.log)
        applied = dict.fromkeys(name for name, _ in lines)
        fired = dict.fromkeys(name for name, modified in lines if modified == "1")
        return tuple(applied), tuple(fired)


class WorkerClient:
    """A client for the trial workers of one interpreter. Samples, outputs and logs pass as files in `folder`."""

    def __init__(self, pool: Pool, folder: Path, custom_ops: Path | None) -> None:
        self._pool = pool
        # The first session in a process fixes some config entries, such as denormal handling, for all later sessions.
        # So trials with config entries go to "cold" workers, which have not opened a warm-up session.
        self._cold_pool = pool.with_arguments("cold", size=pool.size)
        self._plain_pool = pool.with_arguments("cold", "plain", size=1)
        self._folder = folder
        self._custom_ops = custom_ops
        self._memory = MemoryBudget()
        self._device = threading.Lock()
        self._stored_samples: WeakKeyDictionary[Sample, Message] = WeakKeyDictionary()

    def close(self) -> None:
        """Stop all worker processes."""
        self._pool.close()
        self._cold_pool.close()
        self._plain_pool.close()

    def plugins(self, timeout: float) -> dict[str, str]:
        """Map the name of each plugin execution provider to the installed package that provides it."""
        request = {"list_plugins": True, "scratch": str(self._folder / "plugins"), "timeout": timeout}
        return dict(self._pool.ask(request)[0].get("plugins", {}))

    def ask(
        self,
        model: Model | Path,
        samples: Sequence[Sample],
        options: SessionOptions,
        timeout: float,
        *,
        save_to: Path | None = None,
        save_weights_to: Path | None = None,
        profile_to: Path | None = None,
        log_level: int | None = None,
        dirty_memory: bool = False,
        fresh: bool = False,
        signature: bool = False,
        concurrency: int = 1,
        timed_passes: int = 0,
        feedback: Mapping[str, str] | None = None,
    ) -> Reply:
        """Load `model` in a child process, run the samples, and return the worker's reply.

        `timeout` applies separately to the load and to each sample, in seconds. The optimized graph is written to
        `save_to`, its weights to `save_weights_to` (which must be in the same folder), and the profiler's trace to
        `profile_to`. With `dirty_memory`, newly allocated memory is filled with a non-zero byte pattern. With
        `fresh`, each sample runs in a session that has run nothing else. `concurrency` samples run at once.
        `feedback` maps inputs that a sample may lack to the outputs of earlier samples that supply them. With
        `signature`, the load event lists the model's inputs and outputs.

        With `timed_passes`, the reply has the timing events of `worker_measure.time_runs` instead of outputs.
        """
        scratch = self._folder / uuid.uuid4().hex  # the stem of the files that the worker writes
        request = {
            "model": str(model if isinstance(model, Path) else model.path),
            "fresh": fresh,
            "concurrency": concurrency,
            "timed_passes": timed_passes,
            "signature": signature,
            "feedback": dict(feedback or {}),
            "samples": [self._store(sample) for sample in samples],
            **options.as_request(),
            "custom_ops": str(self._custom_ops.absolute()) if self._custom_ops else None,
            "scratch": str(scratch),
            "timeout": timeout,
            "dirty_memory": dirty_memory,
        }
        if save_to is not None:
            request["save"] = str(save_to)
        if save_weights_to is not None:
            request["save_weights"] = save_weights_to.name
        if profile_to is not None:
            request["profile"] = str(profile_to)
        if log_level is not None:
            request["log_level"] = log_level
            request["placement"] = log_level == LOG_VERBOSE

        # CUDA does not survive a fork, and the warm-up session of a CUDA build could start it.
        pool = self._cold_pool if options.config or options.provider.uses_cuda else self._pool
        if timed_passes:
            pool = self._plain_pool
        # A device's memory is not known, so it runs one trial at a time.
        device = self._device if options.provider.is_device else contextlib.nullcontext()
        with device, self._memory.room_for(model):
            start = time.perf_counter()
            events = pool.ask(request)
            seconds = time.perf_counter() - start
        log_trial(model, samples, options, request, events, seconds)

        reply = Reply(events[0], events[1:], _take_log(scratch.with_suffix(".log")))
        if options.provider.is_device and reply.load.get("failure") == Kind.HANG:
            raise UncheckedError(
                f"{options.provider.name} did not compile the model in {timeout:g} s; raise --timeout."
            )
        if options.provider.is_target and events[-1].get("failure") == Kind.HANG:
            raise UncheckedError(f"{options.provider.name} gave no answer within {timeout:g} s; raise --timeout.")
        if self._custom_ops and _BAD_LIBRARY.search(reply.load.get("message", "")):
            raise UsageError(
                f"--custom-ops: this runtime cannot load {self._custom_ops} as a custom operator library; "
                "check the path, and that the library was built for this runtime."
            )
        return reply

    def _store(self, sample: Sample) -> Message:
        """Write a sample to a file on first use, and return the index that a worker needs to read it.

        The file is deleted when the sample is garbage-collected.
        """
        if sample not in self._stored_samples:
            path = self._folder / f"{uuid.uuid4().hex}.values"
            self._stored_samples[sample] = write_values(str(path), dict(sample.values))
            cleanup = finalize(sample, _discard, path)
            cleanup.atexit = False  # at exit it would be blocked by the process that deletes the scratch folder
        return self._stored_samples[sample]


def failure_of(event: Message, kind: Kind) -> Failure:
    """Convert a worker's failure event to a `Failure`, or raise if the model is not the cause.

    An exception in the worker gets the given `kind`; a crash or a hang keeps its own. A full disk raises `OSError`. A
    killed process, or a request that this runtime cannot serve, raises `UncheckedError`.
    """
    cause = event["failure"]
    if cause == "disk":
        raise OSError(event["message"])
    if cause == "killed":
        raise UncheckedError("a trial was killed, probably for lack of memory; try --jobs 1 or smaller --shape.")
    if cause == "unchecked":
        raise UncheckedError(event["message"])
    if cause != "error":  # a crash or a hang
        kind = Kind(cause)
    words = _SCRATCH_PATH.sub("", event["message"]).split()
    return Failure(kind, " ".join(words), event.get("waited", 0))


def result_of(event: Message) -> Values | Failure:
    """Return the outputs or the failure that the event for one sample reports.

    This deletes the file that holds the outputs, so each event can be read only once.
    """
    if "failure" in event:
        return failure_of(event, Kind.RUN_ERROR)
    values = read_values(event)
    _discard(Path(event["path"]))
    return values


def is_out_of_memory(event: Message) -> bool:
    """Return True if the event reports a failed memory allocation."""
    return NO_MEMORY.search(event.get("message", "")) is not None


def _take_log(path: Path) -> str:
    """Read and delete a log file. Return an empty string if the file does not exist."""
    if not path.exists():
        return ""
    log = path.read_text("utf-8", "replace")
    _discard(path)
    return log


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete a mapped file; the scratch folder's cleanup will
        path.unlink()
