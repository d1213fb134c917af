"""Run trials as a worker script: load a model in ONNX Runtime and run samples on it.

This script runs under the interpreter being checked, which may not have ortcheck. It must work on Python 3.8, and may
import only numpy, onnxruntime and the `worker_*.py` files beside it. `protocol.py` is the client side.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

import numpy as np

if TYPE_CHECKING or __package__:
    from ortcheck.runtime.worker_measure import MemoryMeter, cpu_features, time_runs
    from ortcheck.runtime.worker_providers import CPU, attach, plugins
    from ortcheck.runtime.worker_supervisor import LIBC, STDERR, Message, failure, in_new_child, serve, start_method
    from ortcheck.runtime.worker_values import read_values, write_values
else:  # running as a script, under an interpreter that may not have ortcheck
    sys.path.append(str(Path(__file__).parent))  # with PYTHONSAFEPATH, Python does not look beside a script
    from worker_measure import MemoryMeter, cpu_features, time_runs
    from worker_providers import CPU, attach, plugins
    from worker_supervisor import LIBC, STDERR, Message, failure, in_new_child, serve, start_method
    from worker_values import read_values, write_values

__all__ = ["LEVELS", "Message", "failure", "open_session", "serve"]

LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
"""For each optimization level, its name in `onnxruntime.GraphOptimizationLevel`."""

_NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\)|sparse_tensor")
# ONNX data type numbers of the input types that numpy has only through ml_dtypes. They arrive as unsigned integers.
_ML_DTYPES = {
    "tensor(bfloat16)": 16,
    "tensor(float8e4m3fn)": 17,
    "tensor(float8e4m3fnuz)": 18,
    "tensor(float8e5m2)": 19,
    "tensor(float8e5m2fnuz)": 20,
    "tensor(uint4)": 21,
    "tensor(int4)": 22,
    "tensor(float4e2m1)": 23,
    "tensor(float8e8m0)": 24,
    "tensor(uint2)": 25,
    "tensor(int2)": 26,
}
_BITS_IN_BYTE = 8
_M_PERTURB = -6  # glibc's mallopt parameter that fills new memory with the complement of a given byte
# Four of these bytes are the float 12.08. NaN would break correct kernels that multiply unwritten memory by zero.
_DIRTY_BYTE = 0x41
_LOG_WARNINGS = 2  # ONNX Runtime's default severity
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_WARM_UP_MODEL = bytes.fromhex(  # y = Neg(x), at opset 9
    "08043a2a0a0b0a017812017922034e65671201675a0b0a017812060a0408011200620b0a017912060a040801120042021009"
)


class FellBackError(Exception):
    """ONNX Runtime could not use the requested execution provider and fell back to the CPU. Its log says why."""


def open_session(request: Message) -> Any:
    """Create an `InferenceSession` for the request's `model`, with the options from `SessionOptions.as_request`."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[request["level"]])
    options.intra_op_num_threads = request["threads"]
    options.inter_op_num_threads = request.get("inter_op_threads", 0)
    if request.get("parallel"):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_mem_pattern = request.get("mem_pattern", True)
    options.enable_cpu_mem_arena = request.get("arena", True)
    options.log_severity_level = request.get("log_level", _LOG_WARNINGS)
    options.optimized_model_filepath = request.get("save") or ""
    if request.get("save_weights"):
        options.add_session_config_entry(_WEIGHTS_FILE, request["save_weights"])
    if request.get("profile"):
        options.enable_profiling = True
        options.profile_file_prefix = request["profile"]
    if request.get("dirty_memory"):  # give each tensor fresh memory from malloc, so that M_PERTURB fills it
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        with contextlib.suppress(AttributeError):  # the oldest releases lack this option
            options.enable_mem_reuse = False
    if request.get("custom_ops"):
        options.register_custom_ops_library(request["custom_ops"])
    for key, value in request["config"].items():
        options.add_session_config_entry(key, value)
    if request.get("placement"):
        options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")

    keywords = attach(options, *request["provider"])
    if request["disabled"]:  # old releases do not know the keyword
        keywords["disabled_optimizers"] = set(request["disabled"])

    session = ort.InferenceSession(request["model"], options, **keywords)
    session.disable_fallback()  # a fallback would recreate the session without these options
    return session


def trial(request: Message) -> Iterator[Message]:
    """Load the request's model and run its samples. Yield one event for the load, then one event per sample."""
    memory = MemoryMeter()
    start = time.perf_counter()
    session = open_session(request)
    load_seconds = time.perf_counter() - start
    provider, _ = request["provider"]
    if provider not in session.get_providers():
        sys.stdout.flush()
        raise FellBackError(f"{provider} fell back to the CPU")
    output_names = [output.name for output in session.get_outputs() if not _NOT_IN_NUMPY.search(output.type)]
    assigned = _partition_sizes(session, provider) if request.get("placement") else []
    loaded: Message = {"assigned": assigned, "seconds": load_seconds, "peak": memory.peak()}
    if request.get("signature"):
        for side, values in (("inputs", session.get_inputs()), ("outputs", session.get_outputs())):
            loaded[side] = [[value.name, value.type, value.shape] for value in values]
    yield loaded

    if request.get("timed_passes"):
        feeds = [_feeds_for(session, read_values(inputs)) for inputs in request["samples"]]
        for event in time_runs(functools.partial(session.run, output_names), feeds, request):
            yield {**event, "peak": memory.peak()}
    elif request.get("concurrency", 1) > 1:
        with ThreadPoolExecutor(request["concurrency"]) as threads:
            yield from threads.map(lambda one: next(_run_sample(session, output_names, one)), _by_sample(request))
    else:
        for event in _run_in_turn(session, output_names, request):
            yield {**event, "peak": memory.peak()}


def _by_sample(request: Message) -> list[Message]:
    """Split a request into one request for each sample.

    These need no timeout of their own, because the supervisor already enforces one on this process.
    """
    shared: Message = {**request, "timeout": None, "fed_back": {}}
    return [{**shared, "inputs": inputs, "number": number} for number, inputs in enumerate(request["samples"])]


def _run_in_turn(session: Any, output_names: list[str], request: Message) -> Iterator[Message]:
    """Run the request's samples one after another, and yield one event for each."""
    if request.get("dirty_memory") and hasattr(LIBC, "mallopt"):
        LIBC.mallopt(_M_PERTURB, 0xFF ^ _DIRTY_BYTE)

    # With `fresh`, each sample needs an unused session: a forked copy or a new one.
    is_fresh = request["fresh"] and not request.get("profile")
    for number, sample_request in enumerate(_by_sample(request)):
        if is_fresh and _can_fork_session(request):
            job = functools.partial(_run_sample, session, output_names)
            with in_new_child(job) as run_in_fork:
                yield from run_in_fork(sample_request)
            continue
        if is_fresh and number > 0:
            session = open_session({**request, "save": None})
        events = list(_run_sample(session, output_names, sample_request))
        # Write the profile before sending the last event, which ends the trial.
        if request.get("profile") and number == len(request["samples"]) - 1:
            Path(session.end_profiling()).replace(request["profile"])
        yield from events


def _partition_sizes(session: Any, provider: str) -> list[int]:
    """Return the node count of each graph partition assigned to `provider`. Releases before 1.24 give an empty list."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return []
    return [len(part.get_nodes()) for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]


def _can_fork_session(request: Message) -> bool:
    """Return True if a process that has this request's session open can be forked safely.

    Threads do not survive a fork. So the session must be single-threaded, and have neither a non-CPU provider nor a
    custom operator library, which may start threads of their own.
    """
    provider, _ = request["provider"]
    may_have_threads = request["threads"] != 1 or provider != CPU or request["custom_ops"]
    return start_method() == "fork" and not may_have_threads


def _run_sample(session: Any, output_names: list[str], request: Message) -> Iterator[Message]:
    """Run one sample, and yield a single event with its run time and stored outputs, or with its failure."""
    # Discard the log from here on. Only the load log is read, and an endless Loop that warns would fill the disk.
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), STDERR)
    try:
        feeds = _feeds_for(session, {**request["fed_back"], **read_values(request["inputs"])})
        start = time.perf_counter()
        outputs = session.run(output_names, feeds) if output_names else []
        seconds = time.perf_counter() - start
    except NotImplementedError as error:
        yield {"failure": "unchecked", "message": str(error)}
    except Exception as error:
        yield failure(error)
    else:
        path = f"{request['scratch']}.{request['number']}"
        by_name = dict(zip(output_names, outputs))
        for name, output in request["feedback"].items():
            if by_name[output].size:  # a merged decoder's steps return an empty tensor for a cache that stays the same
                request["fed_back"][name] = by_name[output]
        yield {"seconds": seconds, **write_values(path, by_name)}


def _feeds_for(session: Any, values: Message) -> Message:
    """Return the input feed for a session: the values that it accepts, converted to the types that it expects."""
    feeds = {}
    for wanted in [*session.get_inputs(), *session.get_overridable_initializers()]:
        if wanted.name in values:
            feeds[wanted.name] = _as_type(values[wanted.name], wanted.type)
    return feeds


def _as_type(value: Any, onnx_type: str) -> Any:
    """Convert an input to `onnx_type` if that is int32 or a type that numpy lacks. Return other inputs unchanged."""
    if onnx_type == "tensor(int32)":  # offline optimizers change token id inputs to int32
        return value.astype(np.int32, copy=False)
    if onnx_type not in _ML_DTYPES:
        return value
    import onnxruntime as ort

    if not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
        raise NotImplementedError(
            f"onnxruntime {ort.__version__} does not accept {onnx_type} inputs from Python; test a newer release."
        )
    bits = int(re.findall(r"\d+", onnx_type)[0])
    data = _packed(value, bits) if bits < _BITS_IN_BYTE else np.array(value)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(data, _ML_DTYPES[onnx_type])


def _packed(value: Any, bits: int) -> Any:
    """Pack elements of fewer than 8 bits into bytes, at the start of a zero-padded array of the original shape."""
    unpacked = np.unpackbits(value.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    packed = np.packbits(unpacked, bitorder="little")
    data = np.zeros(value.size, np.uint8)
    data[: packed.size] = packed
    return data.reshape(value.shape)


def _warm_up() -> None:
    """Open one session, so that every forked child inherits ONNX Runtime's operator and kernel registries.

    The session is not run. In a build with OpenMP that would start threads, which do not survive a fork.
    """
    options = {"level": "all", "threads": 1, "config": {}, "disabled": [], "provider": [CPU, {}]}
    with contextlib.suppress(Exception):
        open_session({"model": _WARM_UP_MODEL, **options})


def _describe() -> Message:
    """Return the worker's start-up message: ONNX Runtime's version, levels, library, machine and providers."""
    import onnxruntime as ort

    with contextlib.suppress(AttributeError):
        ort.disable_telemetry_events()  # older releases ignore ORT_DISABLE_TELEMETRY
    if "cold" not in sys.argv[2:]:
        _warm_up()
    return {
        "version": ort.__version__,
        "levels": [name for name, constant in LEVELS.items() if hasattr(ort.GraphOptimizationLevel, constant)],
        "library": ort.capi.onnxruntime_pybind11_state.__file__,
        "python": sys.executable,
        "machine": platform.machine(),
        "features": cpu_features(),
        "known": ort.get_all_providers(),
        "available": ort.get_available_providers(),
    }


def _answer(request: Message) -> Iterator[Message]:
    """Handle one request: either list the plugin execution providers or run a trial.

    Listing plugins imports them, so it happens in a child process on request, and not at start-up.
    """
    if request.get("list_plugins"):
        return iter([{"plugins": plugins()}])
    return trial(request)


if __name__ == "__main__":
    serve(_answer, _describe)
