"""The kinds of model whose published exports fail: one call each, then sizes that the export never saw."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

STAND_INS = runpy.run_path(str(Path(__file__).parents[3] / "samples" / "torch_models.py"))["STAND_INS"]
HOW = {
    "convnext": "Exported by the TorchScript exporter.",
    "filterbank": "script_if_tracing helpers traced",
    "decoder": "translation of fold",
    "mel": "real arithmetic",
    "band_split": "real arithmetic",
    "segment_pooling": "count_include_pad=0",
}
RUN = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
numpy.savez("got.npz", *[session.run(None, {"x": x})[0] for x in numpy.load("inputs.npz").values()])
"""


@pytest.mark.parametrize("name", STAND_INS)
def test_one_call_gives_a_model_that_matches_on_old_and_new_runtimes(name, runtime):
    if name in ("filterbank", "decoder"):
        pytest.importorskip("asteroid_filterbanks", reason="needs the torch-test extra")
    stand_in = STAND_INS[name]
    module = stand_in.module()

    # Below opset 19 the pooling kernel of 1.23 is wrong, and the export is not told of that runtime.
    (result,) = stand_in.export(module, Path("model.onnx"), opset=17 if name == "segment_pooling" else 20).results

    assert result.verdict == "pass"
    assert HOW[name] in " ".join(result.notes)
    assert "ortcheck.torch.export" not in " ".join(result.notes)
    inputs = [*(torch.randn(shape) for shape in stand_in.shapes), torch.zeros(stand_in.shapes[1])]
    np.savez("inputs.npz", *inputs)
    for release, python in (("installed", sys.executable), ("1.23.2", runtime("1.23.2"))):
        subprocess.run([python, "-c", RUN], check=True)
        with np.load("got.npz") as outputs:
            for x, got in zip(inputs, outputs.values(), strict=True):
                want = module(x).detach().numpy()
                assert got.shape == want.shape
                error = np.abs(got - want).max() / (np.abs(want).max() or 1)
                print(f"{name} {list(x.shape)} on {release}: {error:.1e} of the peak")
                assert error < 1e-4
