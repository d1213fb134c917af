"""Files that ONNX Runtime saved after optimizing them."""

import subprocess
from pathlib import Path

import numpy as np
import outside
import pytest
from models import HEALTHY, TODAY, numbers, text, write
from onnxruntime.quantization import QuantType, quantize_dynamic

import ortcheck

CONV = text(f"""g (float[1,16,6,6] x) => (float[1,16,6,6] y) <float[16,16,1,1] w = {numbers(256)}>
    {{ c = Conv(x, w) y = Relu(c) }}""")
SAVE = """import sys, onnxruntime as ort
options = ort.SessionOptions()
options.optimized_model_filepath = sys.argv[2]
options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_ENABLE_" + sys.argv[3])
ort.InferenceSession(sys.argv[1], options)"""


@pytest.fixture
def save(runtime):
    def run(source, target, level="EXTENDED"):
        subprocess.run([runtime(TODAY), "-c", SAVE, source, target, level], check=True, capture_output=True)
        return target

    return run


@pytest.fixture
def check(runtime):
    return lambda path, **more: ortcheck.check(path, python=runtime(TODAY), tool="none", samples=2, **more).results


def test_a_file_for_one_kind_of_cpu_is_never_a_bare_pass(save, check):
    saved = save(write(CONV), "saved.onnx", "ALL")
    (alone,), (compared,) = check(saved), check(saved, reference="model.onnx")
    assert alone.verdict == "unchecked" and "--reference" in alone.reason
    assert (compared.verdict, [found.title for found in compared.findings]) == ("pass", ["The model is not portable"])
    (portable,) = check(save("model.onnx", "portable.onnx"))
    assert (portable.verdict, portable.findings) == ("pass", [])


def test_unused_imports_that_stop_an_older_release_are_dropped(save, runtime):
    (result,) = ortcheck.check(save(write(HEALTHY), "saved.onnx"), python=runtime("1.17.3"), tool="none").results
    inputs = {"x": np.ones((2, 4), "f4")}
    assert outside.run(runtime("1.17.3"), "saved.onnx", inputs) is None
    got = outside.run(runtime("1.17.3"), Path("saved.ortcheck", result.fixes[0].model), inputs)
    assert outside.agree(outside.run(runtime(TODAY), "model.onnx", inputs), got)


def test_an_ort_file_needs_something_to_be_compared_with(save, check, runtime):
    saved = save(write(HEALTHY), "model.ort")
    inputs = {"x": np.ones((2, 4), "f4")}
    (want,) = outside.run(runtime(TODAY), "model.onnx", inputs)
    (alone,) = check(saved)
    assert alone.verdict == "unchecked" and "--reference" in alone.reason
    assert check(saved, inputs=inputs, expected={"y": want})[0].verdict == "pass"
    assert check(saved, inputs=inputs, expected={"y": want + 1})[0].verdict == "broken"


def test_an_ort_file_in_a_folder_is_compared_with_the_onnx_file_beside_it(save, check):
    save(write(HEALTHY, "models/good.onnx"), "models/good.ort")
    save(write(HEALTHY.replace("Relu", "Abs"), "other.onnx"), "models/stale.ort")
    write(HEALTHY, "models/stale.onnx")
    verdicts = {Path(result.model).name: result.verdict for result in check(Path("models"))}
    assert verdicts == {"good.onnx": "pass", "good.ort": "pass", "stale.onnx": "pass", "stale.ort": "fault"}


def test_what_an_ort_file_cannot_show_is_unchecked_and_no_fault(save, check):
    quantize_dynamic(write(HEALTHY), "int8.onnx", weight_type=QuantType.QUInt8)
    saved = save("int8.onnx", "int8.ort")
    assert check(saved, reference="int8.onnx")[0].verdict == "pass"
    assert "is quantized" in check(saved, reference="model.onnx")[0].reason
    assert "--provider cannot be checked" in check(saved, reference="int8.onnx", provider="webgpu")[0].reason
    noisy = write(text("g (float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Add(x, r) }"), "noisy.onnx")
    assert "random operators" in check(save(noisy, "noisy.ort"), reference=noisy)[0].reason
    with pytest.raises(ValueError, match="has no input x"):
        check(saved, reference=write(HEALTHY.replace("x", "z"), "other.onnx"))


def test_a_damaged_ort_file_does_not_pass(check):
    Path("model.ort").write_bytes(b"no model")
    assert check("model.ort", reference=write(HEALTHY))[0].verdict == "fault"


@pytest.mark.parametrize("target", ["web"], indirect=True)
def test_an_ort_file_for_x86_fails_on_the_web(save, check, target):
    write(CONV)
    (good,) = check(save("model.onnx", "good.ort"), reference="model.onnx", target=target)
    assert (good.verdict, good.findings, good.targets[0].levels) == ("pass", [], {"all": "ok"})
    (result,) = check(save("model.onnx", "tied.ort", "ALL"), reference="model.onnx", target=target)
    assert (result.verdict, result.findings[0].provider) == ("fault", "web")
    assert result.findings[1].title == "The model is not portable"
