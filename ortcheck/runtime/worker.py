"""Runs trials for ortcheck. It needs only numpy and onnxruntime, on Python 3.8 or later.

Requests and replies are lines of JSON on standard input and output; arrays travel in files. This process only
supervises. Each job runs in a child of its own, because ONNX Runtime can crash, hang, print and spoil its heap.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import multiprocessing
import os
import queue
import re
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO, Callable, Dict, Iterator

import numpy as np

Message = Dict[str, Any]
Job = Callable[[Message], Iterator[Message]]

LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
_NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\)|sparse_tensor")
# ONNX's numbers for the input types that only ml_dtypes adds to numpy. They travel as unsigned integers.
_FOREIGN_TYPES = {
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
_M_PERTURB = -6  # of glibc's mallopt: fill new memory with the complement of a byte
_DIRT = 0x41  # four of them are the float 12.08; a NaN would spoil healthy products with zero
_CPU = "CPUExecutionProvider"
_MAP_FROM = 1 << 22  # bytes
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_ANY_MODEL = bytes.fromhex(  # y = Neg(x), at opset 9
    "08043a2a0a0b0a017812017922034e65671201675a0b0a017812060a0408011200620b0a017912060a040801120042021009"
)


def write_values(path: str, values: Message) -> Message:
    """Store arrays, sequences and maps without pickle, and return what `read_values` needs."""
    with Path(path).open("wb") as file:
        return {"path": path, "values": {name: _pack(value, file) for name, value in values.items()}}


def _pack(value: Any, file: BinaryIO) -> Any:
    if value is None:
        return None
    if isinstance(value, dict):
        return {"keys": list(value), "items": _pack(np.array(list(value.values())), file)}
    if isinstance(value, list):
        return [_pack(item, file) for item in value]
    array = np.asarray(value)
    if array.dtype.kind in "OU":
        return {"shape": array.shape, "strings": array.ravel().tolist()}
    if array.dtype.type.__module__ != "numpy":
        array = array.view(f"u{array.itemsize}")
    file.write(bytes(-file.tell() % 64))
    entry = {"shape": array.shape, "dtype": array.dtype.str, "offset": file.tell()}
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return entry


def read_values(stored: Message) -> Message:
    path = Path(stored["path"])
    large = path.stat().st_size >= _MAP_FROM
    data = np.asarray(np.memmap(path, np.uint8, "r")) if large else np.fromfile(path, np.uint8)
    return {name: _unpack(entry, data) for name, entry in stored["values"].items()}


def _unpack(entry: Any, data: Any) -> Any:
    if entry is None:
        return None
    if isinstance(entry, list):
        return [_unpack(item, data) for item in entry]
    if "keys" in entry:
        return dict(zip(entry["keys"], _unpack(entry["items"], data).tolist()))
    if "strings" in entry:
        return np.array(entry["strings"], object).reshape(entry["shape"])
    dtype = np.dtype(entry["dtype"])
    end = entry["offset"] + int(np.prod(entry["shape"], dtype=np.int64)) * dtype.itemsize
    return data[entry["offset"] : end].view(dtype).reshape(entry["shape"])


def open_session(request: Message) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[request["level"]])
    options.intra_op_num_threads = request["threads"]
    options.log_severity_level = request.get("log_level", 2)
    options.optimized_model_filepath = request.get("save") or ""
    if request.get("dirty_memory"):  # each tensor then gets memory of its own, from malloc
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        with contextlib.suppress(AttributeError):  # for the oldest releases
            options.enable_mem_reuse = False
    if request.get("custom_ops"):
        options.register_custom_ops_library(request["custom_ops"])
    for key, value in request["config"].items():
        options.add_session_config_entry(key, value)
    name, provider_options = request["provider"]
    keywords: Message = {"providers": [(name, provider_options) if provider_options else name]}
    if request["disabled"]:
        keywords["disabled_optimizers"] = set(request["disabled"])
    session = ort.InferenceSession(request["model"], options, **keywords)
    session.disable_fallback()  # a fall-back would forget the options
    return session


def trial(request: Message) -> Iterator[Message]:
    """Load a model and run each sample: one event for the load, and one a sample."""
    session = open_session(request)
    names = [value.name for value in session.get_outputs() if not _NOT_IN_NUMPY.search(value.type)]
    yield {"providers": session.get_providers()}
    if request.get("dirty_memory") and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_PERTURB, 0xFF ^ _DIRT)
    # A seeded operator cannot be rewound, so each sample needs a session that has not run: a forked one, or a new one.
    has_threads = request["threads"] != 1 or request["provider"][0] != _CPU or request["custom_ops"]
    for number, stored in enumerate(request["samples"]):
        one = {**request, "stored": stored, "number": number, "timeout": None}
        if request["random"] and sys.argv[1] == "fork" and not has_threads:
            with _ready(functools.partial(_run, session, names)) as run_in_a_copy:
                yield from run_in_a_copy(one)
        else:
            session = open_session({**request, "save": None}) if request["random"] and number else session
            yield from _run(session, names, one)


def _run(session: Any, names: list[str], request: Message) -> Iterator[Message]:
    # Only the log of loading is read, and an endless loop that warns on each trip would fill the disk.
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        feeds = _fit(read_values(request["stored"]), session)
        start = time.perf_counter()
        outputs = session.run(names, feeds) if names else []
        seconds = time.perf_counter() - start
    except NotImplementedError as error:
        yield {"failure": "unchecked", "message": str(error)}
    except Exception as error:
        yield failure(error)
    else:
        path = f"{request['scratch']}.{request['number']}"
        yield {"seconds": seconds, **write_values(path, dict(zip(names, outputs)))}


def _fit(values: Message, session: Any) -> Message:
    """Leave out what the model does not take. Offline optimizers turn token ids into int32."""
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    types = {value.name: value.type for value in inputs if value.name in values}
    return {name: _as_type(values[name], kind) for name, kind in types.items()}


def _as_type(value: Any, kind: str) -> Any:
    if kind == "tensor(int32)":
        return value.astype(np.int32, copy=False)
    if kind not in _FOREIGN_TYPES:
        return value
    import onnxruntime as ort

    if not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
        raise NotImplementedError(f"onnxruntime {ort.__version__} takes no {kind} from Python; test a newer release.")
    bits = int(re.findall(r"\d+", kind)[0])
    data = _packed(value, bits) if bits < 8 else np.array(value)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(data, _FOREIGN_TYPES[kind])


def _packed(value: Any, bits: int) -> Any:
    """Several elements to a byte, at the start of an array that keeps their shape."""
    unpacked = np.unpackbits(value.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    packed = np.packbits(unpacked, bitorder="little")
    data = np.zeros(value.size, np.uint8)
    data[: packed.size] = packed
    return data.reshape(value.shape)


def failure(error: BaseException) -> Message:
    # On a full disk the model is not at fault.
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cause = "disk" if is_full else "error"
    return {"failure": cause, "message": str(error) or type(error).__name__, "exception": type(error).__name__}


@contextlib.contextmanager
def _ready(job: Job) -> Iterator[Job]:
    """The job, to be done once, in a child that is started now."""
    context: Any = multiprocessing.get_context(sys.argv[1])
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(job, theirs, os.getpid()))
    child.start()
    theirs.close()
    try:
        yield functools.partial(_supervise, child, ours)
    finally:
        child.kill()
        child.join()
        ours.close()


def _child(job: Job, pipe: Any, supervisor: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        if os.getppid() != supervisor:
            os._exit(1)
    request = pipe.recv()
    try:
        log = os.open(request["scratch"] + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        for event in job(request):
            pipe.send(event)
    except Exception as error:
        pipe.send(failure(error))
    pipe.send(None)
    os._exit(0)


def _supervise(child: Any, pipe: Any, request: Message) -> Iterator[Message]:
    """The job's events; a crash, or silence beyond the time limit, is the last."""
    try:
        pipe.send(request)
        while pipe.poll(request["timeout"]):
            event = pipe.recv()
            if event is None:
                return
            yield event
        yield {"failure": "hang", "message": f"no answer within {request['timeout']:g} s", "waited": request["timeout"]}
    except (EOFError, OSError):
        child.join()
        yield _death(child.exitcode)


def _death(status: int) -> Message:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return {"failure": "killed" if cause == "SIGKILL" else "crash", "message": f"the process died with {cause}"}


def _listen(source: int, requests: queue.Queue[Message]) -> None:
    """The pipe closes however ortcheck ends, and then so does everything here."""
    try:
        for line in os.fdopen(source, "rb"):
            requests.put(json.loads(line))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


def serve(job: Job, describe: Callable[[], Message]) -> None:
    """Answer requests until the pipe closes. `describe` imports what the job needs, and gives the greeting."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)  # it would discard the session options
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=_listen, args=(os.dup(0), requests), daemon=True).start()
    try:
        greeting = describe()
    except Exception as error:
        greeting = {**failure(error), "module": getattr(error, "name", None)}
    print(json.dumps(greeting), file=replies, flush=True)
    while True:
        # Nobody waits for a child to start or to end: together those take as long as a small trial.
        with _ready(job) as do:
            print(json.dumps(list(do(requests.get()))), file=replies, flush=True)


def _warm_up() -> None:
    """The first session builds the tables of operators and kernels, which each forked child then has already.

    It is not run, for that would start the threads of a build with OpenMP, and those do not survive a fork.
    """
    with contextlib.suppress(Exception):
        plain = {"level": "all", "threads": 1, "config": {}, "disabled": [], "provider": [_CPU, {}]}
        open_session({"model": _ANY_MODEL, **plain})


def _describe() -> Message:
    import onnxruntime as ort

    with contextlib.suppress(AttributeError):
        ort.disable_telemetry_events()  # for releases older than the variable
    if "cold" not in sys.argv[2:]:
        _warm_up()
    levels = [name for name, constant in LEVELS.items() if hasattr(ort.GraphOptimizationLevel, constant)]
    providers = {"known": ort.get_all_providers(), "available": ort.get_available_providers()}
    return {"version": ort.__version__, "levels": levels, **providers}


if __name__ == "__main__":
    serve(trial, _describe)
