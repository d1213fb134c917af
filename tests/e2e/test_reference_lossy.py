"""`--reference` and `--expected`, for files that are lossy on purpose."""

import re
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from halves import OVERFLOW, converted, error_in_numpy
from halves import X as HALF_X
from models import LOSSY, LOSSY_CONSTANTS, ONE_BAD_NORM, TODAY, numbers, text, write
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
    assert (figure.against, figure.limit, figure.limit_on) == ("reference", 0.2, "loss")
    assert figure.relative_l2 == pytest.approx(relative_l2("model.onnx"), rel=0.3)


@pytest.mark.parametrize("style", STYLES)
def test_the_ruined_layer_is_ranked_first_and_put_back(style):
    reference = write(with_an_outlier(), "reference.onnx")
    result = check_pair(quantized(style), reference)
    worst, second, *_ = result.layers
    assert (result.verdict, result.findings[0].stage) == ("fault", "reference")
    assert worst.name == "down1" and worst.damage > 0.2 > second.damage
    assert relative_l2(FIXED) < 0.1 < relative_l2("model.onnx")
    assert len(operators(FIXED)) <= len(operators("model.onnx")) and any("Quantize" in op for op in operators(FIXED))

    assert "down1" in result.fixes[0].edits[0]
    assert "Error by layer" in Path("out/report.html").read_text()


def test_no_fix_puts_most_of_the_layers_back():
    reference = write(blocks(), "reference.onnx")
    result = check_pair(quantized("dynamic"), reference, atol=1e-3)
    assert (result.verdict, result.fixes, len(result.layers)) == ("fault", [], 6)
    assert any("over half of the layers" in note for note in result.notes)


def test_a_table_of_positions_is_a_layer_too():
    body = f"""g (float[T,4] x) => (float[T,4] y) <float[8,4] table = {{{numbers(31)[1:-1]}, 900}}, int64 zero = {{0}},
        int64 one = {{1}}> {{ s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)
        [positions] p = Gather(table, r) y = Add(x, p) }}"""
    reference = write(text(body), "reference.onnx")
    quantization.quantize_dynamic(reference, "model.onnx", op_types_to_quantize=["Gather"])
    (fix,) = check_pair(Path("model.onnx"), reference, {"x": X["x"][0, :, :4]}).fixes
    assert "positions" in fix.edits[0]


def test_a_ruined_file_does_not_pass_on_generated_inputs_and_a_tolerance_moves_the_limit():
    ruined = with_weights(with_an_outlier(), w_down1=lambda w: 8 * w)
    reference = write(ruined, "reference.onnx")
    model = quantized("dynamic")
    result = check_pair(model, reference, inputs=None)
    assert (result.verdict, result.findings[0].severity, result.layers[0].name) == ("unchecked", "warning", "down1")
    assert not result.fixes
    assert check_pair(model, reference, atol=100).verdict == "pass"


def test_an_int8_file_with_other_scales_than_its_int8_reference_is_a_lossy_pair():
    write(blocks(), "reference.onnx")
    reference = quantized("dynamic", "per_channel.onnx", per_channel=True)
    result = check_pair(quantized("dynamic"), reference)
    assert (result.verdict, result.differences[0].limit_on) == ("pass", "loss")


def test_a_float16_file_is_not_given_the_limit_of_int8():
    reference = write(blocks(), "reference.onnx")
    assert check_pair(converted(onnx.printer.to_text(blocks())), reference).verdict == "pass"
    wrong = with_weights(blocks(), w_down1=lambda w: 1.05 * w)
    assert check_pair(converted(onnx.printer.to_text(wrong)), reference).verdict == "fault"
    assert relative_l2("half.onnx") < 0.05


def test_a_simplified_copy_of_a_quantized_file_must_match_exactly():
    write(blocks(), "reference.onnx")
    reference = quantized("dynamic", "int8.onnx")
    faint = with_weights(onnx.load(reference), gain1=lambda gain: 1.01 * gain)
    result = check_pair(faint, reference)
    assert result.verdict == "fault" and result.findings[0].nodes == ["norm1"]


def test_a_float16_file_is_judged_with_its_tensors_rounded():
    reference = write(OVERFLOW, "reference.onnx")
    result = check_pair(converted(OVERFLOW), reference, HALF_X)
    assert result.verdict == "fault" and "z_square" in result.findings[0].nodes
    assert result.fixes[0].node_block_list == []  # the converter would round between those nodes, and overflow again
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


def test_beyond_the_limit_of_expected_is_an_error():
    source = text("g (float[N,4] x) => (float[N,4] y) <float s = {1}, int8 z = {0}>"
                  "{ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }")  # fmt: skip
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    coarse, fine = (check_expected(source, {"x": gain * x}, {"y": gain * x}) for gain in (1, 10))
    assert (coarse.verdict, fine.verdict) == ("broken", "pass")
    figure = coarse.differences[0]
    assert (figure.against, figure.limit, figure.limit_on) == ("expected", 0.2, "loss")
    assert figure.loss == pytest.approx(np.sqrt(np.mean((x - x.round()) ** 2)) / x.std(), rel=0.02)
    assert not check_expected(source, {"x": x}, {"y": x}, atol=0.5).findings


@pytest.mark.parametrize("against", ["expected", "reference"])
def test_a_tolerance_for_another_comparison_does_not_excuse_an_optimizer(runtime, against):
    x = {"x": X["x"][:, :, :8]}
    model = write(ONE_BAD_NORM)
    (right,) = outside.run(runtime(TODAY), model, x, level="disable")
    other = {"y": right} if against == "expected" else write(ONE_BAD_NORM, "reference.onnx")
    options = {"python": runtime(TODAY), "tool": "none", "no_fix": True, "atol": 100}
    (result,) = ortcheck.check(model, inputs=x, **{against: other}, **options).results
    assert result.verdict == "fault" and result.findings[0].stage == "session"
    assert ortcheck.check(model, inputs=x, **options).exit_status == 0


def test_several_files_with_one_reference_get_one_table():
    classifier = blocks()
    classifier.graph.node[-1].output[0] = classifier.graph.output[0].name = "logits"
    write(classifier, "reference.onnx")
    np.savez("in.npz", **X)
    files = [quantized("dynamic", "int8.onnx"), converted(onnx.printer.to_text(classifier))]
    options = ["--inputs", "in.npz", "--tool", "none", "--out", "out", "--markdown", "summary.md"]
    done = outside.command(*files, "--reference", "reference.onnx", *options)

    header, *rows = [line.split() for line in done.stdout.splitlines() if re.match(r"Model |\w+\.onnx +pass", line)]
    assert header == ["Model", "Verdict", "MB", "ms", "Loss", "Top-1", "KL"]
    (want,) = outputs("reference.onnx")
    for file, (name, _, megabytes, milliseconds, _, top_1, _) in zip(files, rows, strict=True):
        agreement = np.mean(outputs(file)[0].argmax(-1) == want.argmax(-1))
        assert (name, float(megabytes)) == (file.name, pytest.approx(file.stat().st_size / 1e6, rel=0.01))
        assert float(top_1[:-1]) == pytest.approx(100 * agreement, abs=0.1) and float(milliseconds) > 0
    assert float(rows[0][-1]) > float(rows[1][-1]) > 0
    for page in ("summary.md", "out/report.html"):
        assert all(row[-1] in Path(page).read_text() for row in rows)


def test_expected_is_held_with_the_options_that_ship(runtime):
    """Unoptimized it is just within the limit, and a tolerable trade-off takes it beyond."""
    source = text(f"g (float[N,32] x) => (float[N,8] m) <{LOSSY_CONSTANTS}> {{ {LOSSY} }}", 21)
    x = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    x[:, 0] = 15
    model = onnx.parser.parse_model(source)
    weights, scales = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer[:2])
    exact, (shipped,) = x @ (weights * scales), outputs(write(source), {"x": x})
    assert check_expected(source, {"x": x}, {"m": exact}, python=runtime(TODAY)).verdict == "pass"

    away = (exact - shipped) / np.sqrt(np.mean((exact - shipped) ** 2))
    expected = exact + 0.19 * exact.std() * away
    result = check_expected(source, {"x": x}, {"m": expected}, python=runtime(TODAY), out="out")
    assert result.verdict == "fault" and any("--expected" in finding.message for finding in result.findings)
    assert "session.qdq_matmulnbits_accuracy_level" in result.fixes[0].session.config


def test_an_integer_softmax_that_is_one_step_off_is_no_fault(runtime):
    source = text("""g (float[N,10] x) => (float[N,10] y)
        <float step = {0.05}, uint8 middle = {128}, float fine = {0.003921569}, uint8 zero = {0}> {
        q = QuantizeLinear(x, step, middle) d = DequantizeLinear(q, step, middle) p = Softmax(d)
        r = QuantizeLinear(p, fine, zero) y = DequantizeLinear(r, fine, zero) }""")
    x = {"x": 2 * np.random.default_rng(0).standard_normal((64, 10), "f4")}
    exact, fused = (outside.run(runtime(TODAY), write(source), x, level=level)[0] for level in ("disable", "all"))
    assert np.mean(exact != fused) > 0.01 and np.abs(exact - fused).max() < 0.004
    assert ortcheck.check("model.onnx", inputs=x, python=runtime(TODAY), tool="none").exit_status == 0
