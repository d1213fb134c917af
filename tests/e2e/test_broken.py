"""Models that are wrong before any optimizer."""

from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, numbers, text, write

import ortcheck


def check(source, **options):
    return ortcheck.check(write(source), tool="none", out="out", **options).results[0]


def test_a_failure_is_traced_to_its_node_source_and_cause():
    model = onnx.parser.parse_model(
        text(f"""g (float[N,?] x) => (float[N,2] y) <float[3,2] w = {numbers(6)}, float[N,3] h>
        {{ [relu] h = Relu(x) [head] y = MatMul(h, w) }}""")
    )
    recorded = {
        "name_scopes": "['', 'net.head', 'linear']",
        "class_hierarchy": "['app.Net', 'torch.nn.modules.linear.Linear', 'aten.linear.default']",
        "stack_trace": 'File "app.py", line 12, in forward\n  File "/lib/torch/nn/linear.py", line 134, in forward',
    }
    for key, value in recorded.items():
        model.graph.node[1].metadata_props.add(key=f"pkg.torch.onnx.{key}", value=value)
    np.savez("in.npz", x=np.ones((2, 5), "f4"))
    result = check(model, inputs="in.npz")
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.level, finding.culprits) == ("broken", "model", "disable", [])
    assert (finding.nodes, finding.source) == (["head"], "module net.head (Linear), app.py:12")
    assert finding.trace[0] == "MatMul receives h [2,5]."
    assert finding.trace[-1] == "The problem starts at relu: h is [2,5], but the model declares [N,3]."


def test_an_invalid_graph_is_broken_and_its_nameless_node_is_found():
    result = check(text("g (float[2] x, int64[2] k) => (float[2] y) { a = Neg(x) b = Add(a, k) y = Neg(b) }"))
    assert (result.verdict, result.findings[0].kind, result.findings[0].nodes) == ("broken", "load-error", ["b"])


def test_expected_outputs_are_the_reference():
    source, x = text("g (float[3] x) => (float[3] y) { y = Neg(x) }"), np.array([1, 2, 3], "f4")
    np.savez("in.npz", x=x)
    for y, options, verdict in ((-x, {}, "pass"), (-1.01 * x, {}, "broken"), (-1.01 * x, {"rtol": 0.02}, "pass")):
        np.savez("want.npz", y=y.astype("f8"))
        assert check(source, inputs="in.npz", expected="want.npz", **options).verdict == verdict


def test_a_kernel_rule_asks_the_runtime_and_its_repair_must_match_expected(runtime):
    source = text(
        """g (float[1,1,T] x) => (float[1,1,S] y)
        { y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2], strides=[2]>(x) }""",
        13,
    )
    np.savez("in.npz", x=np.array([[[1, 3, 8]]], "f4"))
    np.savez("want.npz", y=np.array([[[2, 8]]], "f4"))
    assert check(source, python=runtime(TODAY)).verdict == "pass"
    assert check(source.replace("T]", "4]"), python=runtime("1.23.2")).verdict == "pass"
    result = check(source, python=runtime("1.23.2"), inputs="in.npz", expected="want.npz")
    assert (result.verdict, result.fixes[0].session) == ("broken", None)
    assert outside.run(runtime("1.23.2"), "out/model.fixed.onnx", "in.npz")[0].tolist() == [[[2, 8]]]
    np.savez("want.npz", y=np.array([[[2, 9]]], "f4"))
    assert not check(source, python=runtime("1.23.2"), inputs="in.npz", expected="want.npz").fixes
    assert not Path("out/model.fixed.onnx").exists()


def test_a_frozen_length_is_found_from_the_graph_and_thawed_everywhere(runtime):
    source = text("""g (float[B,T,6] x) => (float[B,T,6] y)
        <int64[4] heads = {1,37,2,3}, int64[3] merged = {1,37,6}>
        { [split] h = Reshape(x, heads) s = Softmax(h) [merge] y = Reshape(s, merged) }""")
    result = check(source)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["split", "merge"])
    x = np.random.default_rng(0).standard_normal((3, 5, 6), "f4")
    powers = np.exp(x.reshape(3, 5, 2, 3))
    want = (powers / powers.sum(-1, keepdims=True)).reshape(x.shape)
    assert outside.agree([want], outside.run(runtime(TODAY), "out/model.fixed.onnx", {"x": x}))


def test_a_maximum_length_is_no_fault_unless_strict():
    source = text("""g (float[T] x) => (float[T] y) <int64[1] zero = {0}, int64[1] most = {8}>
        { first = Slice(x, zero, most) y = Add(x, first) }""")
    result = check(source)
    assert result.verdict == "pass"
    assert "T runs at 1, 2, 3, 5, 6, and fails at 10" in result.findings[0].message
    assert check(source, strict=True).verdict == "broken"
    assert not check(HEALTHY, strict=True).findings


def filterbank(shape, after):
    """Mono gives rank 2 and several channels rank 3, but the file admits no mono."""
    return text(f"""g (float[{shape}] x) => (float[] y) <int64 one = {{1}}, int64[2] odd = {{77,13}}> {{
        shape = Shape(x) channels = Gather(shape, one) mono = Equal(channels, one)
        [helper] features = If(mono) <
            then_branch = single () => (float[?,?] a) {{ a = ReduceMean<axes=[1], keepdims=0>(x) }},
            else_branch = several () => (float[?,?,?] b) {{ b = Relu(x) }}>
        [later] y = {after} }}""")


@pytest.mark.parametrize("shape", ["3,2,50", "B,2,T"])
def test_an_if_of_two_ranks_is_named_though_no_sample_runs(shape):
    result = check(filterbank(shape, "Transpose<perm=[1,0]>(features)"))
    (finding,) = result.findings
    assert (result.verdict, finding.nodes) == ("broken", ["helper", "later"])
    assert "different rank" in finding.explanation


def test_an_if_of_two_ranks_is_not_blamed_for_a_size_that_was_not_guessed():
    result = check(filterbank("B,7,T", "Reshape(features, odd)"))
    (finding,) = result.findings
    assert (result.verdict, finding.severity, finding.nodes) == ("unchecked", "warning", ["later"])
    assert result.reason.endswith("sizes with --shape.")
    assert check(filterbank("B,7,T", "Reshape(features, odd)"), shape={"x": [1, 7, 143]}).verdict == "pass"


def test_fixed_sizes_that_clash_are_broken():
    result = check(
        text("""g (float[2,6] x) => (float[] y) <int64[1] five = {5}>
        { rows = Shape<end=1>(x) target = Concat<axis=0>(rows, five) [fold] y = Reshape(x, target) }""")
    )
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["fold"])
    assert "whatever the inputs are" in result.findings[0].explanation


def test_fixed_sizes_that_other_values_would_fit_are_unchecked_and_no_sizes_are_asked_for():
    source = text("""g (float[4] x) => (float[] y) <float level = {1e9}, int64[1] four = {4}>
        { loud = Greater(x, level) kept = Compress(x, loud) [fold] y = Reshape(kept, four) }""")
    result = check(source)
    assert (result.verdict, result.findings[0].nodes) == ("unchecked", ["fold"])
    assert "--shape" not in result.reason
    np.savez("in.npz", x=np.arange(2, 6, dtype="f4") * 1e9)
    assert check(source, inputs="in.npz").verdict == "pass"
