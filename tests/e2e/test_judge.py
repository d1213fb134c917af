"""No false alarm on what only rounds differently, and no miss of a faint fault."""

import numpy as np
import pytest
from models import HEALTHY, NORM_CONSTANTS, SAMPLES, TODAY, integers, norm, numbers, text, write

import ortcheck
from ortcheck.runtime import pool

SCALES = "float s = {0.02}, uint8 z = {128}, float coarse = {0.05}, uint8 offset = {100}"
QUANTIZED_IN = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)"
QUANTIZED_OUT = "r = QuantizeLinear(m, coarse, offset) y = DequantizeLinear(r, coarse, offset)"
BENIGN = {
    "gemm": HEALTHY,
    "cancellation": text(f"""g (float[1,16,6,6] x) => (float[1,8,6,6] y)
        <float[8,16,3,3] w = {numbers(1152)}, float[8,16,3,3] near = {numbers(1152, 0, 1.0001)}>
        {{ a = Conv<pads=[1,1,1,1]>(x, w) b = Conv<pads=[1,1,1,1]>(x, near) y = Sub(a, b) }}"""),
    "merged quantizers": text(f"""g (float[4,8] x) => (float[4,8] y) <{SCALES}>
        {{ q = QuantizeLinear(x, s, z) m = DequantizeLinear(q, s, z) {QUANTIZED_OUT} }}"""),
    "ties of an integer pool": text(f"""g (float[1,4,6,6] x) => (float[1,4,5,5] y) <{SCALES}> {{ {QUANTIZED_IN}
        m = AveragePool<kernel_shape=[2,2]>(a) r = QuantizeLinear(m, s, z) y = DequantizeLinear(r, s, z) }}"""),
    "quantized bias and weights": text(f"""g (float[1,4,6,6] x) => (float[1,4,6,6] y)
        <{SCALES}, float[4,4,1,1] w = {numbers(16, 0, 0.5)}, float[4] b = {numbers(4)}>
        {{ {QUANTIZED_IN} m = Conv(a, w, b) {QUANTIZED_OUT} }}"""),
    "half precision folding": text(f"""g (float[1,4,6,6] x) => (float[1,4,6,6] y)
        <float[4,4,1,1] w32 = {numbers(16)}, float[4,1,1] k32 = {numbers(4, 1)}> {{
        w = Cast<to=10>(w32) k = Cast<to=10>(k32) h = Cast<to=10>(x)
        c = Conv(h, w) m = Mul(c, k) y = Cast<to=1>(m) }}"""),
    "random": text(f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}>
        {{ noise = RandomNormalLike(x) h = Add(x, noise) {norm("h", "y")} }}"""),
    "argmax and NaN": text(f"""g (float[N,8] x) => (int64[N,1] best, float[N,8] y) <{NORM_CONSTANTS}>
        {{ {norm("x", "h")} best = ArgMax<axis=1>(h) y = Log(h) }}"""),
    "a sequence and strings": text("""g (float[N,4] x, string[N] words) => (seq(float[4]) rows, string[N] same)
        { n = Neg(x) rows = SplitToSequence<keepdims=0>(n) same = Identity(words) }"""),
}


@pytest.mark.parametrize("name", BENIGN)
def test_rounding_is_no_fault(runtime, name):
    (result,) = ortcheck.check(write(BENIGN[name]), python=runtime(TODAY), tool="none").results
    assert result.verdict == "pass"
    assert not [finding for finding in result.findings if finding.kind != "precision"]


def test_the_healthy_sample_passes_on_the_installed_runtime_and_writes_nothing(tmp_path):
    (result,) = ortcheck.check(SAMPLES / "convnext.onnx").results
    assert (result.verdict, result.coverage.fused["BiasGelu"]) == ("pass", 2)
    assert not list(tmp_path.iterdir())


def test_a_precision_trade_off_is_a_warning_that_hides_no_fault(runtime):
    constants = (
        f"int8[32,8] w = {integers(256, -100, 100)}, float[8] ws = {numbers(8)}, int8[8] wz = {{0,0,0,0,0,0,0,0}}"
    )
    lossy = "wf = DequantizeLinear<axis=1>(w, ws, wz) m = MatMul(x, wf)"
    for exponent, verdict in (("two", "pass"), ("four", "fault")):
        source = f"""g (float[4,32] x) => (float[4,8] y) <{constants}, {NORM_CONSTANTS}>
            {{ {lossy} {norm("m", "y", exponent)} }}"""
        (result,) = ortcheck.check(write(text(source)), python=runtime(TODAY), tool="none").results
        (warning,) = (finding for finding in result.findings if finding.kind == "precision")
        assert (result.verdict, warning.severity) == (verdict, "warning")
        assert warning.setting == "session.qdq_matmulnbits_accuracy_level=1"
    assert result.fixes[0].session.config == {"session.qdq_matmulnbits_accuracy_level": "1"}


def test_a_reference_that_does_not_repeat_blames_no_optimizer(monkeypatch):
    """The seed is an argument that the call leaves out, so each new process draws from the clock."""
    monkeypatch.setattr(pool, "START_METHOD", "spawn")
    source = """g (float[8] x) => (float[8] y) { y = local.Noise(x) }
        <domain: "local", opset_import: ["": 17]>
        Noise <seed> (a) => (b) { b = RandomNormalLike<seed: float = @seed>(a) }"""
    (result,) = ortcheck.check(write(text(source, domains=', "local": 1')), samples=1, tool="none").results
    assert (result.verdict, result.findings) == ("unchecked", [])
    assert "do not repeat" in result.reason


def test_coverage_names_what_was_not_tested():
    source = text("""g (float[4] x) => (float[4] y, float[4] flat) <float far = {1e9}> {
        top = ReduceMax<keepdims=0>(x) huge = Greater(top, far) flat = Sub(x, x)
        [guard] y = If(huge) <then_branch = t () => (float[4] a) { a = Neg(x) },
                              else_branch = e () => (float[4] b) { b = Abs(x) }> }""")
    coverage = ortcheck.check(write(source), tool="none").results[0].coverage
    assert (coverage.branches_not_taken, coverage.constant_outputs) == (["then branch of guard"], ["flat"])


def test_a_trade_off_is_a_fault_where_it_goes_too_far_on_the_users_sample(runtime):
    """Activations are rounded to 8 bits by their peak, so one outlier that the weights ignore wipes out the rest."""
    rows = "{" + ", ".join(["0"] * 8) + ", " + integers(248, -100, 100)[1:]
    source = text(f"""g (float[4,32] x) => (float[4,8] y)
        <int8[32,8] w = {rows}, float[8] ws = {numbers(8)}, int8[8] wz = {{0,0,0,0,0,0,0,0}}>
        {{ wf = DequantizeLinear<axis=1>(w, ws, wz) y = MatMul(x, wf) }}""")
    x = np.random.default_rng(0).standard_normal((4, 32), "f4")
    for outlier, verdict in ((1, "pass"), (300, "fault")):
        x[:, 0] = outlier
        np.savez("in.npz", x=x)
        report = ortcheck.check(write(source), inputs="in.npz", python=runtime(TODAY), tool="none", no_fix=True)
        assert report.results[0].verdict == verdict


def test_a_mild_sample_does_not_hide_how_far_a_trade_off_goes_on_another(runtime):
    """Quantizing the weights loses the small one, which only the second sample leans on."""
    path = write(
        text("""g (float[1,2,3,3] x) => (float[1,1,3,3] y)
        <float s = {0.05}, uint8 z = {128}, float fine = {0.01}, float[1,2,1,1] w = {10, 0.03}, float[1] b = {0}> {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) m = Conv(a, w, b)
        r = QuantizeLinear(m, fine, z) y = DequantizeLinear(r, fine, z) }""")
    )
    for name, channels in (("mild", [0.1, 0.65]), ("bad", [0, 6])):
        np.savez(name, x=np.float32(channels).reshape(1, 2, 1, 1) * np.ones((3, 3), "f4"))

    def check(*inputs, **options):
        (result,) = ortcheck.check(
            path, inputs=inputs, python=runtime(TODAY), tool="none", no_fix=True, **options
        ).results
        return result.verdict, [(finding.kind, finding.sample) for finding in result.findings]

    assert check("mild.npz") == ("pass", [("precision", "mild.npz")])
    assert check("mild.npz", "bad.npz") == check("bad.npz", "mild.npz") == ("fault", [("values", "bad.npz")])
    assert check("mild.npz", atol=1e-3) == ("fault", [("precision", "mild.npz")])


def test_nan_against_nan_is_no_pass(runtime):
    body = f"<{NORM_CONSTANTS}, float zero = {{273}}> {{ warm = Sub(x, zero) log = Log(warm) {norm('log', 'y', 'four')}"
    path = write(text(f"g (float[N,8] x) => (float[N,8] y) {body} }}"))
    (result,) = ortcheck.check(path, python=runtime(TODAY), tool="none").results
    assert (result.verdict, "NaN" in result.reason) == ("unchecked", True)
    write(text(f"g (float[N,8] x) => (float[N,8] y, float[N,8] other) {body} other = Sin(x) }}"))
    assert ortcheck.check(path, python=runtime(TODAY), tool="none").results[0].coverage.constant_outputs == ["y"]
