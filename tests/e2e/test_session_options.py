"""`session.json`: tuning it, checking it and using it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import outside
import pytest
from models import ONE_BAD_NORM, TODAY, WRONG_SHAPE, WRONG_VALUES, numbers, text, write

import ortcheck
from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import DEFAULTS, UNOPTIMIZED
from ortcheck.report.render.snippets import snippets

X, V = np.arange(32, dtype="f4").reshape(8, 4), np.arange(8, dtype="f4")
FIX = SessionFile(DEFAULTS.without(["MatmulTransposeFusion", "ConstantFolding"]), runtime=TODAY)
GELU = text(f"""g (float[4,8] x) => (float[4,8] y)
    <float[8] b = {numbers(8)}, float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
    {{ h = Add(x, b) d = Div(h, root) e = Erf(d) a = Add(e, one) m = Mul(h, a) y = Mul(m, half) }}""")


def test_tune_avoids_the_fault_and_its_file_passes_the_gate(runtime):
    done = outside.command("tune", write(ONE_BAD_NORM), "--python", runtime(TODAY), "--json")
    assert done.returncode == 0, done.stderr
    assert "LayerNormFusionL1" in json.loads(done.stdout)["culprits"]
    options = {"python": runtime(TODAY), "samples": 2}
    assert ortcheck.check("model.onnx", session="model.ortcheck/session.json", **options).exit_status == 0
    Path("default.json").write_text("{}")
    (result,) = ortcheck.check("model.onnx", session="default.json", **options).results
    assert (result.verdict, result.levels) == ("fault", {"all": "values"})


@pytest.mark.parametrize(("words", "state"), [(["--atol", "1e-9"], "lossy"), (["--atol", "0.1"], "lossy, accepted")])
def test_a_lossy_switch_is_shown_and_accepted_only_within_a_tolerance(runtime, tune, words, state):
    tuned = tune(write(GELU), "--python", runtime(TODAY), "--samples", "1", *words)
    switch = "optimization.enable_gelu_approximation"
    (gelu,) = (candidate for candidate in tuned["candidates"] if candidate["name"] == switch)
    assert (gelu["state"], 1e-6 < gelu["error"] < 1e-2) == (state, True)
    assert state != "lossy" or switch not in json.loads(Path("model.ortcheck/session.json").read_text())["config"]


def test_a_session_has_the_options_and_warns_of_another_runtime_or_model():
    SessionFile(FIX.options, runtime="1.17.3", sha256="0").write(Path("s.json"))
    with pytest.warns(UserWarning) as warned:
        session = ortcheck.session(write(WRONG_VALUES), "s.json")
    assert ["1.17.3" in str(warned[0].message), "different model" in str(warned[1].message)] == [True, True]
    np.testing.assert_array_equal(session.run(None, {"x": X, "v": V})[0], X.T @ V)


def test_the_python_snippet_repairs(runtime):
    check = "import numpy as np\nx, v = np.arange(32, dtype='f4').reshape(8, 4), np.arange(8, dtype='f4')\n"
    check += "assert (session.run(None, {'x': x, 'v': v})[0] == x.T @ v).all()"
    name = write(WRONG_VALUES, "it's é.onnx").name
    for stored, status in ((FIX, 0), (SessionFile(), 1)):
        done = subprocess.run(
            [runtime(TODAY), "-c", snippets(stored, name)["Python"] + check], capture_output=True, check=False
        )
        assert done.returncode == status, done.stderr


def test_the_javascript_snippet_repairs():
    if not shutil.which("node") or subprocess.run(["node", "-e", "require('onnxruntime-web')"], check=False).returncode:
        pytest.skip("needs node, and onnxruntime-web on NODE_PATH")
    write(ONE_BAD_NORM)

    def outputs(stored):
        script = f"""const ort = require("onnxruntime-web"); ort.env.wasm.numThreads = 1; (async () => {{
            {snippets(stored, "model.onnx")["JavaScript"]}
            const x = new ort.Tensor("float32", Float32Array.from([1, 5, 2, 8, 3, 0, 4, 9]), [1, 1, 8]);
            console.log(JSON.stringify(Array.from((await session.run({{x}})).y.data))); }})()"""
        Path("run.js").write_text(script)
        return [np.array(json.loads(subprocess.run(["node", "run.js"], capture_output=True, check=True).stdout))]

    reference = outputs(SessionFile(UNOPTIMIZED))
    assert not outside.agree(reference, outputs(SessionFile()))
    assert outside.agree(reference, outputs(SessionFile(DEFAULTS.without(["LayerNormFusionL1", "LayerNormFusionL2"]))))


def test_a_new_fault_is_reported_though_the_checked_options_lie_in_the_results(runtime):
    ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY))
    shipped = Path("model.ortcheck/session.json")
    before = shipped.read_text()
    (result,) = ortcheck.check(write(WRONG_VALUES), python=runtime(TODAY), session=shipped).results
    assert (result.verdict, result.fixes[0].session_file, shipped.read_text()) == ("fault", "session.new.json", before)
    assert "MatmulTransposeFusion" in Path("model.ortcheck/session.new.json").read_text()

    ortcheck.check("model.onnx", python=runtime(TODAY))
    assert "MatmulTransposeFusion" in shipped.read_text()
    assert Path("model.ortcheck/earlier-2.ortcheck/session.json").read_text() == before


def test_a_misspelt_optimizer_is_named(runtime):
    Path("s.json").write_text('{"disabled_optimizers": ["MatMulTransposeFusion", "DivMulFusion", "GeluFusionL2"]}')
    (result,) = ortcheck.check(write(WRONG_VALUES), python=runtime(TODAY), session="s.json", no_fix=True).results
    assert [note.endswith("did you mean 'MatmulTransposeFusion'?") for note in result.notes] == [True]
