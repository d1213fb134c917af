"""Loading is what costs, so a check must not load more than it needs to."""

import pytest
from models import HEALTHY, TODAY, numbers, text, write

import ortcheck
from ortcheck.runtime import pool

ONLY_EXTENDED = text(
    f"g (float[N,4] x) => (float[N,3] y) <float[4,3] w = {numbers(12)}> {{ g = Gemm(x, w) y = Relu(g) }}"
)
ONLY_BASIC = text("g (float[N,4] x) => (float[N,4] y) { n = Neg(x) i = Identity(n) y = Sin(i) }")


@pytest.mark.parametrize(
    ("source", "levels"), [(ONLY_BASIC, {"basic", "all"}), (ONLY_EXTENDED, {"all"}), (HEALTHY, {"basic", "all"})]
)
def test_a_level_that_makes_a_known_graph_is_not_run_and_one_load_serves_all_samples(
    runtime, monkeypatch, source, levels
):
    requests, ask = [], pool.Pool.ask
    monkeypatch.setattr(pool.Pool, "ask", lambda self, request: requests.append(request) or ask(self, request))
    (result,) = ortcheck.check(write(source), python=runtime(TODAY), tool="none").results
    assert (result.verdict, set(result.levels.values())) == ("pass", {"ok"})
    optimized = [request for request in requests if request["samples"] and request["level"] != "disable"]
    assert [request["level"] for request in optimized if request["threads"] > 1] == ["all"]  # the served session
    runs = [(request["level"], len(request["samples"])) for request in optimized if request["threads"] == 1]
    assert sorted(runs) == sorted((level, len(result.coverage.samples)) for level in levels)


def test_a_costly_model_gets_fewer_samples_and_the_report_says_so():
    (result,) = ortcheck.check(write(text("g (float[1000,1000] x) => (float[1000,1000] y) { y = Neg(x) }"))).results
    assert [sample.origin for sample in result.coverage.samples].count("ordinary") == 3
    assert any("fewer samples" in note for note in result.notes)
