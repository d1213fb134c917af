"""Kernels that real releases get wrong, and releases compared with each other."""

from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from graphs import RULES
from models import HEALTHY, TODAY, numbers, text, write

import ortcheck

FIXED = "out/model.fixed.onnx"
LAST_WINDOW = text("""g (float[1,1,T] x) => (float[1,1,?] y)
    { h = Tanh(x) [pool] p = MaxPool<ceil_mode=1, kernel_shape=[2], strides=[3]>(h) y = Neg(p) }""")
SIX = {"x": np.float32([[[0, 1, 2, 3, 4, 5]]])}
BORDER = text("""g (float[1,1,4,4] x, float[1,1,2,2] grid) => (float[1,1,1,2] y)
    { [warp] y = GridSample<mode="bicubic", padding_mode="border">(x, grid) }""", 16)  # fmt: skip
OUTSIDE = {"x": np.float32(np.arange(16).reshape(1, 1, 4, 4) ** 2), "grid": np.float32([[[[-1.1, 0.3], [0.9, 1.05]]]])}


def check(source, python, inputs=None, expected=None, **options):
    for option, arrays in (("inputs", inputs), ("expected", expected)):
        if arrays:
            np.savez(f"{option}.npz", **arrays)
            options[option] = f"{option}.npz"
    return ortcheck.check(write(source), python=python, tool="none", out="out", **options)


@pytest.mark.parametrize("opset", [10, 17])
def test_a_wrong_shape_is_broken_with_no_expected_and_the_fix_serves_every_size(runtime, opset):
    old = runtime("1.20.1")
    (result,) = check(LAST_WINDOW.replace('"": 17', f'"": {opset}'), old, SIX).results
    assert (result.verdict, [(found.kind, found.nodes) for found in result.findings]) == (
        "broken",
        [("shape", ["pool"])],
    )
    for length, last in ((6, 4), (7, 6)):
        x = np.arange(length, dtype=np.float32) / 10
        (got,) = outside.run(old, FIXED, {"x": x[None, None]})
        np.testing.assert_allclose(got.ravel(), -np.tanh(x[sorted({1, 4, last})]), atol=1e-6)
    assert check(LAST_WINDOW, runtime(TODAY), SIX).results[0].findings == []


def test_a_size_that_no_sample_has_is_only_a_warning(runtime):
    five = {"x": SIX["x"][..., :5]}
    (result,) = check(LAST_WINDOW, runtime("1.20.1"), five).results
    assert (result.verdict, result.findings[0].severity, result.fixes) == ("pass", "warning", [])
    assert not check(LAST_WINDOW.replace("T]", "5]"), runtime("1.20.1"), five).results[0].findings


def test_every_valid_node_that_the_runtime_refuses_is_rewritten(runtime):
    convs = " ".join(f'[c{i}] h{i + 1} = Conv<auto_pad="SAME_UPPER", dilations=[{i + 2}]>(h{i}, w)' for i in range(4))
    source = text(f"g (float[1,1,T] h0) => (float[1,1,T] h4) <float[1,1,3] w = {{0, 1, 1}}> {{ {convs} }}")
    (result,) = check(source, runtime(TODAY)).results
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["c0", "c1", "c2", "c3"])
    want = x = np.arange(9, dtype=np.float32)
    for dilation in range(2, 6):
        want = want + np.pad(want[dilation:], (0, dilation))
    assert outside.agree([want[None, None]], outside.run(runtime(TODAY), FIXED, {"h0": x[None, None]}))


def test_no_optimizer_is_blamed_for_memory_that_a_kernel_leaves_unwritten(runtime):
    source = text("""g (float[1,T] x) => (float[1,?] y) <int64[4] pads = {0, 6, 0, 6}, float two = {2}>
        { h = Mul(x, two) [wide] p = Pad<mode="reflect">(h, pads) y = Div(p, two) }""")
    x = np.float32([[1, 2, 3]])
    (result,) = check(source, runtime("1.23.2"), {"x": x}).results
    assert [(found.stage, found.nodes) for found in result.findings] == [("model", ["wide"])]
    assert set(result.levels.values()) == {"ok"}
    assert outside.agree([np.pad(x, [(0, 0), (6, 6)], "reflect")], outside.run(runtime("1.23.2"), FIXED, {"x": x}))
    assert check(source, runtime(TODAY)).results[0].verdict == "pass"  # generated lengths may just be too short


def test_a_large_mean_is_a_fault_only_where_the_kernel_loses_it(runtime):
    source = text(f"""g (float[N,64] x) => (float[N,64] y) <float[64] gain = {numbers(64)}>
        {{ [norm] y = LayerNormalization(x, gain) }}""")
    inputs = {"x": 1000 + np.random.default_rng(0).standard_normal((4, 64), np.float32)}
    (result,) = check(source, runtime("1.23.2"), inputs).results
    assert (result.verdict, len(result.findings), len(result.fixes)) == ("broken", 1, 1)
    assert not check(source, runtime(TODAY), inputs).results[0].findings


def test_with_no_majority_it_is_unchecked_and_expected_or_another_release_decides(runtime):
    old, new = runtime("1.14.1"), runtime(TODAY)
    (alone,) = check(BORDER, old, OUTSIDE).results
    assert (alone.verdict, alone.findings[0].severity, alone.findings[0].nodes) == ("unchecked", "warning", ["warp"])
    (wrong,), (right,) = (outside.run(python, "model.onnx", OUTSIDE) for python in (old, new))

    assert not check(BORDER, old, OUTSIDE, {"y": wrong}).results[0].findings
    (result,) = check(BORDER, old, OUTSIDE, {"y": right}).results
    assert (result.verdict, result.findings[0].nodes, len(result.fixes)) == ("broken", ["warp"], 1)

    report = check(BORDER, [old, new], OUTSIDE)
    assert [result.verdict for result in report.results] == ["broken", "pass"]
    assert report.notes[0] == f"model.onnx: 1.14.1 and {TODAY} diverge at warp, and {TODAY} is correct."
    assert report.results[0].fixes[0].proved_on == ["1.14.1", TODAY]
    assert all(outside.agree([right], outside.run(python, FIXED, OUTSIDE)) for python in (old, new))


def test_it_says_when_no_node_explains_expected(runtime):
    (result,) = check(LAST_WINDOW, runtime(TODAY), SIX, {"y": np.float32([[[1, 2]]])}).results
    assert (result.verdict, result.findings[0].nodes) == ("broken", [])
    assert "could not trace the difference to a node" in result.findings[0].explanation


def test_an_axis_with_two_lengths_is_renamed(runtime):
    (result,) = check(RULES["shared_axis_name"].example, runtime(TODAY), {"past": np.ones((3, 4), np.float32)}).results
    assert result.verdict == "broken" and "re-use buffer" in result.findings[0].message
    graph = onnx.load(FIXED).graph
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in (*graph.input, *graph.output)] == ["T", "T_2"]


def test_releases_that_agree_get_a_table_of_change_and_speed(runtime):
    report = check(HEALTHY, [runtime(TODAY), runtime("1.23.2")])
    newer, older = report.results
    assert report.exit_status == 0 and newer.milliseconds > 0 and older.milliseconds > 0
    assert [found.against for found in newer.differences] == ["unoptimized", "1.23.2"]
    assert "change" in str(report) and "Change from the release before" in Path("out/report.html").read_text()


@pytest.mark.parametrize("tolerance", [{}, {"atol": 1e-3}])
def test_a_change_that_no_cross_check_covers_is_a_fault_of_the_later_release(runtime, tolerance):
    source = LAST_WINDOW.replace("p = MaxPool", "p, indices = MaxPool")
    older, newer = check(source, [runtime("1.20.1"), runtime(TODAY)], SIX, **tolerance).results
    (finding,) = newer.findings
    assert (older.verdict, newer.verdict) == ("pass", "fault")
    assert (finding.stage, finding.kind, finding.nodes, finding.culprits) == ("release", "shape", ["pool"], [TODAY])


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("MaxPool<ceil_mode=1, kernel_shape=[2,2], strides=[2,2]>(x)", 17),
        ("Conv<dilations=[2,2]>(x, w)", 17),
        ("Conv<dilations=[2]>(x)", 17),
        ("LayerNormalization(x)", 17),
        ("LayerNormalization<axis=7>(x, v)", 17),
        ("GroupNormalization<num_groups=5>(x, v, v)", 21),
        ("GridSample(x, v)", 20),
        ('Pad<mode="reflect">(x, v)', 17),
        ("MaxPool<ceil_mode=1, kernel_shape=[2], strides=[2]>(x)", 99),
    ],
)
def test_no_kernel_is_blamed_for_a_node_that_is_not_valid(node, opset):
    constants = f"float[1,2,3] w = {numbers(6)}, float[3] v = {numbers(3)}"
    source = text(f"g (float[N,C,T] x) => (float[?,?,?] y) <{constants}> {{ y = {node} }}", opset)
    (result,) = check(source, None, {"x": np.ones((1, 2, 8), np.float32)}).results
    assert result.verdict in ("broken", "unchecked") and not result.fixes
    assert RULES["wrong_kernel"].explanation not in [finding.explanation for finding in result.findings]
