"""Runs trials under one interpreter's ONNX Runtime."""

import contextlib
import hashlib
import re
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary, finalize

from onnx import ModelProto, helper

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph import cut, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import copy
from ortcheck.results import CPU, Kind, Level, Origin, RuntimeInfo
from ortcheck.runtime import worker
from ortcheck.runtime.memory import Memory
from ortcheck.runtime.pool import Pool
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values

T = TypeVar("T")
R = TypeVar("R")
_NO_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory|MemoryError")


class Runtime:
    """Close it to end its processes."""

    def __init__(
        self,
        pool: Pool,
        folder: Path,
        timeout: float = 120,
        provider: Provider | None = None,
        custom_ops: Path | None = None,
    ) -> None:
        self.python, self.jobs, self.folder, self.timeout = pool.python, pool.size, folder, timeout
        self._pool, self._provider, self.custom_ops = pool, provider or Provider(), custom_ops
        self._cold_pool = Pool(pool.python, "worker.py", "cold", size=pool.size, warm=0)
        self._tool_pools: dict[str, Pool] = {}
        self._memory = Memory()
        self._locks: dict[object, threading.Lock] = {}
        self._outcomes: dict[object, Outcome] = {}
        self._graphs: dict[bytes, Model] = {}
        self._stored: WeakKeyDictionary[Sample, worker.Message] = WeakKeyDictionary()

    def close(self) -> None:
        for pool in (self._pool, self._cold_pool, *self._tool_pools.values()):
            pool.close()

    def tool_pool(self, python: str, tool: str) -> Pool:
        """The workers of an offline tool, which start at the first call."""
        if tool not in self._tool_pools:
            self._tool_pools[tool] = Pool(python, "tool_worker.py", tool, size=1)
        return self._tool_pools[tool]

    @property
    def _facts(self) -> worker.Message:
        facts = self._pool.greeting
        if facts.get("failure") == "error":
            reason = " ".join(facts["message"].split())[:200]
            raise UsageError(f"{self.python} cannot import onnxruntime ({reason}); install a working one there.")
        if "version" not in facts:
            raise UsageError(f"{self.python} did not start; give --python a Python 3.8+ with numpy and onnxruntime.")
        return facts

    @property
    def version(self) -> str:
        return str(self._facts["version"])

    @property
    def release(self) -> tuple[int, ...]:
        return RuntimeInfo(self.version).release

    @property
    def levels(self) -> list[Level]:
        """The optimizing levels, lowest first."""
        return [Level(name) for name in self._facts["levels"][1:]]

    @property
    def provider(self) -> Provider:
        return self._provider.spelt(self._facts["known"])

    def require_provider(self, model: Model) -> None:
        """ONNX Runtime falls back to the CPU without a word, for a whole session or node by node."""
        if self.provider.name == CPU:
            return
        self.provider.require(self._facts["available"])
        (load, *_), log = self._ask(model, (), SessionOptions(Level.ALL, provider=self.provider), {"log_level": 0})
        if "failure" in load:
            (load, *_), log = self._ask(model, (), SessionOptions(provider=self.provider), {"log_level": 0})
        if "failure" in load:
            reason = failure_of(load, Kind.LOAD_ERROR).summary
            raise UncheckedError(f"{self.provider.name} cannot load the model at all ({reason}); check its options.")
        placed = re.findall(r"(?:placed on|Provider:) \[(\w+)\]", log)
        if self.provider.name not in load["providers"] or (placed and self.provider.name not in placed):
            raise UncheckedError(f"{self.provider.name} took no node, and all fell back to the CPU; check its options.")

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call a function that runs trials on each item, side by side."""
        threads = ThreadPoolExecutor(self.jobs)
        try:
            return list(threads.map(function, items))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, closing the pool ends what still runs

    def run(
        self,
        model: Model | Path,
        samples: Sequence[Sample],
        options: SessionOptions = UNOPTIMIZED,
        *,
        save: bool = False,
        timeout: float | None = None,
        dirty_memory: bool = False,
    ) -> Outcome:
        """A trial of what is not yet known. With `save`, also the graph that ran and the optimizers that fired.

        With `dirty_memory`, what a kernel leaves unwritten holds other bytes than in an ordinary run.
        """
        if options.provider.name == CPU:
            options = replace(options, provider=Provider())  # so that level `disable` is the reference's very trial
        else:
            save = False  # another provider's graph runs nowhere else
        # A fixed model may be written again under the same name.
        key = (
            (model, model.stat().st_mtime_ns, model.stat().st_size) if isinstance(model, Path) else model.path,
            options,
            save,
        )
        with self._locks.setdefault(key, threading.Lock()):
            known = self._outcomes.get(key)
            known = known and known.without_hangs_under(timeout or self.timeout)
            missing = [sample for sample in samples if not known or sample not in known.runs]
            if known is None:
                known = self.run_afresh(model, missing, options, save=save, timeout=timeout, dirty_memory=dirty_memory)
                if save and known.failure and known.failure.kind != Kind.HANG:
                    # Saving can fail where loading does not.
                    unsaved = self.run(model, missing, options, timeout=timeout)
                    known = replace(unsaved, steps=known.steps, fired=known.fired)
            elif missing and not known.failure:
                more = self.run_afresh(model, missing, options, timeout=timeout, dirty_memory=dirty_memory)
                runs = {**known.runs, **{sample: more.result(sample) for sample in missing}}
                known = replace(known, runs=runs, seconds={**known.seconds, **more.seconds})
            self._outcomes[key] = known
        return known if known.failure else replace(known, runs={sample: known.runs[sample] for sample in samples})

    def run_as_shipped(
        self,
        model: Model,
        samples: Sequence[Sample],
        options: SessionOptions = UNOPTIMIZED,
        timeout: float | None = None,
    ) -> Outcome:
        """Outputs of the user's very file, with nothing saved, and the graph from the working copy."""
        if model.source is None:
            return self.run(model, samples, options, save=True, timeout=timeout)
        live = self.run(model.source, samples, options, timeout=timeout)
        if live.failure and live.failure.kind == Kind.HANG:
            return live
        saved = self.run(model, (), options, save=True, timeout=timeout)
        return replace(live, graph=saved.graph, steps=saved.steps, fired=saved.fired)

    def probe(self, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, Values]:
        """The unoptimized values of inner tensors, less those that numpy cannot hold, for each sample that runs."""
        inner = [name for name in names if name not in model.index.inputs]
        if not inner:
            return {sample: sample.values for sample in samples}
        outcome = self.run_afresh(cut.exposing(model, inner), samples)
        found = {sample: outcome.outputs(sample) for sample in samples}
        return {sample: {**sample.values, **values} for sample, values in found.items() if values is not None}

    def probe_shapes(
        self, model: Model, samples: Sequence[Sample], names: Collection[str]
    ) -> dict[Sample, dict[str, tuple[int, ...]]]:
        """The real shapes of tensors. The file's annotations are left out, as they may be wrong."""
        proto, asked = copy(model.proto), {f"{name}#shape": name for name in names}
        proto.graph.ClearField("value_info")
        proto.graph.node.extend(helper.make_node("Shape", [name], [shape]) for shape, name in asked.items())
        found = self.probe(model.derive(proto), samples, asked)
        return {
            s: {name: tuple(values[shape].tolist()) for shape, name in asked.items()} for s, values in found.items()
        }

    def run_afresh(
        self,
        model: Model | Path,
        samples: Sequence[Sample],
        options: SessionOptions = UNOPTIMIZED,
        *,
        save: bool = False,
        timeout: float | None = None,
        dirty_memory: bool = False,
    ) -> Outcome:
        saved = self.folder / f"{uuid.uuid4().hex}.onnx"
        extras: worker.Message = {"save": str(saved), "log_level": 1} if save else {}
        extras |= {"timeout": timeout or self.timeout, "dirty_memory": dirty_memory}
        (load, *events), log = self._ask(model, samples, options, extras)
        applied = re.findall(r"GraphTransformer (\S+) modified: ([01])", log)
        steps = tuple(dict.fromkeys(name for name, _ in applied))
        fired = tuple(dict.fromkeys(name for name, changed in applied if changed == "1"))
        # An invented sample may simply ask for too much. Anywhere else, a lack of memory says nothing of the model.
        is_invented = [False, *(options.level == "disable" and sample.origin != Origin.GIVEN for sample in samples)]
        if any(
            _NO_MEMORY.search(e.get("message", "")) and not x
            for e, x in zip([load, *events], is_invented, strict=False)
        ):
            raise UncheckedError("a trial ran out of memory; try --jobs 1 or smaller inputs.")
        if "failure" in load:
            return Outcome(failure_of(load, Kind.LOAD_ERROR), steps=steps, fired=fired)
        done = dict(zip(samples, events, strict=False))
        runs = {sample: _result(event) for sample, event in done.items()}
        seconds = {sample: event["seconds"] for sample, event in done.items() if "seconds" in event}
        if rest := samples[len(events) :]:  # a sample took the process down
            if events[-1].get("failure") == "hang":  # one wait is enough
                later = Outcome(failure_of(events[-1], Kind.HANG))
            else:
                later = self.run_afresh(model, rest, options, timeout=timeout, dirty_memory=dirty_memory)
            runs |= {sample: later.result(sample) for sample in rest}
        return Outcome(None, runs, self._read_graph(saved) if save else None, steps, fired, seconds)

    def _ask(
        self, model: Model | Path, samples: Sequence[Sample], options: SessionOptions, extras: worker.Message
    ) -> tuple[list[worker.Message], str]:
        """A trial's events, and its log."""
        scratch = self.folder / uuid.uuid4().hex
        request = {
            "model": str(model if isinstance(model, Path) else model.path),
            "random": isinstance(model, Model) and model.is_random,
            "samples": [self._store(sample) for sample in samples],
            **options.as_request(),
            "custom_ops": self.custom_ops and str(self.custom_ops.absolute()),
            "scratch": str(scratch),
            "timeout": self.timeout,
        }
        # The first session of a process settles some entries, such as the one for denormals, for all later ones.
        pool = self._cold_pool if options.config else self._pool
        with self._memory.room_for(model):
            events, path = pool.ask(request | extras), scratch.with_suffix(".log")
        log = path.read_text("utf-8", "replace") if path.exists() else ""
        _discard(path)
        if self.custom_ops and re.search(r"Failed to load library|RegisterCustomOps", events[0].get("message", "")):
            raise UsageError(f"--custom-ops: {self.custom_ops} is no library of operators for this runtime; name one.")
        return events, log

    def _store(self, sample: Sample) -> worker.Message:
        if sample not in self._stored:
            path = self.folder / f"{uuid.uuid4().hex}.values"
            self._stored[sample] = worker.write_values(str(path), dict(sample.values))
            # Not at exit, where it would wait for the sweeper that is deleting the same folder.
            finalize(sample, _discard, path).atexit = False
        return self._stored[sample]

    def _read_graph(self, path: Path) -> Model | None:
        """Equal graphs become the same object, so that what is known of one is known of the other."""
        if not path.exists():
            return None
        proto = ModelProto.FromString(path.read_bytes())
        path.unlink()
        weights.set_large_aside(proto, self.folder)
        digest = hashlib.sha256(proto.SerializeToString()).digest()
        return self._graphs.setdefault(digest, Model(copy(proto), self.folder))


def failure_of(event: worker.Message, kind: Kind) -> Failure:
    """The failure that a worker reports, unless the machine is to blame. `kind` is that of an exception."""
    if event["failure"] == "disk":
        raise OSError(event["message"])
    if event["failure"] == "killed":
        raise UncheckedError("a trial was killed, probably for lack of memory; try --jobs 1 or smaller --shape.")
    if event["failure"] == "unchecked":
        raise UncheckedError(event["message"])
    message = " ".join(re.sub(r"Load model from .*? failed:", "", event["message"]).split())
    return Failure(kind if event["failure"] == "error" else Kind(event["failure"]), message, event.get("waited", 0))


def _result(event: worker.Message) -> Values | Failure:
    if "failure" in event:
        return failure_of(event, Kind.RUN_ERROR)
    values = worker.read_values(event)
    _discard(Path(event["path"]))
    return values


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a mapped file; it goes with the scratch folder
        path.unlink()
