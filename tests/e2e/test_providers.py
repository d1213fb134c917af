"""Real providers with real faults: WebGPU on a software driver, OpenVINO on the CPU, and QNN's simulator."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import outside
import pytest
from models import HEALTHY, NORM_CONSTANTS, TODAY, check_text, norm, numbers, text, write
from uv import find_uv_bin

import ortcheck

RANDOM = np.random.default_rng(0)
IMAGE = {"x": RANDOM.standard_normal((1, 2, 4, 4), "f4")}
ROWS = {"x": RANDOM.standard_normal((3, 8), "f4")}
END_PADS = text(f"""g (float[1,2,4,4] x) => (float[1,2,6,6] y) <float[2,2,1,1] k = {numbers(4)}> {{
    [first] a = Conv<pads=[0,0,1,1]>(x, k) [tanh] t = Tanh(a) [second] y = Conv<pads=[0,0,1,1]>(t, k) }}""")
LOG_SUM_EXP = text("""g (float[3,8] x) => (float[3,1] y) <float loud = {300}> {
    [mul] m = Mul(x, loud) [lse] l = ReduceLogSumExp<axes=[1]>(m) [div] y = Div(l, loud) }""")
LARGE_MEAN = text(f"""g (float[3,8] x) => (float[3,8] y) <{NORM_CONSTANTS}, float far = {{1000}}>
    {{ a = Add(x, far) {norm("a", "y")} }}""")
OPENVINO = "openvino:device_type=CPU,precision=FP32"


@pytest.fixture(scope="session")
def webgpu():
    """The options of a check on it."""
    if not any(importlib.metadata.distributions(name="onnxruntime-ep-webgpu")):
        pytest.skip("needs the extra webgpu")
    if importlib.metadata.version("onnxruntime-ep-webgpu") != "0.4.0":
        pytest.skip("needs onnxruntime-ep-webgpu 0.4.0, whose faults a later release may fix")
    if not os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"):
        pytest.skip("needs a software Vulkan driver; see docs/how-to/check-a-provider.md")
    return {"python": sys.executable, "provider": "webgpu"}


def environment_with(folder, *packages):
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
    words = [find_uv_bin(), "pip", "install", "-q", "--python", folder / "bin/python", *packages]
    if subprocess.run(words, check=False).returncode:
        pytest.skip(f"needs {packages[0]}, which does not install here")
    return folder / "bin/python"


@pytest.fixture(scope="session")
def openvino(tmp_path_factory):
    return environment_with(tmp_path_factory.mktemp("openvino"), "onnxruntime-openvino==1.24.1")


def run_code(code):
    """The outputs of the `session` that this code opens, in a process of its own."""
    code += "\nimport numpy\nnumpy.savez('out.npz', *session.run(None, dict(numpy.load('in.npz'))))"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return list(np.load("out.npz").values())


def on_webgpu(model, options=None):
    Path("default.json").write_text('{"provider": "WebGpuExecutionProvider"}')
    return run_code(f"import ortcheck\nsession = ortcheck.session({model!r}, {options or 'default.json'!r})")


def test_a_wrong_kernel_is_found_at_each_site_and_both_fixes_and_the_reproducer_work(webgpu):
    result = check_text(END_PADS, inputs=IMAGE, no_fix=False, **webgpu)
    (finding,), (fix,) = result.findings, result.fixes
    assert (result.verdict, finding.level, finding.culprits) == ("fault", "disable", [])
    assert (finding.nodes, finding.provider) == (["first", "second"], "WebGpuExecutionProvider")
    stored = json.loads(Path("model.ortcheck/session.json").read_text())
    assert (fix.nodes_on_cpu, stored["provider_options"]) == (finding.nodes, {"forceCpuNodeNames": "first\nsecond"})

    want = outside.run(sys.executable, "model.onnx", IMAGE, level="disable")
    assert outside.agree(want, on_webgpu("model.ortcheck/model.fixed.onnx"))
    assert outside.agree(want, on_webgpu("model.onnx", "model.ortcheck/session.json"))
    assert outside.agree(want, run_code(fix.snippets["Python"]))
    assert not outside.agree(want, run_code(fix.snippets["Python"].replace("first", "none")))
    assert '"forceCpuNodeNames": ["first", "second"]' in fix.snippets["JavaScript"]

    folder = Path("model.ortcheck", finding.reproducer)
    done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True, check=False)
    assert (done.returncode, "Mismatched elements" in done.stderr) == (1, True)
    assert (folder / "issue.md").read_text().startswith("# [WebGpu] `Conv` gives wrong values")

    gate = check_text(END_PADS, inputs=IMAGE, session="model.ortcheck/session.json", **webgpu)
    placed = gate.coverage.placement
    assert (gate.verdict, placed.nodes, placed.cpu_operators["Conv"], placed.copies) == ("pass", 1, 2, 2)


def test_a_lowering_takes_the_empty_batch_that_the_kernel_took(webgpu):
    path = write(LOG_SUM_EXP.replace("[3,", "[batch,"))
    (result,) = ortcheck.check(path, samples=1, **webgpu).results
    assert result.fixes[0].model
    assert "batch = 0" in [sample.name for sample in result.coverage.samples]  # the proof has run the fix on it
    assert "NaN, infinite or huge" in result.findings[0].message


def test_a_fusion_that_only_the_provider_gets_wrong_takes_both_and_is_fenced(webgpu):
    result = check_text(LARGE_MEAN, inputs=ROWS, no_fix=False, **webgpu)
    (finding,), (fix,) = result.findings, result.fixes
    assert (result.levels["disable"], finding.level, finding.provider) == ("ok", "basic", "WebGpuExecutionProvider")
    assert all("LayerNormFusion" in name for name in finding.culprits) and finding.culprits
    assert ["inserted a no-op" in edit for edit in fix.edits] == [True]


def test_an_approximation_is_a_fault_only_where_it_moves_an_output(webgpu):
    start = "g (float[3,8] x) => (float[3,8] y) <float tiny = {1e-5}, float loud = {1e5}, float some = {3e3}>"
    body = "{ t = Mul(x, tiny) [erf] e = Erf(t) m = Mul(e, %s) y = Add(m, x) }"
    harmless = check_text(text(start + body % "some"), inputs=ROWS, **webgpu)
    assert (harmless.verdict, harmless.findings, harmless.differences[0].error > 1e-4) == ("pass", [], True)
    (finding,) = check_text(text(start + body % "loud"), inputs=ROWS, **webgpu).findings
    assert (finding.severity, finding.nodes) == ("error", ["erf"])


def test_tune_leaves_the_wrong_node_to_the_cpu(webgpu, tune):
    np.savez("in.npz", **ROWS)
    assert tune(write(LOG_SUM_EXP), "--inputs", "in.npz", "--provider", "webgpu")["nodes_on_cpu"] == ["lse"]


@pytest.mark.parametrize(
    ("variable", "error"),
    [("VK_ICD_FILENAMES", "No supported adapters"), ("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "finds no device")],
)
def test_a_plugin_that_does_not_start_says_why(webgpu, monkeypatch, variable, error):
    monkeypatch.setenv(variable, "0")
    result = check_text(HEALTHY, samples=1, **webgpu)
    assert (result.verdict, error in result.reason) == ("unchecked", True)


def test_a_provider_that_compiles_is_checked_located_and_never_passed_on_the_cpu(openvino):
    result = check_text(HEALTHY, openvino, {"x": ROWS["x"][:, :4]}, provider=OPENVINO)
    placed = result.coverage.placement
    assert (result.verdict, result.runtime.provider) == ("pass", "OpenVINOExecutionProvider")
    assert (result.levels["disable"], placed.compiled_parts, placed.cpu_nodes) == ("ok", 1, [])

    result = check_text(LOG_SUM_EXP, openvino, ROWS, provider=OPENVINO, no_fix=False)
    (finding,), (fix,) = result.findings, result.fixes
    assert (finding.nodes, finding.provider) == (["lse"], "OpenVINOExecutionProvider")
    assert (fix.model, fix.session) == ("model.fixed.onnx", None)

    determinant = text("g (float[3,3] x) => (float y) { y = Det(x) }")
    result = check_text(determinant, openvino, provider=OPENVINO, samples=1)
    assert (result.verdict, "fell back" in result.reason) == ("unchecked", True)
    result = check_text(HEALTHY, openvino, provider="openvino:device_type=NPU", samples=1)
    assert (result.verdict, "Device NPU is not available" in result.reason) == ("unchecked", True)
    assert ortcheck.check(write(HEALTHY), provider="openvino").exit_status == 3


def test_a_provider_that_computes_with_fewer_bits_is_a_trade_off(openvino):
    narrow = 'openvino:device_type=CPU,load_config={"CPU":{"INFERENCE_PRECISION_HINT":"bf16"}}'
    source = text(f"g (float[3,8] x) => (float[3,8] y) <float[8,8] w = {numbers(64)}> {{ y = MatMul(x, w) }}")
    result = check_text(source, openvino, ROWS, provider=narrow)
    if result.differences[0].error < 1e-5:
        pytest.skip("OpenVINO has no bfloat16 on this CPU")
    assert (result.verdict, [(found.severity, found.kind) for found in result.findings]) == (
        "pass",
        [("warning", "precision")],
    )
    assert check_text(source, openvino, ROWS, provider=narrow, strict=True).verdict == "fault"


def test_qnn_is_found_as_a_plugin_and_gets_the_fixed_shapes_that_it_needs(tmp_path):
    python = environment_with(tmp_path / "qnn", "onnxruntime-qnn==2.7.0", f"onnxruntime=={TODAY}")
    options = {"provider": "qnn:backend_type=htp", "samples": 2}
    dynamic = check_text(HEALTHY, python, **options)
    assert dynamic.verdict == "unchecked" and "--shape" in dynamic.reason
    fixed = check_text(HEALTHY, python, shape={"x": [3, 4]}, **options)
    assert (fixed.verdict, fixed.runtime.provider) == ("pass", "QNNExecutionProvider")
    assert fixed.coverage.placement.compiled_parts == 1


def test_a_float32_fault_before_a_float16_output_is_not_taken_for_rounding(webgpu):
    source = text(f"""g (float[64,8] x) => (float16[64,8] y) <{NORM_CONSTANTS}, float far = {{600}}>
        {{ a = Add(x, far) {norm("a", "n")} y = Cast<to=10>(n) }}""")
    result = check_text(source, samples=2, **webgpu)
    assert (result.verdict, result.findings[0].culprits) == ("fault", ["LayerNormFusionL1"])
