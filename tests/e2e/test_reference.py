"""`--reference`, for files that are meant to give the same results."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import TODAY, numbers, text, write
from onnx import helper
from pairs import WIDTH, X, blocks, check_pair, node, operators, outputs, relative_l2, renamed, with_weights

import ortcheck

FIXED = "out/model.fixed.onnx"
ORDER = np.random.default_rng(0).permutation(WIDTH)


def permuted(model):
    """Tensors of one name rightly hold other values."""
    return with_weights(model, w_up1=lambda w: w[:, ORDER], w_down1=lambda w: w[ORDER])


def rescaled(model):
    return with_weights(model, w_up2=lambda w: 3 * w, w_down2=lambda w: w / 3)


def test_a_healthy_conversion_passes_with_its_figure():
    result = check_pair(rescaled(permuted(blocks())), blocks(), inputs=None)
    assert (result.verdict, result.findings) == ("pass", [])
    figure = next(found for found in result.differences if found.against == "reference")
    assert figure.output == "y" and 0 < figure.error < 1e-5 and figure.limit is None


@pytest.mark.parametrize(
    "spoil",
    [lambda w: 1.01 * w, lambda w: w[::-1], lambda w: 0 * w],
    ids=["faint", "gross", "a branch is lost"],
)
def test_a_wrong_weight_is_named_in_both_files_though_no_name_is_shared(spoil):
    result = check_pair(renamed(with_weights(blocks(), w_down1=spoil)), blocks())
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.kind) == ("fault", "reference", "values")
    assert (finding.nodes, finding.reference_nodes) == (["DOWN1", "down1"], ["down1"])
    assert [drawing.title for drawing in finding.drawings] == ["In the reference", "In your file"]
    assert relative_l2(FIXED) < 1e-6
    assert sum(one.name.startswith("reference/") for one in onnx.load(FIXED).graph.node) == 1


def test_healthy_rewrites_between_faults_are_neither_blamed_nor_undone():
    converted = with_weights(rescaled(permuted(blocks(4))), w_up0=lambda w: w[::-1], w_down3=lambda w: -w)
    (finding,) = check_pair(converted, blocks(4)).findings
    assert finding.nodes == ["up0", "down3"]
    assert relative_l2(FIXED) < 1e-6
    assert {"up1", "down1", "up2", "down2"} <= {one.name for one in onnx.load(FIXED).graph.node}


def test_alike_faults_are_one_finding_and_all_are_repaired():
    converted = blocks()
    for i in range(3):
        node(converted, f"norm{i}").attribute.append(helper.make_attribute("epsilon", 1e-2))
    (finding,) = check_pair(renamed(converted), blocks()).findings
    assert finding.reference_nodes == ["norm0", "norm1", "norm2"]
    assert relative_l2(FIXED) < 1e-6


def test_a_tolerance_decides_in_place_of_the_noise():
    converted = with_weights(blocks(), w_down1=lambda w: 1.001 * w)
    assert check_pair(converted, blocks(), atol=0.1).verdict == "pass"
    assert check_pair(converted, blocks(), atol=1e-4).findings[0].nodes == ["down1"]


@pytest.mark.parametrize("is_annotated", [True, False], ids=["does not load", "does not run"])
def test_a_file_that_fails_is_located_and_repaired(is_annotated):
    converted = with_weights(blocks(), w_up1=lambda w: w[:, :-1])  # it is the next product that fails
    if not is_annotated:
        converted.graph.input[0].type.tensor_type.ClearField("shape")
    result = check_pair(renamed(converted), blocks())
    finding = next(found for found in result.findings if found.stage == "reference")
    assert finding.kind == ("load-error" if is_annotated else "run-error")
    assert finding.reference_nodes == ["up1", "relu1", "down1"]
    assert relative_l2(FIXED) < 1e-6


def test_a_size_that_a_new_export_froze_is_a_fault():
    body = "g (float[N,4] x) => (float[N,4] y) <int64[3] s = {%d, 2, 2}, int64[2] t = {-1, 4}>"
    body += "{ h = Tanh(x) [split] a = Reshape(h, s) b = Softmax(a) y = Reshape(b, t) }"
    result = check_pair(text(body % 1), text(body % -1), inputs=None)
    assert any(found.stage == "reference" and found.nodes == ["split"] for found in result.findings)
    batch = {"x": np.arange(28, dtype=np.float32).reshape(7, 4) / 20}
    assert relative_l2(FIXED, inputs=batch) < 1e-6


def test_a_changed_shape_is_located():
    body = "g (float[1,1,H,W] x) => (float[?,?,?,?] y) { h = Tanh(x) [pool] p = MaxPool<kernel_shape=[2,2], %s>(h)"
    body += " e = Exp(p) y = Sqrt(e) }"
    (finding,) = check_pair(text(body % "strides=[1,1]"), text(body % "strides=[2,2]"), inputs=None).findings
    assert (finding.kind, finding.nodes) == ("shape", ["pool"])


def test_nodes_are_replaced_across_opsets():
    old = "g (float[N,4] x) => (float[N,1] y) { h = Tanh(x) [mean] m = ReduceMean<axes=[1]>(h) y = Exp(m) }"
    new = "g (float[N,4] x) => (float[N,1] y) <int64[1] a = {1}> { h = Tanh(x) [most] m = ReduceMax(h, a) y = Exp(m) }"
    inputs = {"x": X["x"][0, :, :4]}
    assert check_pair(text(new, 18), text(old, 13), inputs).findings[0].nodes == ["most", "mean"]
    assert relative_l2(FIXED, inputs=inputs) < 1e-6 and onnx.load(FIXED).opset_import[0].version == 18


def test_nodes_that_the_opset_lacks_give_a_finding_and_no_fix():
    old = text("g (float[N,4] x) => (float[N,4] y) { h = Tanh(x) [relu] y = Relu(h) }", 13)
    new = text("g (float[N,4] x) => (float[N,4] y) { h = Tanh(x) [gelu] y = Gelu(h) }", 20)
    result = check_pair(old, new, inputs=None)
    assert (result.verdict, result.findings[0].nodes, result.fixes) == ("fault", ["relu", "gelu"], [])
    assert any("from opset 20 to 13" in note for note in result.notes) and not Path(FIXED).exists()


def test_a_fault_in_a_branch_or_a_function_is_repaired():
    body = f"""g (float[N,4] x, bool c) => (float[N,4] y) <float[4,4] w = {numbers(16)}> {{
        h = local.Act(x) [choice] z = If(c) <then_branch = a () => (float[N,4] p) {{ p = %s(h) }},
        else_branch = b () => (float[N,4] q) {{ q = MatMul(h, w) }}> y = Sigmoid(z) }}
        <domain: "local", opset_import: ["": 17]> Act (u) => (v) {{ v = %s(u) }}"""
    converted, reference = (text(body % ops, domains=', "local": 1') for ops in (("Cos", "Relu"), ("Sin", "Tanh")))
    result = check_pair(converted, reference, inputs=None)
    assert "choice" in [name for finding in result.findings for name in finding.nodes]
    for choice in (True, False):
        assert relative_l2(FIXED, inputs={"x": X["x"][0, :, :4], "c": np.array(choice)}) < 1e-6


def test_the_fixed_model_is_right_at_every_level_too(runtime):
    body = "g (float[8,4] x, float[8] v) => (float[4] y) { t = Transpose(x) m = MatMul(t, v) [act] y = %s(m) }"
    result = check_pair(text(body % "Neg"), text(body % "Identity"), inputs=None, python=runtime(TODAY))
    assert {finding.stage for finding in result.findings} == {"session", "reference"}
    (fix,) = result.fixes
    assert fix.session is None and len(fix.edits) > 1
    again = ortcheck.check(FIXED, reference="reference.onnx", python=runtime(TODAY), tool="none")
    assert again.exit_status == 0


def test_one_fixed_model_serves_several_runtimes(runtime):
    converted = write(with_weights(blocks(), w_up1=lambda w: w[::-1]))
    pythons = [runtime("1.23.2"), runtime(TODAY)]
    report = ortcheck.check(
        converted, reference=write(blocks(), "reference.onnx"), python=pythons, out="out", samples=2
    )
    assert [result.fixes[0].proved_on for result in report.results] == [["1.23.2", TODAY]] * 2
    assert relative_l2(FIXED) < 1e-6


def test_what_only_an_edge_sample_shows_is_a_warning_unless_strict():
    guarded = (
        "g (float[N,4] x) => (float[N,4] y) <float e = {1e-20}> { a = Abs(x) [guard] s = Add(a, e) y = Div(x, s) }"
    )
    bare = "g (float[N,4] x) => (float[N,4] y) { a = Abs(x) y = Div(x, a) }"
    result = check_pair(text(bare), text(guarded), inputs=None)
    assert result.verdict == "pass" and "guard" in result.findings[0].reference_nodes
    assert check_pair(text(bare), text(guarded), inputs=None, strict=True).verdict == "fault"
    assert operators(FIXED).count("Add") == 1


def test_random_nodes_draw_alike_under_other_names():
    body = "g (float[N,4] x) => (float[N,4] y) { [%s] n = RandomNormalLike(x) y = Add(x, n) }"
    assert check_pair(text(body % "new"), text(body % "old"), inputs=None).verdict == "pass"


def test_inputs_and_outputs_pair_by_order_and_across_widths():
    reference = text("g (int64[N] ids, double[N] w, float[1] unread) => (double[N] out)"
                     "{ c = Cast<to=11>(ids) out = Mul(c, w) }")  # fmt: skip
    converted = "g (int32[N] a, float[N] b) => (float[N] y) { c = Cast<to=1>(a) y = %s(c, b) }"
    result = check_pair(text(converted % "Mul"), reference, inputs=None)
    assert result.verdict == "pass"
    assert (
        "a with ids, b with w, y with out" in result.notes[0]
        and "a (int32, but int64 in the reference)" in result.notes[1]
    )

    assert check_pair(text(converted % "Add"), reference, inputs=None).verdict == "fault"
    (got,) = outputs(FIXED, {"a": np.array([2], np.int32), "b": np.array([4], np.float32)})
    assert (got.dtype, got.tolist()) == (np.float32, [8])


def test_an_output_that_is_too_narrow_does_not_pass():
    body = "g (float[N] x) => (%s[N] y) <float k = {1e5}> { m = Mul(x, k) w = Cast<to=7>(m) y = Cast<to=%d>(w) }"
    result = check_pair(text(body % ("int16", 5)), text(body % ("int64", 7)), {"x": np.ones(3, np.float32)})
    assert (
        result.verdict == "fault" and "cannot hold the reference's values of up to 1e+05" in result.findings[0].message
    )
    assert not result.fixes


@pytest.mark.parametrize(
    "other",
    [
        "g (float[N,5] x) => (float[N,5] y) { y = Neg(x) }",
        "g (int64[N,4] x) => (int64[N,4] y) { y = Neg(x) }",
        "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Neg(x) z = Abs(x) }",
    ],
)
def test_interfaces_that_cannot_be_paired_are_refused_with_both_shown(other):
    with pytest.raises(ValueError, match=r"model has \(x: float32\[N,4\]\) -> .* and the reference has \(x: "):
        check_pair(text("g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }"), text(other), inputs=None)
    assert not Path("out/report.json").exists()


def test_a_reference_with_fixed_sizes_decides_them():
    body = "g (float[%s] x) => (float[?,?] y) { y = Tanh(x) }"
    assert check_pair(text(body % "N,C"), text(body % "11,13"), inputs=None).verdict == "pass"


def test_a_reference_that_does_not_load_is_no_pass():
    interface = "g (float[N,4] x) => (float[N,4] y)"
    result = check_pair(text(interface + "{ y = Neg(x) }"), text(interface + "{ y = Add(x, missing) }"), inputs=None)
    assert result.verdict == "unchecked" and "the reference does not load" in result.reason


def test_it_is_a_setting_too_and_the_report_has_the_figures():
    write(with_weights(blocks(), w_up1=lambda w: 1.01 * w), "models/new.onnx")
    write(blocks(), "old.onnx")
    Path("pyproject.toml").write_text('[tool.ortcheck.models."models/new.onnx"]\nreference = "old.onnx"\nno-fix = true')
    ortcheck.check("models/new.onnx", out="out")
    (result,) = json.loads(Path("out/report.json").read_text())["results"]
    assert [found["against"] for found in result["differences"]] == ["reference", "unoptimized"]
    assert result["verdict"] == "fault" and not result["fixes"]
    assert "Compared with the reference: max error in y is" in Path("out/report.html").read_text()
