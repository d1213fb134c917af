"""Trials on the installed ONNX Runtime: what is run, what is remembered, and what comes back."""

import contextlib

import numpy as np
import pytest
from models import HEALTHY, text, write

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.load import load
from ortcheck.results import Kind, Level
from ortcheck.runtime import pool
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


def ones(*shape):
    return Sample("", {"x": np.ones(shape, "f4")})


@pytest.fixture
def requests(monkeypatch):
    """Every request that a worker is sent."""
    sent = []
    ask = pool.Pool.ask

    def recording_ask(self, request):
        sent.append(request)
        return ask(self, request)

    monkeypatch.setattr(pool.Pool, "ask", recording_ask)
    return sent


def test_only_the_samples_that_are_not_known_are_run(ort, requests):
    path = write(HEALTHY).absolute()
    first = ones(1, 4)
    second = ones(2, 4)
    ort.run(path, [first])
    assert list(ort.run(path, [second, first]).runs) == [second, first]
    assert list(ort.run(path, [second]).runs) == [second]
    assert [len(request["samples"]) for request in requests] == [1, 1]


def test_a_file_that_was_written_again_is_run_again(ort):
    sample = ones(2)
    for operator, expected in [("Neg", -1), ("Identity", 1)]:
        path = write(text(f"g (float[2] x) => (float[2] y) {{ y = {operator}(x) }}")).absolute()
        assert ort.run(path, [sample]).outputs(sample)["y"].tolist() == [expected, expected]


def test_saving_gives_the_graph_that_ran_and_the_optimizers_that_fired(ort):
    model = load(write(HEALTHY), ort.folder)
    outcome = ort.run(model, [], SessionOptions(Level.BASIC), save=True)
    assert outcome.graph.operators == {"Gemm", "Relu"}
    assert "MatMulAddFusion" in outcome.fired
    assert set(outcome.fired) < set(outcome.steps)


def test_a_probe_gives_inner_tensors_of_the_samples_that_run(ort):
    model = load(write(text("g (float[N,4] x) => (float[N,4] y) { n = Neg(x) y = Sin(n) }")), ort.folder)
    good = ones(1, 4)
    samples = [ones(1, 5), good]
    probed = ort.probe(model, samples, ["n"])
    assert list(probed) == [good]
    assert probed[good]["n"].tolist() == [[-1] * 4]
    assert ort.probe_shapes(model, samples, ["n"]) == {good: {"n": (1, 4)}}


def test_a_hang_is_waited_for_once_unless_there_is_more_time(ort, requests):
    source = """g (float[1] x) => (float[1] y) <bool go = {1}> { y = Loop("", go, x) <
        body = b (int64 i, bool c, float[1] h) => (bool on, float[1] r) { on = Identity(c) r = Sin(h) }> }"""
    path = write(text(source)).absolute()
    samples = [ones(1), ones(1)]
    for timeout in (0.1, 0.1, 0.2):
        outcome = ort.run(path, samples, timeout=timeout)
        assert [outcome.result(sample).kind for sample in samples] == [Kind.HANG, Kind.HANG]
    assert [request["timeout"] for request in requests] == [0.1, 0.2]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_each_sample_of_a_random_model_meets_the_same_draws(tmp_path, monkeypatch, start_method):
    monkeypatch.setattr(pool, "START_METHOD", start_method)
    model = load(write(text("g (float[8] x) => (float[8] y) { r = RandomNormalLike(x) y = Add(x, r) }")), tmp_path)
    samples = [Sample("", {"x": np.zeros(8, "f4")}) for _ in range(3)]
    with contextlib.closing(Runtime(pool.trial_pool(None, 1), tmp_path)) as running:
        first, *later = (outputs["y"] for outputs in running.run(model, samples).runs.values())
    assert first.std() > 0
    np.testing.assert_array_equal(later, [first, first])


def test_the_worker_finds_its_neighbours_under_a_safe_path(monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    with contextlib.closing(pool.trial_pool(None, 1)) as workers:
        assert "version" in workers.greeting
