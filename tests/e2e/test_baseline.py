"""The unoptimized run is not right by decree."""

import json
from dataclasses import asdict
from pathlib import Path

import halves
import numpy as np
import onnx
import outside
import pytest
from models import NORM_CONSTANTS, TODAY, check_text, integers, norm, numbers, text, write

import ortcheck

COMPUTED_SCALES = text(
    f"""g (float[N,32] x) => (float[N,4] y)
    <uint8[4,1,16] packed = {integers(64, 0, 256)}, double[4] stored = {{0.01, 0.02, 0.03, 0.04}}> {{
    scales = Cast<to=1>(stored)
    [product] y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level=4>(x, packed, scales)
    }}""",
    21,
    domains=', "com.microsoft": 1',
)
OVERFLOWS_UNLESS_MERGED = text(f"""g (float[1,4,8] x) => (float[1,4,8] y)
    <float[8,8] w = {numbers(64, 0, 100)}, int64[2] flat = {{4, 4}}, int64[1] first = {{0}}, float small = {{1e-4}}> {{
    q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(q) products = MatMul(q, k) r = Reshape(products, flat)
    u = Unsqueeze(r, first) scaled = Mul(u, small) weights = Softmax(scaled) y = MatMul(weights, x) }}""")
X = {"x": np.random.default_rng(0).standard_normal((3, 32), "f4")}


def culprits(result):
    return [culprit for finding in result.findings if finding.stage != "float16" for culprit in finding.culprits]


@pytest.mark.parametrize("tool", ["none", "onnxsim"])
def test_a_kernel_that_is_wrong_on_computed_constants_is_blamed_and_gets_them_stored(runtime, tool):
    result = check_text(COMPUTED_SCALES, runtime(TODAY), X, no_fix=False, tool=tool)
    assert (result.verdict, culprits(result), result.findings[0].nodes) == ("broken", [], ["product"])
    (fix,) = result.fixes
    assert fix.session is None
    want = outside.run(runtime(TODAY), "model.onnx", X)
    assert np.ptp(want[0]) > 0
    for level in ("disable", "all"):
        assert outside.agree(want, outside.run(runtime(TODAY), Path("model.ortcheck", fix.model), X, level=level))


@pytest.mark.parametrize(
    "options", [{"level": "disable"}, {"level": "all", "disabled_optimizers": ["ConstantFolding"]}]
)
def test_shipped_options_that_select_the_wrong_kernel_do_not_pass(runtime, options):
    Path("session.json").write_text(json.dumps({"schema": 1, **options}))
    result = check_text(COMPUTED_SCALES, runtime(TODAY), X, no_fix=False, session="session.json")
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["product"])
    (want,) = outside.run(runtime(TODAY), "model.onnx", X)
    (got,) = outside.run(runtime(TODAY), "model.ortcheck/model.fixed.onnx", X, level="disable")
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)  # `want` has the 8-bit rounding


def four_bit_blocks(scales, end):
    """Three residual blocks, each of which adds little to the output."""
    block = """[layer{0}] m{0} =
        com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32, accuracy_level=4>(h{0}, packed, {2})
        b{0} = Add(m{0}, bias) s{0} = Mul(b{0}, gain) h{1} = Add(s{0}, h{0})"""
    blocks = " ".join(block.format(i, i + 1, name) for i, name in enumerate(scales))
    output = "int64[N,1]" if "ArgMax" in end else "float[N,32]"
    return text(
        f"""g (float[N,32] x) => ({output} y) <uint8[32,1,16] packed = {integers(512, 0, 256)},
        int8[32] steps = {integers(32, 50, 100)}, float step = {{0.0004}}, float[32] stored = {numbers(32, 1, 0.03)},
        float[32] bias = {numbers(32)}, float gain = {{0.03}}>
        {{ computed = DequantizeLinear(steps, step) h0 = Identity(x) {blocks} y = {end}(h3) }}""",
        21,
        domains=', "com.microsoft": 1',
    )


@pytest.mark.parametrize("end", ["Identity", "Sigmoid", "ArgMax<axis=1>"])
def test_each_wrong_4_bit_layer_is_fixed_though_later_nodes_hide_it(runtime, end):
    source = four_bit_blocks(["computed", "stored", "computed"], end)
    result = check_text(source, runtime(TODAY), X, no_fix=False)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["layer0", "layer2"])
    exact = write(source.replace("accuracy_level=4", "accuracy_level=0"), "exact.onnx")
    (want,) = outside.run(runtime(TODAY), exact, X)
    (got,) = outside.run(runtime(TODAY), "model.ortcheck/model.fixed.onnx", X)
    np.testing.assert_allclose(got, want, atol=2e-3)


def test_4_bit_layers_with_stored_scales_pass(runtime):
    result = check_text(four_bit_blocks(["stored"] * 3, "Identity"), runtime(TODAY), X)
    assert result.verdict == "pass"


def test_tune_does_not_switch_off_the_optimizer_that_makes_it_right(runtime):
    done = outside.command("tune", write(COMPUTED_SCALES), "--python", runtime(TODAY), "--samples", "2")
    assert (done.returncode, list(Path().rglob("session.json"))) == (3, [])


def test_tune_does_not_switch_off_an_optimizer_that_avoids_an_overflow(runtime):
    half = halves.converted(OVERFLOWS_UNLESS_MERGED, keep_io_types=True)
    done = outside.command("tune", half, "--python", runtime(TODAY), "--samples", "2")
    assert (done.returncode, list(Path().rglob("session.json"))) == (3, [])


def test_folding_the_scales_inside_a_branch_is_not_blamed(runtime):
    layer = "com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32, accuracy_level=4>"
    source = text(
        f"""g (float[N,32] x, bool take) => (float[N,32] y) {{
        y = If<then_branch = taken () => (float[N,32] b) <uint8[32,1,16] packed = {integers(512, 0, 256)},
            double[32] first = {numbers(32, 1, 0.002)}, double[32] second = {numbers(32, 2, 0.002)}> {{
            s = Cast<to=1>(first) m = {layer}(x, packed, s) a = Add(m, x)
            t = Cast<to=1>(second) n = {layer}(a, packed, t) b = Add(n, a) }},
        else_branch = skipped () => (float[N,32] c) {{ c = Neg(x) }}>(take) }}""",
        21,
        domains=', "com.microsoft": 1',
    )
    result = check_text(source, runtime(TODAY), X | {"take": np.array(True)}, no_fix=False)
    assert (result.verdict, culprits(result), result.fixes) == ("pass", [], [])
    assert "a MatMulNBits with an accuracy_level gives wrong values" in result.findings[0].message


@pytest.mark.parametrize("has_expected", [False, True])
def test_an_optimizer_that_avoids_an_overflow_is_not_blamed(runtime, has_expected):
    inputs = {"x": X["x"][0].reshape(1, 4, 8)}
    (right,) = outside.run(runtime(TODAY), write(OVERFLOWS_UNLESS_MERGED), inputs)
    half = halves.converted(OVERFLOWS_UNLESS_MERGED, keep_io_types=True)
    assert np.isnan(outside.run(runtime(TODAY), half, inputs, level="disable")[0]).any()

    expected = {"y": right} if has_expected else None
    (result,) = ortcheck.check(half, inputs=inputs, expected=expected, python=runtime(TODAY), out="out").results
    assert (result.verdict, culprits(result)) == ("broken" if has_expected else "fault", [])
    (fix,) = result.fixes
    (got,) = outside.run(runtime(TODAY), Path("out", fix.model), inputs)
    np.testing.assert_allclose(got, right, atol=0.05)


def test_a_baseline_of_zeros_is_not_wrong_for_that_alone(runtime):
    source = text("""g (float[4] x) => (float[4] y) <float zero = {0}>
        { a = Abs(x) z = Mul(a, zero) n = Neg(z) s = Add(n, zero) r = Reciprocal(s) m = Min(r, zero) y = Atan(m) }""")
    result = check_text(source, runtime(TODAY), {"x": X["x"][0, :4]})
    assert not outside.run(runtime(TODAY), "model.onnx", "in.npz", level="disable")[0].any()
    assert (result.verdict, culprits(result)) == ("fault", ["NoopElimination"])


def test_a_kernel_that_is_outvoted_is_broken_though_it_cannot_be_rewritten(runtime):
    source = text(
        """g (float[1,1,3,3] x) => (float[1,1,H,W] y) <float[4] scales = {1, 1, 2, 2}>
        { [pool] p = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2,2], strides=[2,2]>(x)
        y = Resize(p, scales) }""",
        10,
    )
    result = check_text(source, runtime("1.20.1"), {"x": 1 + X["x"][0, :9].reshape(1, 1, 3, 3)}, no_fix=False)
    assert (result.verdict, result.findings[0].nodes, result.fixes) == ("broken", ["pool"], [])


def test_a_kernel_in_a_function_gets_its_constants_stored_too(runtime):
    domains = ', "com.microsoft": 1'
    source = text(
        f"""g (float[N,32] x) => (float[N,4] y)
        <uint8[4,1,16] packed = {integers(64, 0, 256)}, double[4] stored = {{0.01, 0.02, 0.03, 0.04}}>
        {{ y = local.Layer(x, packed, stored) }}
        <domain: "local", opset_import: ["": 21{domains}]> Layer (a, w, s) => (b) {{ scales = Cast<to=1>(s)
        b = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level=4>(a, w, scales) }}""",
        21,
        domains=f'{domains}, "local": 1',
    )
    result = check_text(source, runtime(TODAY), X, no_fix=False)
    assert (result.verdict, culprits(result)) == ("broken", [])
    fixed = Path("model.ortcheck", result.fixes[0].model)
    want = outside.run(runtime(TODAY), "model.onnx", X)
    assert outside.agree(want, outside.run(runtime(TODAY), fixed, X, level="disable"))


def test_a_fix_for_one_optimizer_leaves_on_another_that_avoids_an_overflow(runtime):
    inputs = {"x": X["x"][0].reshape(1, 4, 8), "v": X["x"][1].reshape(1, 4, 8)}
    both = onnx.load(halves.converted(OVERFLOWS_UNLESS_MERGED))
    wrong = text(f"g (float[1,4,8] v) => (float[1,4,8] n) <{NORM_CONSTANTS}> {{ {norm('v', 'n', 'four')} }}")
    both.graph.MergeFrom(onnx.parser.parse_model(wrong).graph)
    result = check_text(both, runtime(TODAY), inputs, no_fix=False)
    assert culprits(result) == ["LayerNormFusionL1"]

    right = [
        outside.run(runtime(TODAY), "model.onnx", inputs, level=level)[i] for i, level in enumerate(["all", "disable"])
    ]
    (fix,) = result.fixes
    assert outside.agree(right, outside.run(runtime(TODAY), Path("model.ortcheck", fix.model), inputs))
    assert outside.agree(right, outside.run(runtime(TODAY), "model.onnx", inputs, **asdict(fix.session)))
