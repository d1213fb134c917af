"""The session as it is served: repeated runs, threads, memory, batches and padding."""

import json
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, check_text, numbers, text, write
from onnxruntime.quantization import QuantType, quantize_dynamic

import ortcheck

RANDOM = np.random.default_rng(0)
STATEFUL = text(f"""g (float16[1,12,16] x) => (float16[1,12,16] y)
    <float[16] wide_gain = {numbers(16)}, float[16] wide_bias = {numbers(16, 1)}> {{
    gain = Cast<to=10>(wide_gain) bias = Cast<to=10>(wide_bias) h = Tanh(x)
    [norm] first = LayerNormalization(h, gain, bias) [add] mixed = Add(first, h)
    second = LayerNormalization(mixed, gain, bias) y = Add(second, mixed) }}""")


def stateful():
    """On 1.17.3, this model is correct only in the first run of a session."""
    model = onnx.parser.parse_model(STATEFUL)
    del model.graph.node[:2]
    for tensor in model.graph.initializer:
        half = onnx.numpy_helper.to_array(tensor).astype("f2")
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name.removeprefix("wide_")))
    return model


@pytest.mark.parametrize("count", [0, 1, 3], ids=["generated", "one sample", "three samples"])
def test_a_second_run_that_differs_is_one_error_and_its_option_is_written(runtime, count):
    inputs = [{"x": RANDOM.standard_normal((1, 12, 16)).astype("f2")} for _ in range(count)]
    expected = [outside.run(runtime("1.17.3"), write(stateful()), sample) for sample in inputs]
    options = {"inputs": inputs or None, "expected": expected or None, "python": runtime("1.17.3"), "tool": "none"}
    (result,) = ortcheck.check(write(stateful()), **options).results
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.nodes) == ("fault", "serving", ["norm", "add"])
    assert json.loads(Path("model.ortcheck/session.json").read_text())["enable_mem_pattern"] is False
    assert "options.enable_mem_pattern = False" in result.fixes[0].snippets["Python"]
    assert ortcheck.check("model.onnx", session="model.ortcheck/session.json", **options).exit_status == 0
    assert ortcheck.check("model.onnx", **options | {"python": runtime(TODAY), "expected": None}).exit_status == 0


def test_tune_keeps_the_option_that_makes_runs_repeat(runtime, tune):
    tuned = tune(write(stateful()), "--python", runtime("1.17.3"), "--samples", "2")
    assert tuned["session"]["enable_mem_pattern"] is False
    assert "wrong" not in {candidate["state"] for candidate in tuned["candidates"]}


def scatter(places, reduction="add"):
    count = len(places)
    return text(
        f"""g (float[{count},8] x) => (float[16,8] y) <int64[{count},1] at = {{{", ".join(map(str, places))}}},
        int64[2] size = {{16, 8}}> {{ zeros = ConstantOfShape(size) messages = Tanh(x)
        [sum] y = ScatterND<reduction="{reduction}">(zeros, at, messages) }}""",
        18,
    )


CROWDED = RANDOM.integers(-16, 16, 20_000)


def test_a_scatter_with_repeated_indices_is_reported_and_both_fixes_are_correct(runtime):
    x = RANDOM.standard_normal((len(CROWDED), 8), "f4")
    # Whether a run shows the race is a matter of chance. With --strict, the risk is an error either way.
    result = check_text(scatter(CROWDED), runtime(TODAY), {"x": x}, strict=True, no_fix=False)
    assert (result.verdict, [found.nodes for found in result.findings]) == ("fault", [["sum"]])
    (fix,) = result.fixes
    assert fix.session.intra_op_threads == 1
    want = np.zeros((16, 8))
    np.add.at(want, CROWDED, np.tanh(x))
    for _ in range(10):
        (got,) = outside.run(runtime(TODAY), Path("model.ortcheck", fix.model), {"x": x})
        np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize(("places", "warnings"), [([0, 1, 1], 1), ([0, 1, 2], 0)])
def test_a_scatter_too_small_to_race_warns_only_if_its_indices_repeat(runtime, places, warnings):
    result = check_text(scatter(places), runtime(TODAY), samples=2)
    assert sum(found.stage == "serving" for found in result.findings) == warnings


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
def test_the_rewritten_scatter_takes_any_index_depth_and_size(runtime, reduction):
    source = text(
        f"""g (float[A,5,2] x, int64[N,M,2] at, float[N,M,2] new) => (float[A,5,2] y)
        {{ y = ScatterND<reduction="{reduction}">(x, at, new) }}""",
        18,
    )

    def sample(rows, count):
        x, new = RANDOM.standard_normal((rows, 5, 2), "f4"), RANDOM.standard_normal((count, 3, 2), "f4")
        return {"x": x, "at": RANDOM.integers(-3, 3, (count, 3, 2)), "new": new}

    result = check_text(source, runtime(TODAY), sample(4, 6), strict=True, no_fix=False)
    other = sample(7, 2)
    want = other["x"].copy()
    {"add": np.add, "mul": np.multiply, "max": np.maximum}[reduction].at(
        want, tuple(other["at"].T), other["new"].swapaxes(0, 1)
    )
    assert outside.agree([want], outside.run(runtime(TODAY), Path("model.ortcheck", result.fixes[0].model), other))
    other["at"][0, 0, 1] = 5
    with pytest.raises(Exception, match="out of data bounds"):
        ortcheck.session(Path("model.ortcheck", result.fixes[0].model), "model.ortcheck/session.json").run(None, other)


def test_tune_calls_no_candidate_wrong_for_a_race(runtime, tune):
    tuned = tune(write(scatter(CROWDED)), "--python", runtime(TODAY), "--samples", "1")
    assert tuned["session"]["intra_op_threads"] == 1 and "threads" in tuned["notes"][0]
    assert "wrong" not in {candidate["state"] for candidate in tuned["candidates"]}


def test_random_operators_are_no_fault(runtime):
    source = text(
        "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { r = RandomNormalLike(x) y = Add(x, r) z = Exp(x) }"
    )
    result = check_text(source, runtime(TODAY), samples=2)
    assert (result.verdict, result.findings) == ("pass", [])


def grids(rows):
    nodes = " ".join(
        f"[grid{i}] g{i} = Expand(row{i}, size) n{i} = Gather(g{i}, at) h{i + 1} = Add(h{i}, n{i})" for i in range(4)
    )
    constants = ", ".join(f"float[1,256] row{i} = {numbers(256, i)}" for i in range(4))
    return text(f"""g (float[2,256] h0, int64[2] at) => (float[2,256] h4)
        <int64[2] size = {{{rows}, 256}}, {constants}> {{ {nodes} }}""")


def test_folding_that_multiplies_the_memory_warns_and_strict_writes_the_options(runtime):
    inputs = {"h0": RANDOM.standard_normal((2, 256), "f4"), "at": np.array([0, 5])}
    assert check_text(grids(100), runtime(TODAY), inputs).findings == []
    result = check_text(grids(50_000), runtime(TODAY), inputs)
    (finding,) = result.findings
    assert (result.verdict, finding.kind, finding.culprits) == ("pass", "memory", ["ConstantFolding"])
    assert finding.nodes == ["grid0", "grid1", "grid2", "grid3"]
    (fix,) = check_text(grids(50_000), runtime(TODAY), inputs, strict=True, no_fix=False).fixes
    assert fix.session.disabled_optimizers == ["ConstantFolding"]


LINEAR = text(f"g (float[batch,8] x) => (float[batch,8] y) <float[8,8] w = {numbers(64)}> {{ y = MatMul(x, w) }}")
LOUD_ROW = RANDOM.standard_normal((3, 8), "f4") * np.float32([[40], [1], [2]])


@pytest.mark.parametrize("inputs", [{"x": LOUD_ROW}, [{"x": row[None]} for row in LOUD_ROW]], ids=["batch", "rows"])
def test_dynamic_quantization_makes_a_row_depend_on_its_batch(runtime, inputs):
    options = {"inputs": inputs, "python": runtime(TODAY), "tool": "none"}
    assert ortcheck.check(write(LINEAR, "float.onnx"), **options).results[0].findings == []
    quantize_dynamic("float.onnx", "model.onnx", weight_type=QuantType.QUInt8)
    (result,) = ortcheck.check("model.onnx", **options).results
    (finding,) = result.findings
    assert (result.verdict, finding.nodes) == ("pass", ["x_QuantizeLinear"])
    (alone,), (together,) = (outside.run(runtime(TODAY), "model.onnx", {"x": x}) for x in (LOUD_ROW[1:2], LOUD_ROW))
    size = np.linalg.norm(together[1] - alone[0]) / np.linalg.norm(alone)
    assert f"by {100 * size:.2g}%" in finding.message


@pytest.mark.parametrize(("axis", "nodes"), [("batch", [["mean"]]), ("time", [])])
def test_mixing_rows_warns_only_on_a_batch_axis(runtime, axis, nodes):
    source = text(
        f"g (float[{axis},4] x) => (float[{axis},4] y) {{ [mean] m = ReduceMean<axes=[0]>(x) y = Add(x, m) }}"
    )
    assert [found.nodes for found in check_text(source, runtime(TODAY), samples=4).findings] == nodes


@pytest.mark.parametrize(
    ("pooling", "nodes"),
    [
        ("[pool] y = ReduceMean<axes=[1], keepdims=0>(e)", [["pool"]]),
        ("[pool] y = ReduceMean<axes=[1], keepdims=0>(masked)", [["pool"]]),
        ("y = ReduceSum<keepdims=0>(masked, one)", []),
    ],
    ids=["unmasked", "divided by the padded length", "masked"],
)
def test_a_result_that_depends_on_padding_warns(runtime, pooling, nodes):
    source = text(f"""g (int64[N,T] ids, int64[N,T] attention_mask) => (float[N,4] y)
        <float[20,4] table = {numbers(80)}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{ e = Gather(table, ids)
        f = Cast<to=1>(attention_mask) u = Unsqueeze(f, two) masked = Mul(e, u) {pooling} }}""")
    inputs = {"ids": np.arange(3, 11)[None], "attention_mask": np.ones((1, 8), np.int64)}
    assert [found.nodes for found in check_text(source, runtime(TODAY), inputs).findings] == nodes


@pytest.mark.parametrize(
    ("ending", "nodes"), [("y = Tanh(flat)", []), ("[pool] y = ReduceMean<axes=[0]>(flat)", [["pool"]])]
)
def test_padding_is_tested_on_one_text_of_a_padded_batch(runtime, ending, nodes):
    source = text(f"""g (int64[N,T] ids, int64[N,T] attention_mask) => (float[?,4] y)
        <float[20,4] table = {numbers(80)}, int64[2] rows = {{-1, 4}}> {{ e = Gather(table, ids)
        flat = Reshape(e, rows) {ending} }}""")
    inputs = {"ids": np.arange(16).reshape(2, 8), "attention_mask": np.int64([[1] * 5 + [0] * 3, [0] * 2 + [1] * 6])}
    assert [found.nodes for found in check_text(source, runtime(TODAY), inputs).findings] == nodes


@pytest.mark.parametrize(("axes", "shape", "warnings"), [("1,batch", (1, 3, 8), 1), ("seq,1", (3, 1, 8), 0)])
def test_the_batch_axis_is_found_by_its_name(runtime, axes, shape, warnings):
    quantize_dynamic(write(LINEAR.replace("batch", axes), "float.onnx"), "model.onnx", weight_type=QuantType.QUInt8)
    report = ortcheck.check("model.onnx", inputs={"x": LOUD_ROW.reshape(shape)}, python=runtime(TODAY), tool="none")
    assert len(report.results[0].findings) == warnings


@pytest.mark.parametrize(
    "indices",
    [
        "big = Greater(x, zero) where = NonZero(big) at = Transpose(where)",
        "v, top = TopK(x, two) at = Unsqueeze(top, one)",
    ],
)
def test_indices_that_cannot_repeat_are_no_risk(runtime, indices):
    source = text(
        f"""g (float[8] x) => (float[8] y) <float zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}>
        {{ {indices} new = GatherND(x, at) y = ScatterND<reduction="add">(x, at, new) }}""",
        18,
    )
    assert check_text(source, runtime(TODAY), samples=3, strict=True).verdict == "pass"


def test_an_upgrade_tells_which_fusions_it_loses_and_what_each_release_costs(runtime):
    source = text(
        f"""g (float[B,4] x) => (float[B,4] y) <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}},
        float[4] bias = {numbers(4)}> {{ p = Sin(x) a = Add(p, bias) d = Div(a, root) e = Erf(d) f = Add(e, one)
        m = Mul(a, f) y = Mul(m, half) }}""",
        20,
    )
    source = source.replace("ir_version: 10", "ir_version: 9")
    report = ortcheck.check(write(source), python=[runtime("1.17.3"), runtime("1.20.1")], tool="none", samples=2)
    assert report.exit_status == 0 and "1.20.1 no longer fuses 1 BiasGelu" in report.notes[0]
    assert all(result.cost.peak_megabytes > 0 < result.cost.load_milliseconds for result in report.results)


def test_a_session_takes_every_stored_option_and_warns_of_other_cores():
    stored = {"intra_op_threads": 3, "inter_op_threads": 2, "execution_mode": "parallel", "cores": 1000}
    Path("s.json").write_text(json.dumps(stored | {"enable_mem_pattern": False, "enable_cpu_mem_arena": False}))
    with pytest.warns(UserWarning, match="tuned for 1000 cores"):
        options = ortcheck.session(write(HEALTHY), "s.json").get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads, options.execution_mode.name) == (
        3,
        2,
        "ORT_PARALLEL",
    )
    assert not options.enable_mem_pattern and not options.enable_cpu_mem_arena
    assert ortcheck.check("model.onnx", session="s.json", samples=2).exit_status == 0
