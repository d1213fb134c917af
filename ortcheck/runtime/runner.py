"""Provide `Runtime`, through which the rest of ortcheck runs models.

A trial loads one model with one set of session options in a child process, and runs some samples on it. The child
process protects ortcheck from crashes and hangs in ONNX Runtime.

Trials run on one thread whatever their options say, so that their results repeat and several fit on the machine. Only
`serve`, `benchmark` and `profile` use the threads of the options.
"""

import hashlib
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from onnx import ModelProto

from ortcheck.config.provider import TARGETS, Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.config.settings import cores
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph import weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import all_tensors, copy
from ortcheck.results import CPU, Kind, Level, Origin, RuntimeInfo
from ortcheck.runtime import probes, profile, targets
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
from ortcheck.runtime.targets import Machine
from ortcheck.runtime.trial import Benchmark, Failure, Outcome, Sample, Values
from ortcheck.runtime.trial_cache import TrialCache, TrialKey

T = TypeVar("T")
R = TypeVar("R")
_EMULATION_TIMEOUTS = 10  # an emulated trial gets this many times the time limit
_MAX_IMPORT_ERROR_CHARS = 200  # characters of an import error that are quoted to the user


class Runtime:
    """The ONNX Runtime installed in one Python interpreter. It runs trials from any thread and caches the outcomes.

    Scratch files go to `folder`. `timeout` applies separately to each load and each sample, in seconds. Call `close` to
    stop the worker processes. A trial whose provider is a `--target` runs on that machine, for which
    `wanted_release` is the release that `--ort` named.
    """

    def __init__(
        self,
        pool: Pool,
        folder: Path,
        timeout: float = 120,
        provider: Provider | None = None,
        custom_ops: Path | None = None,
        wanted_release: str | None = None,
    ) -> None:
        self.python = pool.python
        self.jobs = pool.size
        self.folder = folder
        self.timeout = timeout
        self.custom_ops = custom_ops
        self._pool = pool
        self._provider = provider or Provider()
        self._client = WorkerClient(pool, folder, custom_ops)
        self._wanted_release = wanted_release
        self._targets: dict[str, tuple[Machine, WorkerClient]] = {}
        self._target_locks = {name: threading.Lock() for name in TARGETS}
        self._tool_pools: dict[str, Pool] = {}
        self._cache = TrialCache()
        self.uses_fresh_sessions = False
        self._graphs_by_digest: dict[bytes, Model] = {}

    def close(self) -> None:
        """Stop all worker processes, including those that run offline tools."""
        self._client.close()
        for _, client in list(self._targets.values()):
            client.close()
        for pool in list(self._tool_pools.values()):
            pool.close()

    def machine(self, target: str) -> Machine:
        """Return a `--target`, installing and starting it on first use. Raise `UncheckedError` if that fails."""
        with self._target_locks[target]:
            if target not in self._targets:
                _ = self.version  # raises if the host itself does not start
                if self.custom_ops and target != targets.AVX2:
                    raise UncheckedError("the library of --custom-ops was not built for that machine.")
                machine = targets.start(target, self._pool, self._wanted_release)
                self._targets[target] = machine, WorkerClient(machine.pool, self.folder, self.custom_ops)
            return self._targets[target][0]

    def _ask(
        self, model: Model | Path, samples: Sequence[Sample], options: SessionOptions, timeout: float, **how: Any
    ) -> Reply:
        """Send a trial to the workers of the host or of a target. `how` holds the keywords of `WorkerClient.ask`."""
        if not options.provider.is_target:
            return self._client.ask(model, samples, options, timeout, **how)
        if self.machine(options.provider.name).emulated_cpu:
            timeout *= _EMULATION_TIMEOUTS
        return self._targets[options.provider.name][1].ask(model, samples, options, timeout, **how)

    def use_fresh_sessions(self) -> None:
        """Forget all cached trials, and from now on run each sample in a session that has run nothing else.

        That is slower, but needed once a model's results are seen to depend on the earlier runs of its session.
        """
        self.uses_fresh_sessions = True
        self._cache = TrialCache()

    def tool_pool(self, python: str, setup: str) -> Pool:
        """Return the worker pool for an offline tool, starting it on first use.

        `setup` is the Python code that imports the tool. It also identifies the pool.
        """
        if setup not in self._tool_pools:
            self._tool_pools[setup] = Pool(python, "tool_worker.py", setup, size=1)
        return self._tool_pools[setup]

    @property
    def _greeting(self) -> Message:
        """The worker's description of its ONNX Runtime. The first access waits for the worker to start."""
        greeting = self._pool.greeting
        if greeting.get("failure") == "error":
            reason = " ".join(greeting["message"].split())[:_MAX_IMPORT_ERROR_CHARS]
            raise UsageError(f"{self.python} cannot import onnxruntime ({reason}); install it in that environment.")
        if "version" not in greeting:
            raise UsageError(f"{self.python} did not start; --python needs Python 3.8+ with numpy and onnxruntime.")
        return greeting

    @property
    def version(self) -> str:
        """ONNX Runtime's version, such as `1.23.2`."""
        return str(self._greeting["version"])

    @property
    def cpu_features(self) -> list[str]:
        """The CPU's instruction sets that decide which kernels ONNX Runtime picks."""
        return list(self._greeting["features"])

    @property
    def library(self) -> Path:
        """The path of the onnxruntime package's compiled extension module."""
        return Path(self._greeting["library"])

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version, such as `(1, 23)`."""
        return RuntimeInfo(self.version).release

    @property
    def levels(self) -> list[Level]:
        """The graph optimization levels that this release supports, lowest first, excluding `disable`."""
        return [Level(name) for name in self._greeting["levels"] if name != Level.DISABLE]

    @cached_property
    def provider(self) -> Provider:
        """The execution provider to check, with any short name expanded to the full name."""
        if self._provider == Provider():
            return self._provider
        built_in = self._greeting["available"]
        plugins = {name: module for name, module in self._client.plugins(self.timeout).items() if name not in built_in}
        return self._provider.with_full_name(self._greeting["known"], plugins)

    @property
    def available_providers(self) -> list[str]:
        """The names of the execution providers built into this ONNX Runtime, excluding plugins."""
        return list(self._greeting["available"])

    def load(self, model: Model, options: SessionOptions, log_level: int | None = None) -> Reply:
        """Load a model without running any sample, and return the worker's reply, which includes the log."""
        return self._ask(model, (), options.on_one_thread(), self.timeout, log_level=log_level)

    def signature(self, path: Path) -> Reply:
        """Load a file, and return the worker's reply, whose load event lists the model's inputs and outputs."""
        return self._ask(path.absolute(), (), UNOPTIMIZED.on_one_thread(), self.timeout, signature=True)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call `function` on each item in parallel threads, and return the results in order.

        This is meant for functions that run trials, which spend their time waiting for a worker process.
        """
        threads = ThreadPoolExecutor(self.jobs)
        try:
            return list(threads.map(function, items))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, closing the pool stops running trials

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
        """Run the samples on a model and return the outcome, reusing cached results for the same model and options.

        With `save`, the outcome also has the optimized graph and the optimizers that changed it. With `dirty_memory`,
        new memory is filled with a byte pattern, which exposes a kernel that leaves part of its output unwritten.
        """
        if options.provider.name == CPU:
            # Normalize the provider, so that level `disable` shares its cache entry with the baseline.
            options = replace(options, provider=Provider())

        cache = self._cache  # `use_fresh_sessions` may replace it meanwhile
        key = TrialKey.of(model, options.on_one_thread(), save, dirty_memory)
        with cache.lock(key):
            outcome = cache.get(key, timeout or self.timeout)
            if outcome is None:
                outcome = self.run_uncached(
                    model, samples, options, save=save, timeout=timeout, dirty_memory=dirty_memory
                )
                if save and outcome.failure and outcome.failure.kind != Kind.HANG:
                    # Retry without saving: saving alone can fail, for example if a provider compiled some nodes.
                    unsaved = self.run(model, samples, options, timeout=timeout)
                    graph = None if unsaved.failure else self._graph_with_external_data(model, options, timeout)
                    outcome = replace(unsaved, graph=graph, steps=outcome.steps, fired=outcome.fired)
            elif not outcome.failure:
                missing = [sample for sample in samples if sample not in outcome.runs]
                if missing:
                    more = self.run_uncached(model, missing, options, timeout=timeout, dirty_memory=dirty_memory)
                    outcome = _extended(outcome, more, missing)
            cache.put(key, outcome)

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
        """Run the samples on the user's original file, and add the optimized graph of ortcheck's working copy.

        The original file runs without saving its graph, as it would in production. A model that has no usable original
        file is run and saved in a single trial.
        """
        if model.source is None:
            return self.run(model, samples, options, save=True, timeout=timeout)
        shipped = self.run(model.source, samples, options, timeout=timeout)
        if shipped.failure and shipped.failure.kind == Kind.HANG:
            return shipped
        saved = self.run(model, (), options, save=True, timeout=timeout)
        return replace(shipped, graph=saved.graph, steps=saved.steps, fired=saved.fired)

    def probe(self, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, Values]:
        """Run the model unoptimized, and return each sample's inputs and the values of the named tensors.

        Samples that fail to run are left out, as are tensors of a type that numpy cannot represent.
        """
        return probes.values_of(self.run_uncached, model, samples, names)

    def probe_shapes(
        self, model: Model, samples: Sequence[Sample], names: Collection[str]
    ) -> dict[Sample, probes.Shapes]:
        """Run the model unoptimized, and return the actual shapes of the named tensors for each sample that runs."""
        return probes.shapes_of(self.run_uncached, model, samples, names)

    def profile(self, model: Model | Path, samples: Sequence[Sample], options: SessionOptions) -> list[NodeTime]:
        """Return each node's run time from ONNX Runtime's profiler, or an empty list if no profile was written."""
        path = self.folder / f"{uuid.uuid4().hex}.json"
        self._ask(model, samples, options, self.timeout, profile_to=path)
        return profile.read(path) if path.exists() else []

    def run_uncached(
        self,
        model: Model | Path,
        samples: Sequence[Sample],
        options: SessionOptions = UNOPTIMIZED,
        *,
        save: bool = False,
        timeout: float | None = None,
        dirty_memory: bool = False,
    ) -> Outcome:
        """Run the samples in a new trial, without reading or updating the cache.

        The arguments are those of `run`. Use this for timings, repeatability tests and models that run only once.
        """
        graph_path = self.folder / f"{uuid.uuid4().hex}.onnx" if save else None
        reply = self._ask(
            model,
            samples,
            options.on_one_thread(),
            timeout or self.timeout,
            save_to=graph_path,
            log_level=LOG_INFO if save else None,
            dirty_memory=dirty_memory,
            # A random operator's generator cannot be reset, so only an unused session repeats its numbers.
            fresh=self.uses_fresh_sessions or (isinstance(model, Model) and model.is_random),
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
        if not_reached:  # a sample crashed or hung the process
            last_event = reply.runs[-1]
            if last_event.get("failure") == Kind.HANG:  # assume that the rest hang too, instead of waiting for each
                rest = Outcome(failure_of(last_event, Kind.HANG))
            else:
                rest = self.run_uncached(model, not_reached, options, timeout=timeout, dirty_memory=dirty_memory)
            for sample in not_reached:
                runs[sample] = rest.result(sample)

        graph = self._read_graph(graph_path) if graph_path else None
        return Outcome(None, runs, graph, steps, fired, seconds, reply.load["seconds"], reply.peak_bytes)

    def serve(
        self, model: Model | Path, requests: Sequence[Sample], options: SessionOptions, concurrency: int = 1
    ) -> list[Values | Failure]:
        """Run the requests in one multi-threaded session, and return the result of each. A sample may occur twice.

        The list ends early at a request that crashes or hangs. Nothing is cached.
        """
        # A race needs two threads, even on a machine with one core.
        options = replace(options, threads=options.threads or max(cores(), 2))
        return _results(self._ask(model, requests, options, self.timeout, concurrency=concurrency))

    def run_with_feedback(
        self, model: Model | Path, samples: Sequence[Sample], feedback: Mapping[str, str]
    ) -> list[Values | Failure]:
        """Run the samples in order in one unoptimized session, and return the result of each.

        `feedback` maps inputs to outputs. A sample that lacks such an input gets the output's latest non-empty value.
        The list ends early at a sample that crashes or hangs. Nothing is cached.
        """
        return _results(self._ask(model, samples, UNOPTIMIZED.on_one_thread(), self.timeout, feedback=feedback))

    def benchmark(
        self, model: Model | Path, samples: Sequence[Sample], options: SessionOptions, passes: int, concurrency: int = 1
    ) -> Benchmark | None:
        """Load the model in a new process, and time `passes` passes over the samples. Return None if anything fails."""
        reply = self._ask(model, samples, options, self.timeout, timed_passes=passes, concurrency=concurrency)
        if any("failure" in event for event in (reply.load, *reply.runs)):
            return None
        timed = [event for event in reply.runs if not event["is_warm_up"]]
        latencies = list(chain.from_iterable(event["latencies"] for event in timed))
        rate = len(latencies) / sum(event["seconds"] for event in timed)
        return Benchmark(reply.load["seconds"], reply.runs[0]["seconds"], latencies, rate, reply.peak_bytes)

    def _graph_with_external_data(
        self, model: Model | Path, options: SessionOptions, timeout: float | None
    ) -> Model | None:
        """Return the optimized graph, saved with external data, or None if it cannot be saved that way either.

        By default, weights that optimizers rewrite are saved inside the graph's file, which cannot exceed 2 GB.
        """
        if options.provider.name != CPU or not isinstance(model, Model):
            return None
        path = self.folder / f"{uuid.uuid4().hex}.onnx"
        data = path.with_suffix(".data")
        try:
            reply = self._ask(model, (), options, timeout or self.timeout, save_to=path, save_weights_to=data)
            return None if "failure" in reply.load else self._read_graph(path, data.name)
        finally:
            data.unlink(missing_ok=True)

    def _read_graph(self, path: Path, data_file: str = "") -> Model | None:
        """Load and delete a graph that ONNX Runtime saved. Return None if the file does not exist.

        `data_file` names the graph's external data file, if any. Equal graphs are returned as the same `Model` object,
        so that they share cached analysis.
        """
        if not path.exists():
            return None
        proto = ModelProto.FromString(path.read_bytes())
        path.unlink()
        if data_file:
            for tensor in all_tensors(proto):
                if weights.reference(tensor).get("location") == data_file:
                    weights.keep(tensor, weights.stored_bytes(tensor, self.folder), self.folder)
        weights.set_large_aside(proto, self.folder)
        digest = hashlib.sha256(proto.SerializeToString()).digest()
        return self._graphs_by_digest.setdefault(digest, Model(copy(proto), self.folder))


def _results(reply: Reply) -> list[Values | Failure]:
    """Return the result of each run in a reply, or only the failure if the model did not load."""
    if any(map(is_out_of_memory, (reply.load, *reply.runs))):
        raise UncheckedError("a session ran out of memory; try --jobs 1 or smaller inputs.")
    if "failure" in reply.load:
        return [failure_of(reply.load, Kind.LOAD_ERROR)]
    return list(map(result_of, reply.runs))


def _extended(known: Outcome, more: Outcome, samples: Sequence[Sample]) -> Outcome:
    """Return the outcome `known` with the results of `samples` added from the later trial `more`."""
    runs = dict(known.runs)
    for sample in samples:
        runs[sample] = more.result(sample)
    peak = max(filter(None, (known.peak_bytes, more.peak_bytes)), default=None)
    return replace(known, runs=runs, seconds={**known.seconds, **more.seconds}, peak_bytes=peak)


def _machine_lacks_memory(reply: Reply, samples: Sequence[Sample], options: SessionOptions) -> bool:
    """Return True if the trial ran out of memory in a way that must be blamed on the machine.

    The one exception is a generated sample in an unoptimized run: its values may ask for an unreasonably large tensor,
    so that sample just counts as failed.
    """
    if is_out_of_memory(reply.load):
        return True
    for sample, event in zip(samples, reply.runs, strict=False):
        is_baseline = options.level == Level.DISABLE and options.provider.name == CPU
        may_ask_too_much = is_baseline and sample.origin != Origin.GIVEN
        if is_out_of_memory(event) and not may_ask_too_much:
            return True
    return False
