"""`--target`, on the real onnxruntime-web and on ONNX Runtime's wheels under qemu."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from halves import four_bit_layers
from models import HEALTHY, TODAY, check_text, numbers, text, write

import ortcheck
from ortcheck.runtime import releases


def on(*names):
    return pytest.mark.parametrize("target", names, indirect=True)


def halves(source):
    """Parse a model whose weights are written as floats, and turn every float into float16."""
    model = onnx.parser.parse_model(source)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


RANDOM = np.random.default_rng(0)
STALE_SHAPE = text("""g (float[2,6] x) => (float[2,6] y) <float[2,5] r> { [relu] r = Relu(x) [tanh] y = Tanh(r) }""")
HALF_POOL = text(f"""g (float[1,2,8,8] x) => (float[1,2,4,4] y) <float[2,2,1,1] w = {numbers(4)}>
    {{ [conv] c = Conv(x, w) [pool] y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c) }}""", 19)  # fmt: skip


@on("web", "arm64", "x86-avx2")
def test_a_healthy_model_passes_and_every_report_names_the_machine(runtime, target):
    report = ortcheck.check(write(HEALTHY), python=runtime(TODAY), target=target, tool="none", samples=2, out="out")
    (result,) = report.results
    (run,) = result.targets
    assert (result.verdict, result.findings, result.checks[target]) == ("pass", [], "ok")
    assert (run.levels["disable"], run.levels["all"]) == ("ok", "ok")
    assert ("AVX2" in run.cpu_features, "AVX512F" in run.cpu_features) == (target == "x86-avx2", False)
    assert bool(run.emulated_cpu) == (target != "web")
    assert f"Target {target} (" in Path("out/report.html").read_text()


@on("web")
def test_a_stale_shape_is_fatal_on_the_web_and_the_reproducer_shows_it(runtime, target):
    result = check_text(STALE_SHAPE, runtime(TODAY), target=target, samples=2, no_fix=False)
    (finding,), (fix,) = result.findings, result.fixes
    assert (result.verdict, finding.provider, finding.kind, fix.unfixed) == ("fault", "web", "load-error", [])
    folder = Path("model.ortcheck", finding.reproducer)
    assert "WASM" in (folder / "issue.md").read_text()

    def reproduce():
        modules = next(releases.cache().glob("web-up-to-1.32/node_modules"))
        return subprocess.run(["node", folder / "repro.js"], env={**os.environ, "NODE_PATH": modules}, check=False)

    assert reproduce().returncode == 1
    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]
    onnx.save(model, folder / "model.onnx")
    assert reproduce().returncode == 0


@on("arm64")
def test_an_optimizer_that_breaks_a_model_only_on_arm_is_named_and_fixed(runtime, target):
    inputs = {"x": RANDOM.standard_normal((1, 2, 8, 8)).astype("f2")}
    result = check_text(halves(HALF_POOL), runtime(TODAY), inputs, target=target, no_fix=False)
    (finding,), (fix,) = result.findings, result.fixes
    assert (result.verdict, finding.culprits, finding.provider) == ("fault", ["NhwcTransformer"], "arm64")
    assert (result.levels["all"], fix.unfixed, fix.milliseconds.get("arm64")) == ("ok", [], None)
    assert "ARM64" in Path("model.ortcheck", finding.reproducer, "issue.md").read_text()
    assert json.loads(Path("model.ortcheck/session.json").read_text())["provider"] == "CPUExecutionProvider"


@on("arm64")
def test_a_float16_sum_that_stalls_on_arm_is_computed_in_float32(runtime, target):
    model = halves(text("g (float[1,2,96,96] x) => (float[1,2,1,1] y) { r = Abs(x) [mean] y = GlobalAveragePool(r) }"))
    inputs = {"x": RANDOM.standard_normal((1, 2, 96, 96)).astype("f2")}
    result = check_text(model, runtime(TODAY), inputs, target=target, no_fix=False)
    assert (result.verdict, result.findings[0].nodes, result.fixes[0].unfixed) == ("fault", ["mean"], [])
    (got,) = outside.run(runtime(TODAY), "model.ortcheck/model.fixed.onnx", inputs)
    np.testing.assert_allclose(got.ravel(), np.abs(inputs["x"]).mean((0, 2, 3), "f8"), rtol=2e-3)


def amplified_mean(size, power):
    source = text(f"""g (float[1,16,{size},{size}] x) => (float[1,16,1,1] y) <float two = {{2}}, float p = {{{power}}}>
        {{ s = Sigmoid(x) [mean] m = GlobalAveragePool(s) g = Mul(m, two) y = Pow(g, p) }}""")
    return halves(source)


@on("arm64")
def test_float16_rounding_that_adds_up_is_a_warning_on_generated_inputs_only(runtime, target):
    model = amplified_mean(40, 6)
    result = check_text(model, runtime(TODAY), target=target, samples=2)
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("pass", ["precision"])
    assert set(result.targets[0].levels.values()) == {"warning"}

    strict = check_text(model, runtime(TODAY), target=target, samples=2, strict=True)
    assert (strict.verdict, "mean" in strict.findings[0].nodes) == ("fault", True)
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 16, 40, 40)).astype("f2")}
    assert check_text(model, runtime(TODAY), inputs, target=target).verdict == "fault"


@on("arm64")
@pytest.mark.parametrize("size", [66, 96])
def test_one_float16_node_that_is_far_off_is_a_fault_on_generated_inputs(runtime, target, size):
    result = check_text(amplified_mean(size, 1), runtime(TODAY), target=target, samples=2)
    assert (result.verdict, result.findings[0].nodes) == ("fault", ["mean"])


@on("arm64")
def test_a_tensor_that_overflows_on_arm_stays_in_float32_until_it_is_small_again(runtime, target):
    model = halves(text("g (float[8] x) => (float[8] y) <float c = {0.001}> { [add] s = Add(x, x) y = Mul(s, c) }"))
    inputs = {"x": RANDOM.uniform(4e4, 6e4, 8).astype("f2")}
    result = check_text(model, runtime(TODAY), inputs, target=target, no_fix=False)
    assert (result.verdict, result.findings[0].nodes[0], result.fixes[0].unfixed) == ("fault", "add", [])


@on("arm64")
def test_a_result_that_onnx_leaves_undefined_is_a_warning(runtime, target):
    source = text("g (float[4] x) => (uint8[4] y) { [cast] y = Cast<to=2>(x) }")
    result = check_text(source, runtime(TODAY), {"x": np.array([-3, -70, 5, 9], "f4")}, target=target)
    (finding,) = result.findings
    assert (result.verdict, finding.severity, finding.nodes, result.notes) == ("pass", "warning", ["cast"], [])
    assert result.targets[0].levels["disable"] == "warning"


@on("web", "arm64", "x86-avx2")
def test_a_target_may_round_the_input_of_a_4_bit_matmul_differently(runtime, target):
    model = four_bit_layers()
    model.graph.node.extend(onnx.parser.parse_node(node) for node in ("r = Relu(h4)", "found = NonZero(r)"))
    model.graph.output.add(name="found")
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 64), "f4")}
    result = check_text(model, runtime(TODAY), inputs, target=target, strict=True)
    assert (result.verdict, result.findings) == ("pass", [])


@on("arm64")
def test_the_float16_sums_of_a_kernel_that_the_model_does_not_use_are_no_fault(runtime, target):
    model = onnx.parser.parse_model(text("""g (float16[2,16384] x) => (float16[2,16] y) { s = Sigmoid(x)
        m = com.microsoft.MatMulNBits<K=16384, N=16, bits=4, block_size=32, accuracy_level=4>(s, packed, scales)
        y = LayerNormalization(m, gain) }""", domains=', "com.microsoft": 1'))  # fmt: skip
    random = np.random.default_rng(0)
    codes = random.integers(2, 16, (16, 512, 16, 2), np.uint8)  # a positive mean, so that the sums grow
    weights = {"packed": codes[..., 0] * 16 + codes[..., 1], "scales": np.full(8192, 0.01, "f2")}
    weights["gain"] = np.ones(16, "f2")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    result = check_text(model, runtime(TODAY), {"x": random.standard_normal((2, 16384)).astype("f2")}, target=target)
    assert (result.verdict, result.targets[0].levels["all"]) == ("pass", "ok")


@on("arm64")
def test_the_rounding_in_a_4_bit_matmul_hides_no_fault_of_another_node(runtime, target):
    model = four_bit_layers("[add] s = Add(x, x) d = Div(s, x) t = Sigmoid(d) h0 = Cast<to=1>(t)", "float16")
    inputs = {"x": np.random.default_rng(0).uniform(1e4, 6e4, (3, 64)).astype("f2")}
    result = check_text(model, runtime(TODAY), inputs, target=target)
    assert (result.verdict, "add" in result.findings[0].nodes) == ("fault", True)


@on("x86-avx2")
def test_int8_sums_that_saturate_on_avx2_are_found(runtime, target):
    source = text(f"""g (float[2,64] x) => (float[2,4] y) <int8[64,4] w = {{{", ".join(["127"] * 256)}}},
        float s = {{0.01}}, uint8 z = {{0}}, int8 wz = {{0}}, float big = {{2}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) k = DequantizeLinear(w, s, wz)
        [matmul] m = MatMul(d, k) p = QuantizeLinear(m, big, z) y = DequantizeLinear(p, big, z) }}""")
    result = check_text(source, runtime(TODAY), {"x": RANDOM.uniform(2, 2.5, (2, 64)).astype("f4")}, target=target)
    assert (result.verdict, result.findings[0].setting) == ("fault", "session.x64quantprecision=1")


@on("x86-avx2")
def test_a_dynamically_quantized_layer_that_saturates_is_fixed_even_if_this_machine_saturates_too(runtime, target):
    source = text(f"""g (float[2,64] x) => (float[2,4] y) <int8[64,4] w = {{{", ".join(["127"] * 256)}}}> {{
        q, s, z = DynamicQuantizeLinear(x) [matmul] m = MatMulInteger(q, w, z) f = Cast<to=1>(m) y = Mul(f, s) }}""")
    inputs = {"x": RANDOM.uniform(2, 2.5, (2, 64)).astype("f4")}
    result = check_text(source, runtime(TODAY), inputs, target=target, no_fix=False)
    assert (result.verdict in ("fault", "broken"), result.findings[0].nodes) == (True, ["matmul"])
    (got,) = outside.run(runtime(TODAY), "model.ortcheck/model.fixed.onnx", inputs)
    np.testing.assert_allclose(got[:, 0], 127 * inputs["x"].sum(1), rtol=2e-3)


@on("arm64")
def test_an_overflow_in_a_later_copy_of_a_float16_block_is_found(runtime, target, monkeypatch):
    monkeypatch.setattr("ortcheck.checks.workload._MAX_CHEAP_ELEMENTS", 0)
    gains = ", ".join(f"float g{i} = {{{400 if i == 6 else 1}}}" for i in range(12))
    block = "a{0} = Mul(h{0}, g{0}) [square{0}] s{0} = Mul(a{0}, a{0}) r{0} = Sqrt(s{0}) h{1} = Div(r{0}, g{0})"
    blocks = " ".join(block.format(i, i + 1) for i in range(12))
    model = halves(text(f"g (float[8] h0) => (float[8] h12) <{gains}> {{ {blocks} }}"))
    result = check_text(model, runtime(TODAY), {"h0": RANDOM.uniform(1, 2, 8).astype("f2")}, target=target)
    assert any(finding.provider == target and "square6" in finding.nodes for finding in result.findings)


@on("web")
def test_an_output_that_javascript_cannot_return_is_explained_and_is_no_bug_report(runtime, target):
    source = text("g (float[4] x) => (seq(float[2]) y) <int64 two = {2}> { y = SplitToSequence(x, two) }")
    (finding,) = check_text(source, runtime(TODAY), target=target, samples=2, no_fix=False).findings
    assert ("returns only tensors" in finding.explanation, finding.reproducer) == (True, None)


@on("web")
def test_a_target_on_which_nothing_could_be_compared_lists_no_level_as_ok(runtime, target):
    source = text("g (float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    result = check_text(source, runtime(TODAY), target=target, samples=2)
    assert (result.verdict, result.targets[0].levels) == ("unchecked", {})


@on("arm64")
def test_a_larger_model_runs_one_copy_of_each_block_and_says_so(runtime, target, monkeypatch):
    monkeypatch.setattr("ortcheck.checks.workload._MAX_CHEAP_ELEMENTS", 0)
    blocks = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(12))
    source = text(f"g (float[2,8] h0) => (float[2,8] h12) <float[8,8] w = {numbers(64, 0, 0.4)}> {{ {blocks} }}")
    result = check_text(source, runtime(TODAY), target=target, samples=2)
    assert (result.verdict, result.targets[0].is_on_whole_model) == ("pass", False)


@pytest.mark.parametrize(("name", "advice"), [("web", "nodejs"), ("x86-avx2", "qemu-user")])
def test_a_missing_program_is_unchecked_with_the_command_that_installs_it(runtime, monkeypatch, name, advice):
    python = runtime(TODAY)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("ortcheck.runtime.targets._is_native", lambda name, host: False)
    monkeypatch.setattr("ortcheck.runtime.targets._require_x86_linux", lambda machine: None)
    result = check_text(HEALTHY, python, target=name, samples=1)
    assert result.verdict == "unchecked" and f"apt-get install {advice}" in result.reason
