"""One fixed model holds the remedies of all checks, and is never worse than the original."""

from pathlib import Path

import halves
import numpy as np
import outside
import pytest
from models import NORM_CONSTANTS, TODAY, check_text, norm, numbers, text, write
from pairs import check_pair

import ortcheck

WRONG_NORM = norm("x", "a", "four")
MISSED_NORM = norm("t", "y").replace("Pow(y_sub, two)", "Mul(y_sub, y_sub)")
INT32_INDICES = """at = Constant<value=int32[1,1] {0}>() row = ReduceMax<axes=[0]>(a) s = ScatterND(a, at, row)"""
X = {"x": np.random.default_rng(0).standard_normal((3, 8), "f4")}


def model(body, constants=""):
    return text(f"g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}{constants}> {{ {body} }}")


def test_an_export_fault_an_optimizers_fault_and_a_missed_fusion_get_one_model(runtime):
    path = write(model(f"{WRONG_NORM} {INT32_INDICES} t = Tanh(s) {MISSED_NORM}"))
    options = {"python": runtime(TODAY), "require_fusion": ["LayerNorm"], "tool": "none", "inputs": X}
    (result,) = ortcheck.check(path, out="out", **options).results
    (fix,) = result.fixes
    assert (result.verdict, len(fix.edits), fix.unfixed) == ("broken", 3, [])
    assert ortcheck.check("out/model.fixed.onnx", **options).exit_status == 0

    right = write(
        model(f"{WRONG_NORM} {INT32_INDICES.replace('int32', 'int64')} t = Tanh(s) {MISSED_NORM}"), "right.onnx"
    )
    want = outside.run(runtime(TODAY), right, X, level="disable")
    assert outside.agree(want, outside.run(runtime(TODAY), "out/model.fixed.onnx", X))


def test_the_line_that_offers_a_partial_fix_says_what_is_left(runtime):
    traced = "[join] y = Concat<axis=1>(token, a)"
    source = model(f"{WRONG_NORM} {traced}", f", float[1,2] token = {numbers(2)}").replace("[N,8] y", "[N,10] y")
    done = outside.command(write(source), "--dim", "N=1,4", "--python", runtime(TODAY), "--tool", "none")
    screen = " ".join(done.stdout.split())
    assert "A partial fix, verified on" in screen and "Not fixed: The model fails at join" in screen
    assert "Ship" not in screen
    assert "Not fixed: The model fails at join" in Path("model.ortcheck/report.html").read_text()
    one = {"x": X["x"][:1]}
    want = outside.run(runtime(TODAY), "model.onnx", one, level="disable")
    assert outside.agree(want, outside.run(runtime(TODAY), "model.ortcheck/model.fixed.onnx", one))


def test_the_float16_file_is_made_from_the_fixed_model(runtime):
    body = f"{WRONG_NORM} large = Mul(a, thousand) {halves.rms_norm('large', 'y')}"
    result = check_text(model(body, ", float thousand = {1000}"), runtime(TODAY), X, tool="float16", no_fix=False)
    own, half = result.fixes
    assert (half.unfixed, "started from model.fixed.onnx" in half.edits) == ([], True)
    assert [left.startswith("In float16") for left in own.unfixed] == [True]
    (want,) = outside.run(runtime(TODAY), "model.onnx", X, level="disable")
    (got,) = outside.run(runtime(TODAY), Path("model.ortcheck", half.model), X)
    np.testing.assert_allclose(got, want, atol=0.02)


def test_a_float16_conversion_must_load_with_default_options(runtime):
    result = check_text(model(norm("x", "y")), runtime(TODAY), X, tool="float16", no_fix=False)
    (finding,), (fix,) = result.findings, result.fixes
    assert (finding.stage, finding.kind, finding.culprits) == ("float16", "load-error", ["LayerNormFusionL1"])
    assert outside.run(runtime(TODAY), Path("model.ortcheck", fix.model), X) is not None


def test_a_tools_result_must_be_right_with_default_options(runtime):
    """A node that nothing reads keeps the norm from being fused wrongly, until the tool removes it."""
    source = model(f"{norm('x', 'y', 'four')} unused = Neg(y_pow)")
    assert check_text(source, runtime(TODAY), X).verdict == "pass"
    result = check_text(source, runtime(TODAY), X, tool="onnxsim", no_fix=False)
    (finding,), (fix,) = result.findings, result.fixes
    assert (finding.stage, finding.level, finding.culprits) == ("onnxsim", "all", ["LayerNormFusionL1"])
    want = outside.run(runtime(TODAY), "model.onnx", X)
    assert outside.agree(want, outside.run(runtime(TODAY), Path("model.ortcheck", fix.model), X))


@pytest.mark.parametrize("inputs", [None, {"x": np.random.default_rng(0).standard_normal((1, 4, 8), "f4")}])
def test_a_replacement_that_freezes_the_batch_is_not_offered(inputs):
    reference = text("""g (float[1,4,8] x) => (float[1,8] y) <int64[1] first = {0}>
        { h = Tanh(x) m = ReduceMax<axes=[0,1], keepdims=0>(h) y = Unsqueeze(m, first) }""")
    converted = text("g (float[N,4,8] x) => (float[N,8] y) { h = Tanh(x) y = ReduceMean<axes=[1], keepdims=0>(h) }")
    result = check_pair(converted, reference, inputs)
    assert (result.verdict, result.fixes, Path("out/model.fixed.onnx").exists()) == ("fault", [], False)


def test_no_fix_is_offered_that_gives_nan_where_the_original_gave_numbers(runtime):
    result = check_text(model(norm("x", "y", "five"), ", float five = {5}"), runtime(TODAY), X, no_fix=False)
    assert (result.verdict, result.fixes) == ("fault", [])
    assert any("gives NaN" in note for note in result.notes)


def test_an_alarm_that_only_the_fault_raises_is_fixed_though_it_then_never_changes(runtime):
    body = f"x = Mul(raw, hundred) {WRONG_NORM} unit = Abs(a) y = Greater(unit, limit)"
    source = text(f"""g (float[N,8] raw) => (bool[N,8] y)
        <float[8] gain = {{1,1,1,1,1,1,1,1}}, float four = {{4}}, float hundred = {{100}},
        float[8] shift = {{0,0,0,0,0,0,0,0}}, float eps = {{1e-5}}, float limit = {{1.5}}> {{ {body} }}""")
    inputs = [{"raw": np.random.default_rng(seed).standard_normal((3, 8), "f4")} for seed in range(4)]
    path = write(source)
    (result,) = ortcheck.check(path, inputs=inputs, python=runtime(TODAY), tool="none", out="out").results
    (fix,) = result.fixes
    assert outside.run(runtime(TODAY), path, inputs[0])[0].any()
    assert not outside.run(runtime(TODAY), Path("out", fix.model), inputs[0])[0].any()
