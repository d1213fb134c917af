"""`session.json`: tuning it, checking it and using it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import outside
import pytest
from models import ONE_BAD_NORM, SAMPLES, TODAY, WRONG_SHAPE, WRONG_VALUES, write

import ortcheck
from ortcheck.config import session_file
from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import DEFAULTS, UNOPTIMIZED
from ortcheck.report.render.snippets import snippets
from ortcheck.tune.timing import Timing

X, V = np.arange(32, dtype="f4").reshape(8, 4), np.arange(8, dtype="f4")
CURE = SessionFile(DEFAULTS.without(["MatmulTransposeFusion", "ConstantFolding"]), runtime=TODAY)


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
def test_a_lossy_switch_is_shown_and_accepted_only_within_a_tolerance(runtime, words, state):
    done = outside.command(
        "tune", SAMPLES / "convnext.onnx", "--python", runtime(TODAY), "--samples", "1", "--json", *words
    )
    (gelu,) = (candidate for candidate in json.loads(done.stdout)["candidates"] if "gelu" in candidate["name"])
    assert (gelu["state"], 1e-6 < gelu["error"] < 1e-2) == (state, True)
    assert state != "lossy" or not json.loads(Path("convnext.ortcheck/session.json").read_text())["config"].get(
        gelu["name"]
    )


def test_a_gain_within_the_noise_is_none():
    slow = Timing((10, 11, 12, 10, 11))
    assert Timing((8, 9, 8, 9, 9)).beats(slow)
    assert not Timing((8, 9, 8, 9, 10.5)).beats(slow)
    assert not Timing((9.99,) * 5).beats(Timing((10,) * 5))


def test_a_session_has_the_options_and_warns_of_another_runtime_or_model():
    SessionFile(CURE.options, runtime="1.17.3", sha256="0").write(Path("s.json"))
    with pytest.warns(UserWarning) as warned:
        session = ortcheck.session(write(WRONG_VALUES), "s.json")
    assert ["1.17.3" in str(warned[0].message), "another model" in str(warned[1].message)] == [True, True]
    np.testing.assert_array_equal(session.run(None, {"x": X, "v": V})[0], X.T @ V)


def test_the_python_snippet_cures(runtime):
    check = "import numpy as np\nx, v = np.arange(32, dtype='f4').reshape(8, 4), np.arange(8, dtype='f4')\n"
    check += "assert (session.run(None, {'x': x, 'v': v})[0] == x.T @ v).all()"
    name = write(WRONG_VALUES, "it's é.onnx").name
    for stored, status in ((CURE, 0), (SessionFile(), 1)):
        done = subprocess.run(
            [runtime(TODAY), "-c", snippets(stored, name)["Python"] + check], capture_output=True, check=False
        )
        assert done.returncode == status, done.stderr


def test_the_javascript_snippet_cures():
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


def test_snippets_join_names_as_the_runtime_does_and_say_when_it_is_too_old():
    for runtime, is_too_old in ((TODAY, False), ("1.17.3", True)):
        found = snippets(SessionFile(DEFAULTS.without(["A", "B"]), runtime=runtime), "m.onnx")
        for language in ("C++", "C#", "Java", "JavaScript"):
            assert '"A;B"' in found[language]
            assert ("too old" in found[language]) == is_too_old


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_reads_however_it_was_saved(encoding):
    stored = (Path(__file__).parent.parent / "formats/1/session.json").read_text()
    Path("s.json").write_text(stored, encoding, newline="\r\n")
    session_file.read(Path("s.json")).write(Path("again.json"))
    assert json.loads(Path("again.json").read_text()) == json.loads(stored)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"schema": "1"}, "write the number 1"),
        ({"disabled_optimizer": []}, "did you mean 'disabled_optimizers'"),
        ({"disabled_optimizers": "GeluFusion"}, "a list of names"),
        ({"level": "extend"}, "did you mean 'extended'"),
        ({"schema": 2}, "upgrade ortcheck"),
    ],
)
def test_what_the_runtime_would_ignore_is_refused(stored, cause):
    with pytest.raises(ValueError, match=cause):
        session_file.parse(stored)


def test_a_new_fault_is_reported_though_the_checked_options_lie_in_the_results(runtime):
    ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY))
    shipped = Path("model.ortcheck/session.json")
    before = shipped.read_text()
    for named in (shipped, None):
        (result,) = ortcheck.check(write(WRONG_VALUES), python=runtime(TODAY), session=named).results
        assert (result.verdict, result.fixes[0].session_file, shipped.read_text()) == (
            "fault",
            "session.new.json",
            before,
        )
        assert "MatmulTransposeFusion" in Path("model.ortcheck/session.new.json").read_text()


def test_a_misspelt_optimizer_is_named(runtime):
    Path("s.json").write_text('{"disabled_optimizers": ["MatMulTransposeFusion", "DivMulFusion", "GeluFusionL2"]}')
    (result,) = ortcheck.check(write(WRONG_VALUES), python=runtime(TODAY), session="s.json", no_fix=True).results
    assert [note.endswith("did you mean 'MatmulTransposeFusion'?") for note in result.notes] == [True]
