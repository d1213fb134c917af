"""`--tool float16`, and models that are float16 already."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from halves import (
    FUNCTION,
    HARMED,
    LARGE,
    OVERFLOW,
    UNHARMED,
    X,
    around,
    converted,
    error_in_numpy,
    four_bit_layers,
    rms_norm,
)
from models import SAMPLES, TODAY, text, write
from onnxruntime.transformers.float16 import convert_float_to_float16
from test_hostile_names import HOSTILE, MARK
from test_html import opened

import ortcheck

FIXED = Path("out/model.float16.fixed.onnx")


def checked(model, inputs=X, **options):
    if inputs:
        np.savez("in.npz", **inputs)
        options["inputs"] = "in.npz"
    path = write(model) if isinstance(model, str | onnx.ModelProto) else model
    (result,) = ortcheck.check(path, **{"tool": "float16", "out": "out", **options}).results
    return result


def remade(recipe):
    subprocess.run([sys.executable, "-c", recipe], check=True)
    return onnx.load("optimized.onnx")


@pytest.mark.parametrize("name", HARMED)
def test_a_fault_is_named_with_its_cause_and_repaired(name):
    source, trouble, node, figures = HARMED[name]
    result = checked(source)
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.severity) == ("fault", "float16", "error")
    assert (finding.culprits, finding.nodes[0]) == ([trouble], node)
    assert figures in finding.explanation

    (fix,) = result.fixes
    assert fix.new_samples > 0
    assert error_in_numpy("model.onnx", converted(source)) > 0.03
    assert error_in_numpy("model.onnx", FIXED) < 0.01
    original, fixed = onnx.load("model.onnx"), onnx.load(FIXED)
    onnx.checker.check_model(fixed, full_check=True)
    assert (fixed.graph.input, fixed.graph.output) == (original.graph.input, original.graph.output)
    assert "y" not in fix.node_block_list


@pytest.mark.parametrize("name", UNHARMED)
def test_what_reaches_no_output_is_no_fault(name):
    result = checked(UNHARMED[name])
    assert (result.verdict, result.findings, result.notes) == ("pass", [], [])
    assert 0 < result.tools[0].float16.error < 0.01


def test_a_fault_is_found_with_no_inputs_and_the_recipe_makes_the_fix_again():
    (fix,) = checked(OVERFLOW, inputs=None).fixes
    assert fix.node_block_list == ["z_square", "z_mean", "z_safe", "z_root"]
    again, fixed = remade(fix.recipe).graph, onnx.load(FIXED).graph
    assert (again.node, again.initializer) == (fixed.node, fixed.initializer)


def test_an_overflow_that_moves_the_output_only_a_little_is_a_fault():
    faint = around(f"{LARGE} {rms_norm('large', 'n')} part = Div(n, hundred) both = Add(part, part) z = Add(h, both)")
    assert 0.01 < error_in_numpy(write(faint), converted(faint)) < 0.03
    assert [finding.culprits for finding in checked(faint).findings] == [["overflow"]]
    assert checked(faint, atol=0.2).verdict == "pass"


def test_the_rounding_of_a_product_with_weights_is_a_trade_off():
    source = around("grown = Mul(h, hundred) z = Cos(grown)")
    result = checked(source)
    assert 0.03 < error_in_numpy("model.onnx", converted(source)) < 0.1
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("pass", ["precision"])
    assert checked(source, strict=True).fixes


def test_alike_sites_are_one_finding_and_one_just_under_the_limit_is_kept_too():
    def norm(x, y, gain):
        return f"{y}_gain = Constant<value=float {{{gain}}}>() {y}_in = Mul({x}, {y}_gain) {rms_norm(f'{y}_in', y)}"

    source = around(" ".join([norm("h", "a", 1000), norm("a", "b", 2000), norm("b", "c", 70), norm("c", "z", 1)]))
    result = checked(source)
    (finding,) = result.findings
    assert finding.explanation.startswith("This happens in 2 similar places. The worst is b_square: squares reach")
    kept = result.fixes[0].node_block_list
    assert "c_square" in kept and "z_square" not in kept and "c_square" not in finding.nodes


def test_a_pass_tells_the_headroom_and_doubts_generated_inputs():
    done = outside.command(write(UNHARMED["a norm that fits"]), "--tool", "float16", "--out", "out")
    assert done.returncode == 0
    assert "check with real --inputs" in " ".join(done.stdout.split())

    run = checked(UNHARMED["a norm that fits"]).tools[0].float16
    weight = onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[-2])
    assert run.headroom == pytest.approx(65504 / np.square(X["x"] @ weight).max(), rel=1e-3)


def test_a_conversion_that_does_not_load_is_found_and_repaired():
    result = checked(around(f"{LARGE} z = local.Norm(large)", functions=FUNCTION))
    assert [finding.kind for finding in result.findings] == ["load-error", "values"]
    assert result.fixes[0].recipe is None and "converter cannot write" in result.notes[0]
    assert error_in_numpy("model.onnx", FIXED) < 0.01


def test_the_nodes_of_a_function_are_rounded_too():
    function = '<domain: "local", opset_import: ["": 17]> Size (p) => (a) { s = Mul(p, p) a = Sqrt(s) }'
    (finding,) = checked(around(f"{LARGE} z = local.Size(large)", functions=function)).findings
    assert (finding.kind, finding.nodes) == ("values", ["z/s", "z"])


@pytest.mark.parametrize("keeps_io", [True, False])
def test_an_overflow_in_a_float16_model_is_an_error_on_given_samples_and_a_warning_on_generated_ones(keeps_io):
    half = converted(OVERFLOW, keep_io_types=keeps_io)
    inputs = X if keeps_io else {"x": X["x"].astype(np.float16)}
    by_default = checked(half, inputs, tool=None)
    (error,) = [finding for finding in by_default.findings if finding.stage == "float16"]
    assert (by_default.verdict, error.severity, error.nodes[0]) == ("fault", "error", "z_square")
    assert [fix.model for fix in by_default.fixes] == [FIXED.name]
    assert checked(half, inputs, tool="none").findings == []

    generated = checked(half, None, tool=None)
    (warning,) = [finding for finding in generated.findings if finding.stage == "float16"]
    assert (generated.verdict, warning.severity, generated.fixes) == ("pass", "warning", [])
    assert checked(half, None, tool=None, strict=True).verdict == "fault"

    assert checked(half, inputs).verdict == "fault"
    with np.errstate(all="ignore"):
        (want,) = onnx.reference.ReferenceEvaluator(onnx.parser.parse_model(OVERFLOW)).run(None, X)
        (got,) = onnx.reference.ReferenceEvaluator(str(FIXED)).run(None, inputs)
    assert got.dtype == inputs["x"].dtype
    np.testing.assert_allclose(got, want, atol=0.02)
    assert checked(FIXED.rename("fixed.onnx"), inputs).verdict == "pass"


def test_the_converters_own_rounding_between_blocked_nodes_is_found():
    half = converted(
        OVERFLOW.replace("z_square =", "[S] z_square =").replace("z_mean =", "[M] z_mean ="), node_block_list=["S", "M"]
    )
    result = checked(half)
    assert result.findings[0].culprits == ["overflow"]
    assert error_in_numpy(write(OVERFLOW), FIXED) < 0.01


@pytest.mark.parametrize(
    "middle",
    [
        "made = Cast<to=1>(n) wider = Neg(made)",
        "wider = RandomNormal<shape=[4]>()",
        "size = Shape(x) wider = ConstantOfShape(size)",
    ],
)
def test_a_float16_file_with_float32_left_in_it_is_repaired(middle):
    source = text(f"g (float16[4] x, int64[4] n) => (float16[4] y) {{ {middle} y = Add(x, wider) }}")
    result = checked(source, inputs=None, tool=None)
    (finding,) = result.findings
    assert (result.verdict, finding.kind) == ("broken", "load-error")
    assert "the node still outputs float32" in finding.explanation
    inputs = {"x": np.ones(4, np.float16), "n": np.arange(4)}
    assert outside.run(sys.executable, "out/model.fixed.onnx", inputs)[0].dtype == np.float16


CLOSE = {"x": np.array([[1, 1.0001, 0, 0]], np.float32)}


def test_a_label_that_a_tie_tips_is_no_fault():
    source = text("g (float[1,4] x) => (int64[1] y) { h = Relu(x) y = ArgMax<axis=1, keepdims=0>(h) }")
    assert error_in_numpy(write(source), converted(source), CLOSE) == 1
    assert checked(source, CLOSE).verdict == "pass"


def test_values_that_a_tie_changes_cannot_be_judged():
    source = text("""g (float[1,4] x) => (float[1] y) <float[4] table = {1, 2, 3, 4}> {
        best = ArgMax<axis=1, keepdims=0>(x) t = Gather(table, best) s = ReduceSum<keepdims=0>(x) y = Mul(t, s) }""")
    result = checked(source, CLOSE)
    assert (result.verdict, result.findings) == ("unchecked", [])
    assert "flips a close decision" in result.reason


def test_ids_that_pass_through_floats_are_no_tie():
    source = text("g (int64[40] x) => (int64[40] y) { f = Cast<to=1>(x) r = Relu(f) y = Cast<to=7>(r) }")
    result = checked(source, {"x": np.arange(30_000, 30_040)})
    assert (result.verdict, result.findings[0].nodes) == ("fault", ["f", "r"])


def test_a_release_that_will_not_round_is_no_pass(runtime):
    result = checked(OVERFLOW, python=runtime("1.14.1"))
    assert result.verdict == "unchecked"
    assert "cannot be made to round" in result.reason


def test_an_old_release_without_onnx_is_checked(runtime):
    result = checked(OVERFLOW, python=runtime("1.17.3"))
    assert (result.verdict, result.fixes[0].proved_on) == ("fault", ["1.17.3"])


def test_the_sample_convnext_overflows_in_both_its_norms(runtime):
    gate = ["--inputs", SAMPLES / "photos", "--tool", "float16", "--require-fusion", "BiasGelu"]
    done = outside.command(SAMPLES / "convnext_loud.onnx", *gate, "--python", runtime(TODAY), "--out", "out")
    assert done.returncode == 1
    (result,) = json.loads(Path("out/report.json").read_text())["results"]
    assert [finding["nodes"][0].split("/")[2] for finding in result["findings"]] == ["norm", "grn"]
    assert not any(name.endswith(("Conv", "MatMul")) for name in result["fixes"][0]["node_block_list"])
    with opened() as page:
        assert page.locator(".ranges .off").count() == 4 + 1  # the sites, and the key


def test_a_name_stays_text_in_the_recipe_and_the_page():
    model = onnx.parser.parse_model(OVERFLOW)
    square, mean = model.graph.node[2:4]
    square.name = square.output[0] = mean.input[0] = HOSTILE
    (fix,) = checked(model).fixes
    assert HOSTILE in {node.name for node in remade(fix.recipe).graph.node}
    with opened() as page:
        assert MARK in page.inner_text("article")


def test_a_pass_writes_the_file_that_was_tested():
    result = checked(UNHARMED["a norm that fits"])
    assert result.tested_files == ["model.float16.onnx"]
    assert 0 < error_in_numpy("model.onnx", "out/model.float16.onnx") < 0.01
    assert checked(OVERFLOW).tested_files == [] and not Path("out/model.float16.onnx").exists()


def test_the_rest_of_a_file_with_one_float16_table_is_converted():
    table = "table = Constant<value=float16[2,8] {15360,15360,15360,15360,15360,15360,15360,15360,0,0,0,0,0,0,0,0}>()"
    lookup = "signs = Greater(h, zero) ids = Cast<to=7>(signs) rows = Gather(table, ids) wide = Cast<to=1>(rows)"
    source = around(f"""{table} {lookup} gate = ReduceMean<axes=[-1], keepdims=0>(wide)
        {LARGE} {rms_norm("large", "n")} z = Add(n, gate)""")
    result = checked(source)
    assert (result.verdict, result.findings[0].culprits) == ("fault", ["overflow"])
    assert result.tools[0].float16.was_converted


def test_a_float16_file_is_checked_beside_a_named_tool():
    result = checked(converted(OVERFLOW), tool="onnxsim", no_fix=True)
    assert (result.verdict, result.findings[0].stage) == ("fault", "float16")


FEATURES = {"x": np.random.default_rng(1).standard_normal((3, 64), "f4")}


def test_the_8_bit_rounding_inside_a_4_bit_matmul_is_not_taken_for_float16_error():
    result = checked(four_bit_layers(), FEATURES)
    assert (result.verdict, result.findings) == ("pass", [])


def test_a_float16_fix_keeps_the_accuracy_level_of_a_4_bit_matmul():
    inputs = {"x": 500 * FEATURES["x"]}
    result = checked(four_bit_layers("s = Mul(x, x) r = Sqrt(s) c = Div(x, r) h0 = Tanh(c)"), inputs)
    assert (result.verdict, result.findings[0].culprits) == ("fault", ["overflow"])
    products = [node for node in onnx.load(FIXED).graph.node if node.op_type == "MatMulNBits"]
    assert [onnx.helper.get_node_attr_value(node, "accuracy_level") for node in products] == [4] * 4


def test_a_4_bit_matmul_that_is_wrong_only_in_float16_is_found_in_the_conversion_and_in_the_file(runtime):
    model = four_bit_layers(shares_scales=True)
    (want,) = outside.run(runtime(TODAY), write(model), FEATURES)
    assert checked(model, FEATURES, python=runtime(TODAY)).verdict == "fault"

    half = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    result = checked(half, FEATURES, python=runtime(TODAY), tool="none", out="half")
    assert (result.verdict, result.findings[0].nodes) == ("broken", [f"layer{i}" for i in range(4)])
    (got,) = outside.run(runtime(TODAY), "half/model.fixed.onnx", FEATURES)
    assert np.linalg.norm(got - want) < 0.5 * np.linalg.norm(want)  # `want` has the 8-bit rounding
