"""The finding names the step, the release and the node that go wrong, and no other."""

import json
from pathlib import Path

import numpy as np
import outside
import pytest
from models import NORM_CONSTANTS, TODAY, check_text, integers, norm, numbers, text, write

import ortcheck

RANDOM = np.random.default_rng(0)
CONTRIBUTED = ', "com.microsoft": 1'


def test_the_optimizer_that_throws_is_blamed_and_not_the_one_before_it(runtime):
    def branch(name):
        return f"""{name} () => (float[1,3,16] {name}_y)
            {{ {name}_t = Transpose<perm=[1,0]>(table) {name}_w = DequantizeLinear({name}_t, scale, zero)
            {name}_y = MatMul(x, {name}_w) }}"""

    source = text(
        f"""g (bool c, float[1,3,32] x) => (float[1,3,16] y)
        <uint8[16,32] table = {integers(512, 0, 255)}, float scale = {{0.01}}, uint8 zero = {{128}}>
        {{ y = If(c) <then_branch = {branch("a")}, else_branch = {branch("b")}> }}""",
        21,
    )
    result = check_text(source, runtime(TODAY), samples=1)
    assert (result.levels["basic"], result.findings[0].culprits) == ("ok", ["QDQSelectorActionTransformer"])


def test_a_session_option_is_blamed_with_the_fusion_that_it_needs(runtime):
    source = text(
        f"""g (float[3,128] x) => (float[3,128] y) <uint8[128,4,8] packed = {integers(4096, 0, 256)},
        float[128,4] scales = {{{", ".join(["0.04"] * 512)}}}, float[128] bias = {numbers(128)}> {{
        p = com.microsoft.MatMulNBits<K=128, N=128, bits=2, block_size=32>(x, packed, scales) y = Add(p, bias) }}""",
        21,
        domains=CONTRIBUTED,
    )
    Path("session.json").write_text(json.dumps({"config": {"mlas.use_lut_gemm": "1"}}))
    inputs = {"x": RANDOM.standard_normal((3, 128), "f4")}
    result = check_text(source, runtime("1.25.1"), inputs, session="session.json", no_fix=False)
    assert result.findings[0].culprits == ["MatMulNBitsFusion", "mlas.use_lut_gemm=1"]
    assert result.fixes[0].session.config == {}


def test_the_conv_of_a_quantized_fusion_is_among_the_nodes(runtime):
    source = text("""g (uint8[1,2,4,4] x) => (uint8[1,2,4,4] y)
        <float xs = {0.03}, float ws = {0.005}, float bs = {1e-5}, uint8 middle = {128}, int8 zero = {0},
        int8[2,2,1,1] w = {10, -20, 30, 40}, int32[2] b = {20000, -30000}> {
        xd = DequantizeLinear(x, xs, middle) wd = DequantizeLinear(w, ws, zero) bd = DequantizeLinear(b, bs)
        [conv] c = Conv(xd, wd, bd) y = QuantizeLinear(c, xs, middle) }""")
    assert "conv" in check_text(source, runtime("1.23.2"), samples=1).findings[0].nodes


def test_expected_decides_between_two_releases(runtime):
    source = text(
        """g (float[1,2,1,4] q, float[1,2,5,4] k, float[1,2,5,4] v) => (float[1,2,1,4] y)
        { [attend] a = Attention<is_causal=1>(q, k, v) y = Neg(a) }""",
        23,
    )
    inputs = {name: RANDOM.standard_normal((1, 2, size, 4), "f4") for name, size in zip("qkv", (1, 5, 5), strict=True)}
    options = {"inputs": inputs, "expected": {"y": -inputs["v"][:, :, :1]}, "tool": "none", "no_fix": True}
    older, newer = ortcheck.check(write(source), python=[runtime("1.27.0"), runtime(TODAY)], **options).results
    assert (older.verdict, older.findings[0].nodes, newer.verdict) == ("broken", ["attend"], "pass")


REVERSED = text("""g (float[N,T,2] x, int64[N] n) => (float[N,T,2] y)
    { h = Tanh(x) [flip] r = ReverseSequence<batch_axis=0, time_axis=1>(h, n) y = Add(r, h) }""")


def test_a_row_of_length_0_that_is_left_unwritten_is_found_and_repaired(runtime):
    blind = check_text(REVERSED, runtime("1.27.0"))
    assert (blind.findings[0].nodes, blind.findings[0].severity) == (["flip"], "warning")

    inputs = {"x": RANDOM.standard_normal((3, 4, 2), "f4"), "n": np.array([4, 0, 2])}
    assert check_text(REVERSED, runtime("1.27.0"), inputs, no_fix=False).verdict == "broken"
    want = outside.run(runtime(TODAY), "model.onnx", inputs)
    assert outside.agree(want, outside.run(runtime("1.27.0"), "model.ortcheck/model.fixed.onnx", inputs))


def wide_blocks(more_operands="", constants=""):
    return text(
        f"""g (float[N,600] x) => (float[N,2] y)
        <uint8[2,2,256] packed = {integers(1024, 0, 256)}, float[4] scales = {numbers(4, 1, 0.1)}{constants}> {{
        [product] p = com.microsoft.MatMulNBits<K=600, N=2, bits=4, block_size=512>(x, packed, scales{more_operands})
        y = Neg(p) }}""",
        21,
        domains=CONTRIBUTED,
    )


@pytest.mark.parametrize(
    "source", [wide_blocks(), wide_blocks(", zeros, , bias", ", uint8[2] zeros = {89, 167}, float[2] bias = {1, 2}")]
)
def test_a_product_that_is_left_unwritten_is_repaired(runtime, source):
    inputs = {"x": RANDOM.standard_normal((3, 600), "f4")}
    result = check_text(source, runtime("1.25.1"), inputs, no_fix=False)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["product"])
    want = outside.run(runtime(TODAY), "model.onnx", inputs)
    assert outside.agree(want, outside.run(runtime("1.25.1"), "model.ortcheck/model.fixed.onnx", inputs))


def test_an_unwritten_output_is_named_though_its_node_has_no_lowering(runtime, monkeypatch):
    monkeypatch.setattr("ortcheck.rules.wrong_kernel.lowerings", dict)
    inputs = {"x": RANDOM.standard_normal((3, 600), "f4")}
    (right,) = outside.run(runtime(TODAY), write(wide_blocks()), inputs)
    result = check_text(wide_blocks(), runtime("1.25.1"), inputs, expected={"y": right})
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["product"])


@pytest.mark.parametrize(
    "node",
    [
        'Conv<auto_pad="SAME_UPPER", pads=[2,0]>(x, w)',
        'Resize<mode="area">(x, , scales)',
        "Resize(x, , scales, sizes)",
    ],
)
def test_an_invalid_node_is_not_fixed_by_a_guess(runtime, node):
    source = text(f"""g (float[1,2,6] x) => (float[1,2,?] y)
        <float[2,2,3] w = {numbers(12)}, float[3] scales = {{1, 1, 2}}, int64[3] sizes = {{1, 2, 9}}>
        {{ y = {node} }}""")
    result = check_text(source, runtime(TODAY), no_fix=False)
    assert (result.verdict, result.fixes) == ("broken", [])
    assert "valid node" not in (result.findings[0].explanation or "")


@pytest.mark.parametrize(("width", "verdict"), [("4", "broken"), ("K", "unchecked")])
def test_a_layer_that_fails_on_every_input_is_broken(runtime, width, verdict):
    source = text(f"""g (uint8[N,T,{width}] x) => (int32[N,T,3] y)
        <uint8[4,3] w = {integers(12, 0, 9)}, uint8[2] zeros = {{1, 2}}> {{ y = MatMulInteger(x, w, , zeros) }}""")
    assert check_text(source, runtime(TODAY)).verdict == verdict


@pytest.mark.parametrize(("inputs", "node"), [("float[2] x", "Neg(x)"), ("", "RandomNormal<shape=[2]>()")])
def test_no_node_is_blamed_for_an_unknown_opset(runtime, inputs, node):
    source = text(f"g ({inputs}) => (float[2] y) {{ [first] a = {node} y = Abs(a) }}", domains=', "ai.onnx.ml": 99')
    (finding,) = check_text(source, runtime(TODAY)).findings
    assert (finding.kind, finding.nodes) == ("load-error", [])


def test_a_stale_annotation_does_not_make_a_failure_certain(runtime):
    source = text(f"""g (float[N,1,H,W] x) => (float[N,1] y) <float[851,1] w = {{{", ".join(["1"] * 851)}}},
        float[N,851] flat> {{ flat = Flatten(x) y = MatMul(flat, w) }}""")  # runs at 23 by 37
    assert check_text(source, runtime(TODAY)).verdict != "broken"


@pytest.mark.parametrize("time", ["10", "T"])
def test_generated_lengths_fit_the_time_axis_of_the_node_that_reads_them(runtime, time):
    source = text(f"""g (float[N,40,{time}] x, int64[N] n) => (float[N,{time},40] y)
        {{ t = Transpose<perm=[0, 2, 1]>(x) y = ReverseSequence<batch_axis=0, time_axis=1>(t, n) }}""")
    result = check_text(source, runtime(TODAY))
    assert (result.verdict, result.findings) == ("pass", [])


def test_a_pass_that_onnxsim_registers_late_is_blamed(runtime):
    source = text(
        """g (float[4] x) => (float[A,B] y) <float[1,1] root = {1.4142135}, float one = {1}, float half = {0.5}>
        { s = Div(x, root) e = Erf(s) g = Add(e, one) m = Mul(x, g) h = Mul(m, half) y = Neg(h) }""",
        20,
    )
    result = check_text(source, runtime(TODAY), tool="onnxsim", samples=1)
    assert ["fuse_gelu"] in [finding.culprits for finding in result.findings]


@pytest.mark.parametrize("is_padding", [True, False])
def test_a_fault_that_moves_only_padding_says_so(runtime, is_padding):
    source = text(f"""g (float[1,3,8] x, int64[1,3] mask) => (float[1,3,8] y) <{NORM_CONSTANTS}>
        {{ {norm("x", "y", "four")} }}""")
    x = np.float32([[[1, -1] * 4, [-1, 1] * 4, [3, -3] * 4]])  # the square and the fourth power agree on the first two
    result = check_text(source, runtime(TODAY), {"x": x, "mask": np.array([[1, 1, int(not is_padding)]])})
    assert result.verdict == "fault"
    assert ("marks as padding" in (result.findings[0].explanation or "")) == is_padding


def test_each_reproducer_stands_under_its_own_finding(runtime):
    source = text(f"""g (float[2,3,8] x) => (float[] y) <{NORM_CONSTANTS}, float[1,1,1,1] one = {{1}}>
        {{ {norm("x", "a", "four")} t = Tanh(a) r = Div(one, t) s = Sin(t) y = Mul(r, s) }}""")
    done = outside.command(write(source), "--python", runtime(TODAY), "--tool", "none", "--no-fix", "--samples", "1")
    paragraphs = done.stdout.split("\n\n")
    findings = json.loads(Path("model.ortcheck/report.json").read_text())["results"][0]["findings"]
    assert len(findings) == 2
    for finding in findings:
        (own,) = (paragraph for paragraph in paragraphs if paragraph.startswith(finding["culprits"][0]))
        assert finding["reproducer"] in own
