"""Reading what a worker answers."""

import numpy as np
import pytest
from models import text, write

from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.results import Kind
from ortcheck.runtime.protocol import failure_of
from ortcheck.runtime.trial import Failure, Sample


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
