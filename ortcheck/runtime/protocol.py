"""ortcheck's end of the exchange with `worker.py`: it sends a trial as a request, and reads the events that return."""

import contextlib
import re
import time
import uuid
from collections.abc import Sequence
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
LOG_VERBOSE = 0  # it then says where nodes are placed
LOG_INFO = 1  # it then says which optimizers ran

_OPTIMIZER_LINE = re.compile(r"GraphTransformer (\S+) modified: ([01])")
_BAD_LIBRARY = re.compile(r"Failed to load library|RegisterCustomOps")
_SCRATCH_PATH = re.compile(r"Load model from .*? failed:")


@dataclass(frozen=True)
class Reply:
    """What a worker answers to one trial."""

    load: Message
    """The event of loading the model."""
    runs: list[Message]
    """An event for each sample, up to the first that took the process down."""
    log: str
    """What ONNX Runtime printed while it loaded the model."""

    def optimizers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those that were applied, in order, and those of them that changed the graph. It needs `LOG_INFO`."""
        lines = _OPTIMIZER_LINE.findall(self.log)
        applied = dict.fromkeys(name for name, _ in lines)
        fired = dict.fromkeys(name for name, modified in lines if modified == "1")
        return tuple(applied), tuple(fired)


class WorkerClient:
    """Sends trials to the workers of one interpreter. Samples, outputs and logs travel as files in `folder`."""

    def __init__(self, pool: Pool, folder: Path, custom_ops: Path | None) -> None:
        self._pool = pool
        # The first session of a process settles some config entries, such as the one for denormals, for all later
        # ones. So trials with entries go to cold workers, which have opened no session to warm up.
        self._cold_pool = Pool(pool.python, "worker.py", "cold", size=pool.size, warm=0)
        self._folder = folder
        self._custom_ops = custom_ops
        self._memory = MemoryBudget()
        self._stored_samples: WeakKeyDictionary[Sample, Message] = WeakKeyDictionary()

    def close(self) -> None:
        """End the workers."""
        self._pool.close()
        self._cold_pool.close()

    def plugins(self, timeout: float) -> dict[str, str]:
        """By the name of a provider, the package in this interpreter that has it."""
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
    ) -> Reply:
        """Run one trial. `timeout` limits the load and each sample.

        `save_to` receives the optimized graph, `save_weights_to` in the same folder its weights, and `profile_to` what
        the profiler saw of the runs.
        """
        scratch = self._folder / uuid.uuid4().hex  # the stem of the files that the worker writes
        request = {
            "model": str(model if isinstance(model, Path) else model.path),
            "random": isinstance(model, Model) and model.is_random,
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

        pool = self._cold_pool if options.config else self._pool
        with self._memory.room_for(model):
            start = time.perf_counter()
            events = pool.ask(request)
            seconds = time.perf_counter() - start
        log_trial(model, samples, options, request, events, seconds)

        reply = Reply(events[0], events[1:], _take_log(scratch.with_suffix(".log")))
        if self._custom_ops and _BAD_LIBRARY.search(reply.load.get("message", "")):
            raise UsageError(f"--custom-ops: {self._custom_ops} is no library of operators for this runtime; name one.")
        return reply

    def _store(self, sample: Sample) -> Message:
        """Write a sample once, to a file that lasts as long as the sample does."""
        if sample not in self._stored_samples:
            path = self._folder / f"{uuid.uuid4().hex}.values"
            self._stored_samples[sample] = write_values(str(path), dict(sample.values))
            cleanup = finalize(sample, _discard, path)
            cleanup.atexit = False  # there it would wait for the sweeper that is deleting the same folder
        return self._stored_samples[sample]


def failure_of(event: Message, kind: Kind) -> Failure:
    """The failure that a worker reports, unless the machine is to blame. `kind` is that of an exception."""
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
    """The outputs of one sample, or its failure. Their file is deleted, so an event can be read only once."""
    if "failure" in event:
        return failure_of(event, Kind.RUN_ERROR)
    values = read_values(event)
    _discard(Path(event["path"]))
    return values


def is_out_of_memory(event: Message) -> bool:
    """Whether the event reports an allocation that failed."""
    return NO_MEMORY.search(event.get("message", "")) is not None


def _take_log(path: Path) -> str:
    if not path.exists():
        return ""
    log = path.read_text("utf-8", "replace")
    _discard(path)
    return log


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a mapped file; it goes with the scratch folder
        path.unlink()
