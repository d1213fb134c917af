"""What holds for every kind of check, on seeded choices of samples."""

from dataclasses import dataclass, field
from pathlib import Path

import halves
import numpy as np
import onnx
import outside
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import NORM_CONSTANTS, TODAY, norm, numbers, text, write
from spellings import UNUSUAL, model

import ortcheck

RANDOM = np.random.default_rng(0)
CENTRED = text(f"""g (float[N,8] x) => (float[N,8] y) <float[8,8] w = {numbers(64)}>
    {{ m = MatMul(x, w) mean = ReduceMean<axes=[1]>(m) y = Sub(m, mean) }}""")
OVER_THE_BATCH = CENTRED.replace("axes=[1]", "axes=[0,1]")
WRONG_IN_A_BRANCH = text(f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}, int64 one_row = {{8}}> {{
    size = Size(x) is_batch = Greater(size, one_row) y = If(is_batch) <
        then_branch = t () => (float[N,8] a) {{ {norm("x", "a", "four")} }},
        else_branch = e () => (float[N,8] b) {{ {norm("x", "b")} }}> }}""")
LAST_WINDOW = text("""g (float[1,1,T] x) => (float[1,1,?] y)
    { y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2], strides=[2]>(x) }""")
SQUARES = halves.around(halves.rms_norm("h", "z"))


def rows(count, scale=1):
    return scale * RANDOM.standard_normal((count, 8), "f4")


ONE_ROW, BATCHES = [rows(1), rows(1)], [rows(3), rows(2)]
QUIET, LOUD = [rows(4), rows(2)], [rows(4, 1000), rows(3, 2000)]
EVEN = [np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 2, 3, 4, 0]]])]  # a last window of 0 hides the wrong divisor
ODD = [np.float32([[[1, 2, 3, 4, 5]]]), np.float32([[[3, 2, 1]]])]


@dataclass(frozen=True)
class Question:
    """A model that passes on each `right` sample, and fails on each `wrong` one."""

    model: str
    right: list
    wrong: list
    options: dict = field(default_factory=dict)
    reference: str | None = None
    expected_from: str | None = None
    releases: tuple = (TODAY,)
    is_half: bool = False
    has_fix: bool = True


QUESTIONS = {
    "levels": Question(WRONG_IN_A_BRANCH, ONE_ROW, BATCHES),
    "levels with a tolerance": Question(WRONG_IN_A_BRANCH, ONE_ROW, BATCHES, {"atol": 1e-3}),
    "kernels": Question(LAST_WINDOW, EVEN, ODD, releases=("1.20.1",)),
    "releases": Question(LAST_WINDOW, EVEN, ODD, releases=("1.20.1", TODAY)),
    "expected": Question(OVER_THE_BATCH, ONE_ROW, BATCHES, expected_from=CENTRED, has_fix=False),
    "reference": Question(OVER_THE_BATCH, ONE_ROW, BATCHES, reference=CENTRED),
    "reference at batch 1": Question(OVER_THE_BATCH, ONE_ROW, BATCHES, reference=CENTRED.replace("[N,", "[1,")),
    "lossy reference": Question(SQUARES, QUIET, LOUD, reference=SQUARES, is_half=True),
    "float16": Question(SQUARES, QUIET, LOUD, {"tool": "float16"}),
    "float16 file": Question(SQUARES, QUIET, LOUD, {"tool": None}, is_half=True),
    "tool": Question(WRONG_IN_A_BRANCH, ONE_ROW, BATCHES, {"tool": "onnxsim"}),
}


def ask(runtime, question, samples, path=None, **options):
    options = {"tool": "none", "python": list(map(runtime, question.releases)), **question.options, **options}
    if question.reference:
        options["reference"] = write(question.reference, "reference.onnx")
    inputs = [{"x": x} for x in samples]
    if question.expected_from:
        framework = write(question.expected_from, "framework.onnx")
        options["expected"] = [{"y": outside.run(runtime(TODAY), framework, one)[0]} for one in inputs]
    if path is None:
        path = halves.converted(question.model, keep_io_types=True) if question.is_half else write(question.model)
    return ortcheck.check(path, inputs=inputs, **options)


def verdicts(report):
    return [result.verdict for result in report.results]


def assert_no_unexplained_difference(report):
    for result in report.results:
        for difference in result.differences if result.verdict == "pass" and not result.findings else ():
            size = getattr(difference, difference.limit_on)
            assert difference.limit is None or (size is not None and size <= difference.limit), difference


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_the_verdict_follows_the_worst_sample_in_any_order(runtime, question, data):
    pool = [*question.right, *question.wrong]
    chosen = data.draw(st.lists(st.integers(0, len(pool) - 1), min_size=2, max_size=3, unique=True))
    reordered = data.draw(st.permutations(chosen).filter(lambda order: order != chosen))
    fewer, first, second = (
        ask(runtime, question, [pool[i] for i in order], no_fix=True) for order in (chosen[:-1], chosen, reordered)
    )
    assert verdicts(first) == verdicts(second)
    assert not (fewer.exit_status and not first.exit_status)
    for order, report in ((chosen[:-1], fewer), (chosen, first)):
        assert report.exit_status == int(max(order) >= len(question.right))
        assert_no_unexplained_difference(report)


@pytest.mark.parametrize("name", [name for name, question in QUESTIONS.items() if question.has_fix])
@settings(max_examples=2, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 100), wrong=st.integers(0, 1))
def test_a_fixed_model_passes_its_own_command(runtime, name, seed, wrong):
    question = QUESTIONS[name]
    samples = [question.right[0], question.wrong[wrong]]
    fix = ask(runtime, question, samples, seed=seed, out="out").results[0].fixes[0]
    assert fix.unfixed == []
    onnx.save(onnx.load(Path("out", fix.model)), "fixed.onnx")
    again = ask(runtime, question, samples, Path("fixed.onnx"), seed=seed)
    assert again.exit_status == 0
    assert_no_unexplained_difference(again)


@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 100), spelling=st.sampled_from(sorted(UNUSUAL["Gelu"])))
def test_a_model_that_was_rewritten_to_fuse_passes_its_own_command(runtime, seed, spelling):
    options = {"python": runtime(TODAY), "require_fusion": ["Gelu"], "tool": "none", "seed": seed, "samples": 2}
    (result,) = ortcheck.check(write(model(UNUSUAL["Gelu"][spelling])), out="out", **options).results
    (fix,) = result.fixes
    assert ortcheck.check(Path("out", fix.model), **options).exit_status == 0
