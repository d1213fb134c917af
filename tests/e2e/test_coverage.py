"""A pass covers only what was judged, and what is compared is what the user gave."""

import halves
import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, check_text, numbers, text, write
from onnxruntime.quantization import quantize_dynamic
from pairs import check_pair, outputs

import ortcheck

RANDOM = np.random.default_rng(0)
TRACED_AT_ONE = text(f"""g (float[batch,2,4] x) => (float[batch,3,4] y) <float[1,1,4] token = {numbers(4)}>
    {{ t = Tanh(x) [join] y = Concat<axis=1>(token, t) }}""")
ONE = {"x": RANDOM.standard_normal((1, 2, 4), "f4")}
CENTRED = text(f"""g (float[N,T,8] x) => (float[N,T,8] y) <float[8,8] w = {numbers(64)}>
    {{ m = MatMul(x, w) [mean] mean = ReduceMean<axes=[2]>(m) y = Sub(m, mean) }}""")


def detector(threshold, seed=0):
    return text(f"""g (float[64,4] x) => (float[K,4] found)
        <float[4] v = {numbers(4)}, float[4,4] w = {numbers(16, seed)}, float limit = {{{threshold}}}>
        {{ s = MatMul(x, v) keep = Greater(s, limit) boxes = MatMul(x, w) found = Compress<axis=0>(boxes, keep) }}""")


def two_heads(first, second, width=3):
    """`a` and `b` are the heads. The arguments name them, in the order of the outputs."""
    (head1, name1), (head2, name2) = first, second
    widths = {"a": 3, "b": width}
    return text(f"""g (float[N,4] x) => (float[N,{widths[head1]}] {name1}, float[N,{widths[head2]}] {name2})
        <float[4,3] a = {numbers(12, 1)}, float[4,{width}] b = {numbers(4 * width, 2)}>
        {{ [{head1}] {name1} = MatMul(x, {head1}) [{head2}] {name2} = MatMul(x, {head2}) }}""")


@pytest.mark.parametrize("inputs", [None, ONE])
@pytest.mark.parametrize("sizes", [{"dim": {"batch": [1, 8]}}, {"dim": {"batch": [8]}}, {"shape": {"x": [8, 2, 4]}}])
def test_a_named_size_that_fails_is_broken(runtime, sizes, inputs):
    result = check_text(TRACED_AT_ONE, runtime(TODAY), inputs, **sizes)
    assert (result.verdict, result.findings[0].nodes, result.findings[0].severity) == ("broken", ["join"], "error")


@pytest.mark.parametrize("options", [{"inputs": {"x": np.ones((2, 4), "f4")}}, {"samples": 1}])
def test_each_named_size_gets_a_sample(runtime, options):
    result = check_text(HEALTHY, runtime(TODAY), dim={"N": [2, 7, 9]}, **options)
    sizes = [sample.shapes["x"][0] for sample in result.coverage.samples if sample.origin != "edge"]
    assert (result.verdict, sizes) == ("pass", [2, 7, 9])


def test_a_named_size_that_the_reference_refuses_is_unchecked():
    result = check_pair(CENTRED, CENTRED.replace("N,T,", "N,5,"), None, dim={"T": [5, 6]})
    assert (result.verdict, "--dim T=6" in result.reason) == ("unchecked", True)


@pytest.mark.parametrize("fixed", ["1,T,", "1,7,"])
def test_a_reference_at_batch_1_is_run_row_by_row(fixed):
    reference = CENTRED.replace("N,T,", fixed)
    assert check_pair(CENTRED, reference, None).verdict == "pass"
    result = check_pair(CENTRED.replace("axes=[2]", "axes=[0,2]"), reference, None)
    assert (result.verdict, result.findings[0].nodes) == ("fault", ["mean"])
    assert "each row alone is right" in result.findings[0].message


def test_a_quantized_file_is_compared_with_the_rows_of_its_reference():
    inputs = {"x": RANDOM.standard_normal((4, 5, 8), "f4")}
    for axes, verdict in (("[2]", "pass"), ("[0,2]", "fault")):
        quantize_dynamic(write(CENTRED.replace("[2]", axes), "float.onnx"), "int8.onnx")
        result = check_pair(onnx.load("int8.onnx"), CENTRED.replace("N,T,", "1,T,"), inputs)
        assert (result.verdict, result.differences[0].against) == (verdict, "reference")


def test_agreeing_on_an_output_that_is_always_empty_is_no_pass():
    result = check_pair(detector(1000, seed=1), detector(1000), None)
    assert (result.verdict, "found is empty" in result.reason) == ("unchecked", True)
    assert check_pair(detector(0), detector(1000), None).verdict == "fault"


def test_a_rewrite_that_only_met_empty_tensors_is_no_pass(runtime):
    source = detector(1000).replace(
        "found = Compress<axis=0>(boxes, keep)", "c = Compress<axis=0>(boxes, keep) m = MatMul(c, w) found = Add(m, v)"
    )
    result = check_text(source, runtime(TODAY))
    assert (result.verdict, "only empty tensors" in result.reason) == ("unchecked", True)


def test_a_quantized_detector_that_never_finds_the_same_boxes_is_no_pass():
    quantize_dynamic(write(detector(-1, seed=1), "float.onnx"), "int8.onnx")
    assert check_pair(onnx.load("int8.onnx"), detector(1), None).verdict == "unchecked"


def test_a_float16_file_that_fails_only_with_its_tensors_rounded_is_a_fault():
    source = text("""g (float[2] x) => (float[2] y) <float[4] table = {1, 2, 3, 4}, float step = {100}>
        { square = Mul(x, x) size = Sqrt(square) place = Div(size, step)
        i = Cast<to=7>(place) y = Gather(table, i) }""")
    result = check_pair(halves.converted(source, keep_io_types=True), source, {"x": np.float32([150, 350])})
    assert (result.verdict, result.findings[0].kind) == ("fault", "run-error")


@pytest.mark.parametrize(
    ("operation", "x", "expected", "verdict"),
    [
        ("float16", [1, 12], np.exp(np.float32([1, 12])), "broken"),
        ("float16", [1, 2], np.exp(np.float64([1, 2])), "pass"),
        ("int32", [1, 2], np.int64([2, 7 + 2**32]), "broken"),
        ("int32", [1, 2], np.int64([2, 7]), "pass"),
    ],
)
def test_expected_values_are_not_cast_to_a_type_that_cannot_hold_them(operation, x, expected, verdict):
    to = {"float16": 10, "int32": 6}[operation]
    path = write(text(f"g (float[2] x) => ({operation}[2] y) {{ e = Exp(x) y = Cast<to={to}>(e) }}"))
    assert ortcheck.check(path, inputs={"x": np.float32(x)}, expected={"y": expected}).results[0].verdict == verdict


@pytest.mark.parametrize("width", [2, 3])
def test_renamed_outputs_pair_by_shape_and_then_by_value(width):
    reference = two_heads(("a", "boxes"), ("b", "scores"), width)
    converted = two_heads(("b", "out0"), ("a", "out1"), width)
    assert check_pair(converted, reference, None).verdict == "pass"

    result = check_pair(converted.replace(numbers(12, 1), numbers(12, 3)), reference, None)
    assert (result.verdict, result.findings[0].nodes) == ("fault", ["a"])
    inputs = {"x": RANDOM.standard_normal((2, 4), "f4")}
    assert outside.agree(outputs("reference.onnx", inputs)[::-1], outputs("out/model.fixed.onnx", inputs))


def test_renamed_outputs_that_nothing_tells_apart_are_refused():
    converted = two_heads(("b", "out0"), ("a", "out1")).replace(numbers(12, 1), numbers(12, 3))
    with pytest.raises(ValueError, match="out0, out1 match none"):
        check_pair(converted.replace(numbers(12, 2), numbers(12, 4)), two_heads(("a", "boxes"), ("b", "scores")), None)
