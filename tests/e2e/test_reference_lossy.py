"""`--reference` and `--expected`, for files that are lossy on purpose."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from halves import OVERFLOW, converted, error_in_numpy
from halves import X as HALF_X
from models import LOSSY, LOSSY_CONSTANTS, TODAY, numbers, text, write
from onnxruntime import quantization
from pairs import WIDTH, X, blocks, check_pair, operators, outputs, relative_l2, with_weights

import ortcheck

FIXED = "out/model.fixed.onnx"
STYLES = ["dynamic", "QDQ", "QOperator"]


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([X])

    def get_next(self):
        return next(self.left, None)


def quantized(style, name="model.onnx", **options):
    options["op_types_to_quantize"] = ["MatMul"]
    if style == "dynamic":
        quantization.quantize_dynamic("reference.onnx", name, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[style], "reduce_range": True}
        quantization.quantize_static("reference.onnx", name, Samples(), **options)
    return Path(name)


def with_an_outlier():
    """One huge weight, in a channel that is always zero, makes the scale of `down1` far too coarse."""

    def dead_channel(w):
        return w * (np.arange(WIDTH) > 0)

    def huge_row(w):
        return np.where(np.arange(WIDTH)[:, None] == 0, 300, w)

    return with_weights(blocks(), w_up1=dead_channel, w_down1=huge_row)


@pytest.mark.parametrize("style", STYLES)
def test_a_sound_quantization_passes_with_its_loss(style):
    reference = write(blocks(), "reference.onnx")
    result = check_pair(quantized(style), reference)
    figure = result.differences[0]
    assert (result.verdict, result.layers) == ("pass", [])
    assert (figure.against, figure.limit, figure.limit_on) == ("reference", 0.1, "relative_l2")
    assert figure.relative_l2 == pytest.approx(relative_l2("model.onnx"), rel=0.3)


@pytest.mark.parametrize("style", STYLES)
def test_the_ruined_layer_is_ranked_first_and_put_back(style):
    reference = write(with_an_outlier(), "reference.onnx")
    result = check_pair(quantized(style), reference)
    worst, second, *_ = result.layers
    assert (result.verdict, result.findings[0].stage) == ("fault", "reference")
    assert worst.name == "down1" and worst.damage > 0.1 > second.damage
    assert relative_l2(FIXED) < 0.1 < relative_l2("model.onnx")
    assert len(operators(FIXED)) <= len(operators("model.onnx")) and any("Quantize" in op for op in operators(FIXED))

    (fix,) = result.fixes
    assert "down1" in fix.nodes_to_exclude
    assert relative_l2(quantized(style, "again.onnx", nodes_to_exclude=fix.nodes_to_exclude)) < 0.1
    page = Path("out/report.html").read_text()
    assert "Damage by layer" in page and "nodes_to_exclude" in page


def test_a_gemm_is_excluded_under_the_name_that_the_quantizer_gives_it():
    weights = "{1000, " + numbers(63)[1:]
    body = f"g (float[N,8] x) => (float[N,8] y) <float[8,8] w = {weights}, float[8] b = {numbers(8)}>"
    write(text(body + "{ [fc] y = Gemm(x, w, b) }"), "reference.onnx")
    inputs = {"x": HALF_X["x"] * (np.arange(8) > 0).astype(np.float32)}
    (fix,) = check_pair(quantized("dynamic"), Path("reference.onnx"), inputs).fixes
    again = quantized("dynamic", "again.onnx", nodes_to_exclude=fix.nodes_to_exclude)
    assert relative_l2(again, inputs=inputs) < 1e-6


def test_a_table_of_positions_is_a_layer_too():
    body = f"""g (float[T,4] x) => (float[T,4] y) <float[8,4] table = {{{numbers(31)[1:-1]}, 900}}, int64 zero = {{0}},
        int64 one = {{1}}> {{ s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)
        [positions] p = Gather(table, r) y = Add(x, p) }}"""
    reference = write(text(body), "reference.onnx")
    quantization.quantize_dynamic(reference, "model.onnx", op_types_to_quantize=["Gather"])
    (fix,) = check_pair(Path("model.onnx"), reference, {"x": X["x"][0, :, :4]}).fixes
    assert "positions" in fix.nodes_to_exclude


def test_on_invented_samples_it_only_warns_and_a_tolerance_moves_the_limit():
    reference = write(with_an_outlier(), "reference.onnx")
    model = quantized("dynamic")
    result = check_pair(model, reference, inputs=None)
    assert (result.verdict, result.findings[0].severity, result.layers[0].name) == ("pass", "warning", "down1")
    assert not result.fixes
    assert check_pair(model, reference, atol=100).verdict == "pass"

    reference = write(blocks(), "reference.onnx")
    result = check_pair(quantized("dynamic"), reference, atol=1e-3)
    assert result.verdict == "fault" and np.allclose(outputs(FIXED)[0], outputs(reference)[0], atol=1e-3)


def test_a_simplified_copy_of_a_quantized_file_must_match_exactly():
    write(blocks(), "reference.onnx")
    reference = quantized("dynamic", "int8.onnx")
    faint = with_weights(onnx.load(reference), gain1=lambda gain: 1.01 * gain)
    result = check_pair(faint, reference)
    assert result.verdict == "fault" and result.findings[0].nodes == ["norm1"]


def test_a_float16_file_is_judged_with_its_tensors_rounded():
    reference = write(OVERFLOW, "reference.onnx")
    result = check_pair(converted(OVERFLOW), reference, HALF_X)
    assert result.verdict == "fault" and "z_square" in result.fixes[0].node_block_list
    assert error_in_numpy(reference, FIXED) < 0.01 < error_in_numpy(reference, "half.onnx")


@pytest.mark.parametrize(("mask", "verdict"), [([1, 1, 1, 0], "pass"), ([1, 1, 0, 1], "fault")])
def test_padded_positions_do_not_count(mask, verdict):
    """The last position is beyond the quantizer's range."""
    interface = "g (float[N,T,4] x, int64[N,T] attention_mask) => (float[N,T,4] y)"
    rounding = (
        "<float s = {0.01}, int8 z = {0}> { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Neg(d) }"
    )
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 4, 4) * np.array([1, 1, 1, 50], np.float32)[:, None]
    inputs = {"x": x, "attention_mask": np.array([mask])}
    assert check_pair(text(interface + rounding), text(interface + "{ y = Neg(x) }"), inputs).verdict == verdict


def test_one_detection_more_is_neither_a_fault_nor_a_pass():
    interface = "g (float[N] x) => (int64[1,?] y) <float s = {0.1}, int8 z = {0}>"
    lossy = text(interface + "{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = NonZero(d) }")
    result = check_pair(lossy, text(interface + "{ y = NonZero(x) }"), {"x": np.array([1, 0.01, 2], np.float32)})
    assert result.verdict == "unchecked" and "close decision" in result.reason


def check_expected(source, inputs, expected, **options):
    np.savez("in.npz", **inputs)
    np.savez("expected.npz", **expected)
    return ortcheck.check(write(source), inputs="in.npz", expected="expected.npz", tool="none", **options).results[0]


def test_expected_gets_its_figure_and_a_warning_beyond_a_trade_off():
    source = text("g (float[N,4] x) => (float[N,4] logits) <float s = {1}, int8 z = {0}>"
                  "{ q = QuantizeLinear(x, s, z) logits = DequantizeLinear(q, s, z) }")  # fmt: skip
    x = np.array([[1.1, 1.4, 0, 0], [0.4, 0, 0, 2]], np.float32)
    result = check_expected(source, {"x": x}, {"logits": x})
    figure = result.differences[0]
    assert (figure.against, figure.error, figure.limit, figure.top_class_agreement) == ("expected", 0.2, 0.5, 0.5)
    assert (result.verdict, result.findings[0].kind) == ("pass", "precision")
    assert check_expected(source, {"x": x}, {"logits": x}, strict=True).verdict == "broken"
    assert not check_expected(source, {"x": x}, {"logits": x}, atol=0.5).findings


def test_expected_is_held_with_the_options_that_ship(runtime):
    """Unoptimized it is just within the limit, and a tolerable trade-off takes it beyond."""
    source = text(f"g (float[N,32] x) => (float[N,8] m) <{LOSSY_CONSTANTS}> {{ {LOSSY} }}", 21)
    x = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    x[:, 0] = 15
    model = onnx.parser.parse_model(source)
    weights, scales = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer[:2])
    exact, (shipped,) = x @ (weights * scales), outputs(write(source), {"x": x})
    assert check_expected(source, {"x": x}, {"m": exact}, python=runtime(TODAY)).verdict == "pass"

    where = np.unravel_index(
        (np.abs(shipped - exact) * (np.abs(exact) < 0.4 * np.abs(exact).max())).argmax(), exact.shape
    )
    expected = exact.copy()
    expected[where] -= 0.499 * np.abs(exact).max() * np.sign(shipped - exact)[where]
    result = check_expected(source, {"x": x}, {"m": expected}, python=runtime(TODAY), out="out")
    assert result.verdict == "fault" and any("--expected" in finding.message for finding in result.findings)
    assert "session.qdq_matmulnbits_accuracy_level" in result.fixes[0].session.config
