"""Reading what a worker answers."""

import numpy as np
import pytest
from models import HEALTHY, text, write

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.results import Kind
from ortcheck.runtime.protocol import failure_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.runtime.worker_providers import provider_list


def test_a_loop_that_warns_on_each_trip_leaves_no_log(ort):
    source = """g (float[1] x, int64[1] size) => (float[?] y) <int64 trips = {1000}> { y = Loop(trips, "", x) <
        body = b (int64 i, bool c, float[?] h) => (bool on, float[1] r) { on = Identity(c) r = Expand(x, size) }> }"""
    sample = Sample("", {"x": np.ones(1, "f4"), "size": np.array([2])})
    reply = ort._client.ask(write(text(source)).absolute(), [sample], SessionOptions(), ort.timeout)
    assert "seconds" in reply.runs[0]
    assert "Expected shape" not in reply.log


@pytest.mark.parametrize(("cause", "kind"), [("error", Kind.LOAD_ERROR), ("crash", Kind.CRASH), ("hang", Kind.HANG)])
def test_a_failure_is_one_line_without_the_scratch_path(cause, kind):
    event = {"failure": cause, "message": "Load model from scratch/1.onnx failed:bad\n  node"}
    assert failure_of(event, Kind.LOAD_ERROR) == Failure(kind, "bad node")


@pytest.mark.parametrize(
    ("cause", "error"), [("disk", OSError), ("killed", UncheckedError), ("unchecked", UncheckedError)]
)
def test_trouble_with_the_machine_is_no_failure_of_the_model(cause, error):
    with pytest.raises(error):
        failure_of({"failure": cause, "message": "trouble"}, Kind.RUN_ERROR)


class Device:
    """Stands in for the workers of a GPU, which no test has: it answers every request with the same events."""

    size, python = 1, ""

    def __init__(self, *events):
        self._events = list(events)

    def with_arguments(self, *arguments, size):
        return self

    def ask(self, request):
        return self._events


def run_on_cuda(folder, *events):
    options = SessionOptions(provider=Provider("CUDAExecutionProvider"))
    return Runtime(Device(*events), folder).run(write(HEALTHY).absolute(), [Sample("", {})], options)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA failure 2: out of memory ; GPU=0 ; hostname=a ; expr=cudaMalloc((void**)&p, size)",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
        "Available memory of 1024 is smaller than requested bytes of 4096",
        "Failed to allocate memory for requested buffer of size 4096",
    ],
)
def test_a_device_that_runs_out_of_memory_is_unchecked(tmp_path, message):
    with pytest.raises(UncheckedError, match="out of memory"):
        run_on_cuda(tmp_path, {"seconds": 1}, {"failure": "error", "message": message})


def test_a_device_that_compiles_for_too_long_is_unchecked(tmp_path):
    with pytest.raises(UncheckedError, match="did not compile"):
        run_on_cuda(tmp_path, {"failure": "hang", "message": "no answer", "waited": 120})


def test_tensorrt_has_cuda_behind_it_on_the_same_device():
    providers = provider_list("TensorrtExecutionProvider", {"device_id": "1", "trt_fp16_enable": "1"})
    assert providers[1:] == [("CUDAExecutionProvider", {"device_id": "1"})]
