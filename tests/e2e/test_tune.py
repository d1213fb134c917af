"""What `tune` says beside the options. Who wins a race is set here, so that no test depends on a clock."""

import json
from pathlib import Path

import numpy as np
import outside
import pytest
from models import TODAY, write
from spellings import GELU, UNUSUAL, model
from test_html import opened

import ortcheck
from ortcheck.batch import tuning
from ortcheck.report.render import tuning as words
from ortcheck.runtime.trial import Benchmark
from ortcheck.tune import rewritten, search
from ortcheck.variants.race import Rounds

X = {"x": np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)}
MISSED_GELU = model(UNUSUAL["Gelu"]["the gate halved first"])
OUT = Path("out")


def rounds(*seconds, was_busy=False, **others):
    figures = {"load": 1, "first_run": 1, "peak_bytes": 10**8}
    return Rounds(
        [Benchmark(**{**figures, "latencies": [one], "runs_per_second": 1 / one, **others}) for one in seconds],
        was_busy,
    )


STEADY, QUICK, BUSY = rounds(2, 2, 2), rounds(1, 1, 1), rounds(1, 7, 2, 8, 2)


@pytest.fixture
def tuned(runtime, monkeypatch):
    def run(source, *, options=STEADY, rewrite=STEADY, special=lambda _: None, **given):
        monkeypatch.setattr(search, "race", lambda rivals, *_: {one: special(one) or options for one in rivals})
        monkeypatch.setattr(rewritten, "race", lambda *_: {"original": STEADY, "rewritten": rewrite})
        given = {"python": runtime(TODAY), "samples": 1, **given}
        return tuning.tune(write(source), given, OUT, lambda _: None)[0]

    return run


def test_the_profile_is_of_the_optimized_graph_and_is_drawn(tuned):
    result = tuned(model(GELU))
    assert {operator.name: operator.nodes for operator in result.operators} == {"Sin": 1, "Gelu": 1, "Neg": 1}
    assert (len(result.slowest_nodes), result.rewrite) == (3, None)
    assert words.gain(result) == "no other options are measurably faster"
    with opened() as page:
        assert page.locator(".chart .bar rect").count() == 6


def test_a_rewritten_model_is_offered_only_if_it_wins(tuned, runtime):
    assert tuned(MISSED_GELU, rewrite=QUICK).rewrite.model == "model.fixed.onnx"
    fixed = OUT / "model.fixed.onnx"
    want = outside.run(runtime(TODAY), "model.onnx", X, level="disable")
    assert outside.agree(want, outside.run(runtime(TODAY), fixed, X))
    gate = {"session": OUT / "session.fixed.json", "require_fusion": "Gelu", "samples": 1}
    assert ortcheck.check(fixed, python=runtime(TODAY), **gate).exit_status == 0

    result = tuned(MISSED_GELU)
    assert words.rewrite(result).endswith("100% of this speed, which is no measurable gain.")
    assert result.rewrite.model is None
    assert {kept.name for kept in result.kept} == {"model.fixed.onnx", "session.fixed.json"}


def test_files_of_the_user_keep_only_the_page_from_being_written(tuned):
    OUT.mkdir()
    for name in ("model.fixed.onnx", "report.html"):
        (OUT / name).write_text("mine")
    result = tuned(MISSED_GELU, rewrite=QUICK)
    assert (result.page, result.rewrite.model) == (None, "new/model.fixed.onnx")
    assert [(OUT / name).read_text() for name in ("model.fixed.onnx", "report.html")] == ["mine", "mine"]


def test_a_busy_machine_gives_no_answer(tuned):
    result = tuned(model(GELU), options=BUSY)
    assert not result.is_conclusive
    assert "vary too much" in words.gain(result)


def test_errors_are_on_the_given_samples_and_in_the_unit_of_the_tolerance(tuned, runtime):
    small = {"x": X["x"] / 20}  # where the approximation is far better than on a generated sample
    np.savez("in.npz", **small)
    source = model(GELU).replace("Sin(x)", "Abs(x)")
    result = tuned(source, inputs="in.npz", samples=None, atol=0.01)
    (lossy,) = (candidate for candidate in result.candidates if "gelu" in candidate.name)
    (want,) = outside.run(runtime(TODAY), "model.onnx", small, level="disable")
    (got,) = outside.run(runtime(TODAY), "model.onnx", small, config={"optimization.enable_gelu_approximation": "1"})
    assert lossy.absolute_error == pytest.approx(np.abs(got - want).max(), rel=0.1)
    assert words.error(result, lossy) == f"{lossy.absolute_error:.1g}"
    assert "on 1 given sample, absolute" in words.about_errors(result)


@pytest.mark.parametrize(
    ("goal", "chosen"),
    [
        ("latency", "level basic"),
        ("throughput", "no memory pattern"),
        ("memory", "no arena"),
        ("startup", "session.disable_prepacking"),
    ],
)
def test_each_goal_chooses_by_its_own_figure(tuned, goal, chosen):
    def special(options):
        if options.level == "basic":
            return rounds(1, 1, 1, runs_per_second=0.5)
        if not options.has_mem_pattern:
            return rounds(2, 2, 2, runs_per_second=9)
        if not options.has_arena:
            return rounds(2, 2, 2, peak_bytes=10**7)
        return rounds(2, 2, 2, load=0.1) if ("session.disable_prepacking", "1") in options.config else None

    result = tuned(model(GELU), special=special, goal=goal, concurrency=2)
    assert [candidate.name for candidate in result.candidates if candidate.is_chosen] == [chosen]
    assert words.gain(result).startswith(f'"{chosen}" wins: ')
    assert "e+" not in words.gain(result)
    with opened() as page:
        assert page.locator("circle.chosen").count() == 1


def test_a_thread_count_is_stored_with_its_cores_and_never_chosen_on_a_busy_machine(tuned, monkeypatch):
    monkeypatch.setattr("ortcheck.tune.candidates.cores", lambda: 2)
    tuned(model(GELU), special=lambda options: QUICK if options.threads == 2 else None)
    stored = json.loads((OUT / "session.json").read_text())
    assert (stored["intra_op_threads"], stored["cores"]) == (2, 2)

    result = tuned(
        model(GELU),
        options=rounds(2, 2, 2, was_busy=True),
        special=lambda options: QUICK if options.threads == 2 else None,
    )
    assert (result.is_conclusive, result.session.intra_op_threads) == (False, None)
    assert words.gain(result).startswith("not conclusive")


def test_every_candidate_is_really_measured_on_all_given_samples(tune):
    for number in range(3):
        np.savez(f"in{number}.npz", x=X["x"] * (number + 1))
    result = tune(write(model(GELU)), "--inputs", "in*.npz", "--goal", "throughput", "--concurrency", "3")
    assert (result["timed_samples"], result["concurrency"], result["cores"] > 0) == (3, 3, True)
    for candidate in result["candidates"]:
        assert 0 < candidate["milliseconds"][0] <= candidate["p95_milliseconds"] * 1.001
        assert min(candidate[key] for key in ("runs_per_second", "load_milliseconds", "peak_megabytes")) > 0
