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
    sizes = {sample.shapes["x"][0] for sample in result.coverage.samples if sample.origin != "edge"}
    assert (result.verdict, sizes) == ("pass", {2, 7, 9})


def test_a_named_size_that_the_reference_refuses_is_unchecked():
    result = check_pair(CENTRED, CENTRED.replace("N,T,", "N,5,"), None, dim={"T": [5, 6]})
    assert (result.verdict, "--dim T=6" in result.reason) == ("unchecked", True)


@pytest.mark.parametrize("fixed", ["1,T,", "1,7,"])
def test_a_reference_at_batch_1_is_run_row_by_row(fixed):
    reference = CENTRED.replace("N,T,", fixed)
    assert check_pair(CENTRED, reference, None).verdict == "pass"
    result = check_pair(CENTRED.replace("axes=[2]", "axes=[0,2]"), reference, None)
    assert (result.verdict, result.findings[0].nodes) == ("fault", ["mean"])
    assert "each row of the batch is correct when run alone" in result.findings[0].message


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


def test_renamed_outputs_that_match_none_are_a_fault_with_no_fix_that_could_swap_them():
    converted = two_heads(("b", "out0"), ("a", "out1")).replace(numbers(12, 1), numbers(12, 3))
    reference = two_heads(("a", "boxes"), ("b", "scores"))
    result = check_pair(converted.replace(numbers(12, 2), numbers(12, 4)), reference, None)
    assert (result.verdict, result.fixes) == ("fault", [])
    assert any("out0, out1" in note for note in result.notes)


@pytest.mark.parametrize("sizes", [{"dim": {"t1": [32]}}, {"shape": {"x": [4, 32]}}])
@pytest.mark.parametrize("lengths", [(5, 9), (9, 5)])
def test_an_axis_that_is_tied_under_another_name_grows_with_the_named_one(sizes, lengths):
    path = write(text("g (float[b1,t1] x, float[b2,t2] w) => (float[b1,t1] y) { y = Mul(x, w) }"))
    inputs = [{name: RANDOM.standard_normal((2, length), "f4") for name in "xw"} for length in lengths]
    (result,) = ortcheck.check(path, inputs=inputs, **sizes).results
    assert (result.verdict, result.coverage.samples[-1].shapes["w"][1]) == ("pass", 32)


def test_a_frozen_reshape_is_repaired_when_only_the_size_that_fails_is_named(runtime):
    source = text("g (float[b,2,4] x) => (float[b,8] y) <int64[2] flat = {1, 8}> { t = Tanh(x) y = Reshape(t, flat) }")
    result = check_text(source, runtime(TODAY), dim={"b": [4]}, no_fix=False)
    assert (result.verdict, [fix.unfixed for fix in result.fixes]) == ("broken", [[]])


def test_a_named_size_is_compared_on_the_users_values_where_noise_finds_nothing():
    reference = text("""g (float[b,4] x) => (float[K,4] found) <float limit = {50}> {
        s = ReduceMax<axes=[1], keepdims=0>(x) keep = Greater(s, limit) mean = ReduceMean<axes=[1]>(x)
        c = Sub(x, mean) found = Compress<axis=0>(c, keep) }""")
    converted = write(reference.replace("ReduceMean<axes=[1]", "ReduceMean<axes=[0,1]"))
    options = {"reference": write(reference, "reference.onnx"), "no_fix": True}
    inputs = [{"x": np.float32([[100, 0, 0, k]])} for k in (0, 40)]
    assert ortcheck.check(converted, inputs=inputs, **options).results[0].verdict == "pass"
    assert ortcheck.check(converted, inputs=inputs, dim={"b": [4]}, **options).results[0].verdict == "fault"


def test_an_output_with_no_batch_axis_does_not_hide_a_fault_in_another():
    source = CENTRED.replace("y) <", "y, float total) <").replace("y = Sub", "total = ReduceMax<keepdims=0>(m) y = Sub")
    reference = source.replace("N,T,", "1,T,")
    assert check_pair(source, reference, None).verdict == "pass"
    assert check_pair(source.replace("axes=[2]", "axes=[0,2]"), reference, None, no_fix=True).verdict == "fault"


@pytest.mark.parametrize(
    "source",
    [
        "g (float[seq,4] x) => (float[seq,4] y) <int64 time = {0}> { y = CumSum(x, time) }",
        "g (float[N,4] x) => (int64[2,K] y) <float zero = {0}> { p = Greater(x, zero) y = NonZero(p) }",
    ],
    ids=["time is no batch", "boxes with their image's index"],
)
def test_rows_that_rightly_depend_on_their_place_are_no_fault(source):
    reference = source.replace("[seq,", "[1,").replace("[N,", "[1,")
    assert check_pair(text(source), text(reference), None).verdict == "pass"


def test_a_flag_that_never_changes_is_covered_only_if_both_files_compute_it_alike():
    source = text("""g (float[N,4] x) => (float[N,4] p, bool[N] sure) <float limit = {2}>
        { p = Softmax(x) top = ReduceMax<axes=[1], keepdims=0>(p) sure = Greater(top, limit) }""")
    assert check_pair(source, source, None, atol=0.01, tool="float16").verdict == "pass"
    assert check_pair(source, source.replace("{2}", "{3}"), None).verdict == "unchecked"
