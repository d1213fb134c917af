"""`Runtime`, through which the rest of ortcheck runs models.

A trial loads one model with one set of session options in a child process, and runs some samples on it.
"""

import hashlib
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from onnx import ModelProto

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph import weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import all_tensors, copy
from ortcheck.results import CPU, Kind, Level, Origin, RuntimeInfo
from ortcheck.runtime import probes, profile
from ortcheck.runtime.pool import Message, Pool
from ortcheck.runtime.profile import NodeTime
from ortcheck.runtime.protocol import (
    LOG_INFO,
    Reply,
    WorkerClient,
    failure_of,
    is_out_of_memory,
    result_of,
)
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.runtime.trial_cache import TrialCache, TrialKey

T = TypeVar("T")
R = TypeVar("R")
_LONGEST_IMPORT_ERROR = 200  # characters


class Runtime:
    """The ONNX Runtime of one interpreter. It runs trials, from any thread, and remembers their outcomes.

    `folder` takes its scratch files, and `timeout` limits each load and each sample, in seconds. Close it to end its
    processes.
    """

    def __init__(
        self,
        pool: Pool,
        folder: Path,
        timeout: float = 120,
        provider: Provider | None = None,
        custom_ops: Path | None = None,
    ) -> None:
        self.python = pool.python
        self.jobs = pool.size
        self.folder = folder
        self.timeout = timeout
        self.custom_ops = custom_ops
        self._pool = pool
        self._provider = provider or Provider()
        self._client = WorkerClient(pool, folder, custom_ops)
        self._tool_pools: dict[str, Pool] = {}
        self._cache = TrialCache()
        self._graphs_by_digest: dict[bytes, Model] = {}

    def close(self) -> None:
        """End every worker, also those of the tools."""
        self._client.close()
        for pool in list(self._tool_pools.values()):
            pool.close()

    def tool_pool(self, python: str, setup: str) -> Pool:
        """The worker of the offline tool that this code imports. It starts at the first call."""
        if setup not in self._tool_pools:
            self._tool_pools[setup] = Pool(python, "tool_worker.py", setup, size=1)
        return self._tool_pools[setup]

    @property
    def _greeting(self) -> Message:
        """What the worker says of its ONNX Runtime. The first use waits for it to start."""
        greeting = self._pool.greeting
        if greeting.get("failure") == "error":
            reason = " ".join(greeting["message"].split())[:_LONGEST_IMPORT_ERROR]
            raise UsageError(f"{self.python} cannot import onnxruntime ({reason}); install a working one there.")
        if "version" not in greeting:
            raise UsageError(f"{self.python} did not start; give --python a Python 3.8+ with numpy and onnxruntime.")
        return greeting

    @property
    def version(self) -> str:
        """ONNX Runtime's version, such as `1.23.2`."""
        return str(self._greeting["version"])

    @property
    def library(self) -> Path:
        """The compiled part of its Python package."""
        return Path(self._greeting["library"])

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version, such as `(1, 23)`."""
        return RuntimeInfo(self.version).release

    @property
    def levels(self) -> list[Level]:
        """The optimizing levels that this release has, lowest first."""
        return [Level(name) for name in self._greeting["levels"] if name != Level.DISABLE]

    @cached_property
    def provider(self) -> Provider:
        """The execution provider to check, with its name in full."""
        if self._provider == Provider():
            return self._provider
        built_in = self._greeting["available"]
        plugins = {name: module for name, module in self._client.plugins(self.timeout).items() if name not in built_in}
        return self._provider.spelt(self._greeting["known"], plugins)

    @property
    def available_providers(self) -> list[str]:
        """Those that are built in."""
        return list(self._greeting["available"])

    def load(self, model: Model, options: SessionOptions, log_level: int | None = None) -> Reply:
        """A trial without samples, for the sake of its log."""
        return self._client.ask(model, (), options, self.timeout, log_level=log_level)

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
        """The outcome of these samples. Only those that have not yet run on this model with these options are run.

        With `save`, the outcome also has the graph that ran and the optimizers that fired. With `dirty_memory`, what a
        kernel leaves unwritten holds other bytes than in an ordinary run.
        """
        if options.provider.name == CPU:
            options = replace(options, provider=Provider())  # so that level `disable` is the reference's very trial

        key = TrialKey.of(model, options, save, dirty_memory)
        with self._cache.lock(key):
            outcome = self._cache.get(key, timeout or self.timeout)
            if outcome is None:
                outcome = self.run_afresh(
                    model, samples, options, save=save, timeout=timeout, dirty_memory=dirty_memory
                )
                if save and outcome.failure and outcome.failure.kind != Kind.HANG:
                    # Saving can fail where loading does not, as it does if a provider has compiled some nodes.
                    unsaved = self.run(model, samples, options, timeout=timeout)
                    graph = None if unsaved.failure else self._graph_with_weights_apart(model, options, timeout)
                    outcome = replace(unsaved, graph=graph, steps=outcome.steps, fired=outcome.fired)
            elif not outcome.failure:
                missing = [sample for sample in samples if sample not in outcome.runs]
                if missing:
                    more = self.run_afresh(model, missing, options, timeout=timeout, dirty_memory=dirty_memory)
                    outcome = _extended(outcome, more, missing)
            self._cache.put(key, outcome)

        if outcome.failure:
            return outcome
        return replace(outcome, runs={sample: outcome.runs[sample] for sample in samples})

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
        shipped = self.run(model.source, samples, options, timeout=timeout)
        if shipped.failure and shipped.failure.kind == Kind.HANG:
            return shipped
        saved = self.run(model, (), options, save=True, timeout=timeout)
        return replace(shipped, graph=saved.graph, steps=saved.steps, fired=saved.fired)

    def probe(self, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, Values]:
        """The unoptimized values of inner tensors, less those that numpy cannot hold, for each sample that runs."""
        return probes.values_of(self.run_afresh, model, samples, names)

    def probe_shapes(
        self, model: Model, samples: Sequence[Sample], names: Collection[str]
    ) -> dict[Sample, probes.Shapes]:
        """The real shapes of tensors, whatever the file's annotations say, for each sample that runs."""
        return probes.shapes_of(self.run_afresh, model, samples, names)

    def profile(self, model: Model | Path, samples: Sequence[Sample], options: SessionOptions) -> list[NodeTime]:
        """How long each node takes, by ONNX Runtime's profiler. Empty if the samples do not run."""
        path = self.folder / f"{uuid.uuid4().hex}.json"
        self._client.ask(model, samples, options, self.timeout, profile_to=path)
        return profile.read(path) if path.exists() else []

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
        """Like `run`, but always a new trial, and one that is not remembered: for timings, repeats and one-offs."""
        graph_path = self.folder / f"{uuid.uuid4().hex}.onnx" if save else None
        reply = self._client.ask(
            model,
            samples,
            options,
            timeout or self.timeout,
            save_to=graph_path,
            log_level=LOG_INFO if save else None,
            dirty_memory=dirty_memory,
        )
        if _machine_lacks_memory(reply, samples, options):
            raise UncheckedError("a trial ran out of memory; try --jobs 1 or smaller inputs.")
        steps, fired = reply.optimizers()
        if "failure" in reply.load:
            return Outcome(failure_of(reply.load, Kind.LOAD_ERROR), steps=steps, fired=fired)

        events = dict(zip(samples, reply.runs, strict=False))
        runs = {sample: result_of(event) for sample, event in events.items()}
        seconds = {sample: event["seconds"] for sample, event in events.items() if "seconds" in event}

        not_reached = samples[len(reply.runs) :]
        if not_reached:  # a sample took the process down
            last_event = reply.runs[-1]
            if last_event.get("failure") == Kind.HANG:  # one wait is enough
                rest = Outcome(failure_of(last_event, Kind.HANG))
            else:
                rest = self.run_afresh(model, not_reached, options, timeout=timeout, dirty_memory=dirty_memory)
            for sample in not_reached:
                runs[sample] = rest.result(sample)

        graph = self._read_graph(graph_path) if graph_path else None
        return Outcome(runs=runs, graph=graph, steps=steps, fired=fired, seconds=seconds)

    def _graph_with_weights_apart(
        self, model: Model | Path, options: SessionOptions, timeout: float | None
    ) -> Model | None:
        """The weights that optimizers rewrite are saved inside the graph's file, which cannot pass 2 GB."""
        if options.provider.name != CPU or not isinstance(model, Model):
            return None
        path = self.folder / f"{uuid.uuid4().hex}.onnx"
        data = path.with_suffix(".data")
        try:
            reply = self._client.ask(model, (), options, timeout or self.timeout, save_to=path, save_weights_to=data)
            return None if "failure" in reply.load else self._read_graph(path, data.name)
        finally:
            data.unlink(missing_ok=True)

    def _read_graph(self, path: Path, data_file: str = "") -> Model | None:
        """Equal graphs become the same object, so that what is known of one is known of the other."""
        if not path.exists():
            return None
        proto = ModelProto.FromString(path.read_bytes())
        path.unlink()
        for tensor in all_tensors(proto) if data_file else ():
            if weights.reference(tensor).get("location") == data_file:
                weights.keep(tensor, weights.stored_bytes(tensor, self.folder), self.folder)
        weights.set_large_aside(proto, self.folder)
        digest = hashlib.sha256(proto.SerializeToString()).digest()
        return self._graphs_by_digest.setdefault(digest, Model(copy(proto), self.folder))


def _extended(known: Outcome, more: Outcome, samples: Sequence[Sample]) -> Outcome:
    """A known outcome, with the results of a later trial of more samples."""
    runs = dict(known.runs)
    for sample in samples:
        runs[sample] = more.result(sample)
    return replace(known, runs=runs, seconds={**known.seconds, **more.seconds})


def _machine_lacks_memory(reply: Reply, samples: Sequence[Sample], options: SessionOptions) -> bool:
    """An invented sample may simply ask for too much. Anywhere else, a lack of memory says nothing of the model."""
    if is_out_of_memory(reply.load):
        return True
    for sample, event in zip(samples, reply.runs, strict=False):
        may_ask_too_much = options.level == Level.DISABLE and sample.origin != Origin.GIVEN
        if is_out_of_memory(event) and not may_ask_too_much:
            return True
    return False
