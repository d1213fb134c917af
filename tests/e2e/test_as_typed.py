"""Models, options and settings as users type them, and machines that lack a part."""

import json
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, WRONG_VALUES, numbers, text, write
from onnx import TensorProto

import ortcheck
from ortcheck import cli
from ortcheck.cli import progress
from ortcheck.config import session_file
from ortcheck.config.settings import interpret
from ortcheck.graph import weights
from ortcheck.graph.load import load
from ortcheck.runtime import protocol

X = np.float32([[1, -2, 3, 4]])
QUICK = {"inputs": X, "tool": "none"}


def test_a_model_and_its_samples_in_memory(runtime):
    model = onnx.parser.parse_model(WRONG_VALUES)
    before = model.SerializeToString()
    x, v = np.arange(32, dtype="f4").reshape(8, 4), np.arange(8, dtype="f4")
    (result,) = ortcheck.check(model, inputs={"x": x, "v": v}, expected=x.T @ v, python=runtime(TODAY)).results
    assert (result.model, result.verdict, model.SerializeToString()) == ("model.onnx (in memory)", "fault", before)
    assert Path("model.ortcheck", result.fixes[0].model).is_file()
    healthy = onnx.parser.parse_model(HEALTHY)
    assert ortcheck.check(healthy, reference=healthy, **QUICK).exit_status == 0
    assert ortcheck.check(healthy, expected=np.full((1, 3), 9, "f4"), **QUICK).results[0].verdict == "broken"


def test_a_sequence_of_unequal_tensors_is_checked():
    source = text("g (seq(float[?]) parts) => (float[?] y) { y = ConcatFromSequence<axis=0>(parts) }")
    parts = [np.float32([1, 2]), np.float32([3])]
    assert ortcheck.check(write(source), inputs={"parts": parts}, expected=np.float32([1, 2, 3])).exit_status == 0


def test_expected_may_be_what_a_session_returns_for_each_sample():
    path = write(text("g (float[1,4] x) => (float[1,4] y, float[1,4] z) { y = Neg(x) z = Abs(x) }"))
    samples = [{"x": X}, {"x": 2 * X}]
    right = [[-X, abs(X)], [-2 * X, abs(2 * X)]]
    for expected, verdict in ((right, "pass"), (right[::-1], "broken")):
        assert ortcheck.check(path, inputs=samples, expected=expected, no_fix=True).results[0].verdict == verdict
    with pytest.raises(ValueError, match="in a dict under the tensor's name"):
        ortcheck.check(path, inputs=X.tolist())


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="at least one sample"):
        ortcheck.check(write(HEALTHY), expected=Path().glob("*.npz"), **QUICK)


@pytest.mark.parametrize(
    ("last", "is_data"), [("data", True), ("b.JSON", True), ("models", False), ("b.pb", False), ("b.onnx", False)]
)
def test_what_follows_a_file_of_samples(last, is_data):
    for file in (Path("data/x.npy"), Path("models/sub/m.onnx")):
        file.parent.mkdir(parents=True)
        file.touch()
    words = ["check", "model.onnx", "--inputs", "a.npz"]
    assert cli._with_data_options([*words, last]) == [*words, *["--inputs"] * is_data, last]


def test_files_as_the_shell_expands_them():
    for name in ("a", "b"):
        np.savez(name, x=X)
    done = outside.command("--inputs", "a.npz", "b.npz", write(HEALTHY), "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert [sample["name"] for sample in result["coverage"]["samples"]] == ["a.npz", "b.npz"]
    with pytest.raises(ValueError, match="pass it with --inputs"):
        load(Path("a.npz"), Path())


@pytest.mark.parametrize("suffix", ["json", "onnxjson", "txtpb", "textproto", "prototxt", "pbtxt", "onnxtxt"])
def test_each_form_that_onnx_saves(suffix):
    write(HEALTHY, f"model.{suffix}").rename(f"MODEL.{suffix.upper()}")
    want, got = (load(path, Path()).proto.graph for path in (write(HEALTHY), Path(f"MODEL.{suffix.upper()}")))
    assert (got.node, got.input) == (want.node, want.input)
    Path(f"other.{suffix}").write_text('{"hidden_size": 8}')
    with pytest.raises(ValueError, match="is not"):
        load(Path(f"other.{suffix}"), Path())


@pytest.mark.parametrize(("name", "size"), [("UINT2", 3), ("INT4", 5), ("FLOAT6E2M3", 7), ("INT16", 18)])
def test_external_weights_of_a_few_bits(name, size):
    if name not in TensorProto.DataType.keys():  # noqa: SIM118 - it is no dict
        pytest.skip(f"this onnx has no {name}")
    model = onnx.parser.parse_model(HEALTHY)
    tensor = model.graph.initializer.add(name="packed", data_type=getattr(TensorProto, name), dims=[9])
    weights.point_at(tensor, "data", 0, size)
    Path("model.onnx").write_bytes(model.SerializeToString())
    Path("data").write_bytes(bytes(range(size)))
    assert load(Path("model.onnx"), Path()).index.initializers["packed"].raw_data == bytes(range(size))
    Path("data").write_bytes(bytes(size - 1))
    with pytest.raises(ValueError, match="truncated"):
        load(Path("model.onnx"), Path())


def test_lists_between_commas_and_the_runtimes_own_names_of_levels():
    found = interpret({"dim": ["batch=1,2,seq=5", "floor(a,b)=3"], "tool": ["onnxsim, transformers"]})
    assert found["dim"] == {"batch": (1, 2), "seq": (5,), "floor(a,b)": (3,)}
    assert found["tool"] == ("onnxsim", "transformers")
    levels = [session_file.parse({"level": name}).options.level for name in ("ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")]
    assert levels == ["basic", "disable"]


def test_a_table_and_a_config_key_that_nothing_reads_get_notes():
    Path("pyproject.toml").write_text("[tool.OrtCheck]\nstrict = true\n[tool.ruff]\n[tools.ort-check]\n")
    config = {"session.disable_prepaking": "1", "session.set_denormal_as_zero": "0", "ep.cuda.anything": "1"}
    Path("s.json").write_text(json.dumps({"config": config}))
    report = ortcheck.check(write(HEALTHY), session="s.json", **QUICK)
    assert [note.split()[2] for note in report.notes] == ["[tool.OrtCheck],", "[tools.ort-check],"]
    assert [note.endswith("did you mean 'session.disable_prepacking'?") for note in report.results[0].notes] == [True]


def test_junit_has_the_reason_in_the_body_and_no_name_twice():
    twins = [str(Path(sys.executable).with_name(name)) for name in ("python", "python3")]
    ortcheck.check(write(HEALTHY), python=twins, provider="openvino", junit="out.xml", **QUICK)
    cases = ElementTree.parse("out.xml").findall("*/testcase")
    assert len({case.attrib["name"] for case in cases}) == len(cases) == 2
    assert all("has no OpenVINO" in case.find("error").text for case in cases)


def test_a_cluster_without_ortcheck_is_refused():
    pytest.importorskip("distributed", reason="needs the dask extra")
    script = """if True:
        import sys, time, distributed
        sys.modules["ortcheck"] = None
        cluster = distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", host="127.0.0.1",
                                           dashboard_address="127.0.0.1:0")
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        with pytest.raises(ValueError, match="scheduler lacks ortcheck"):
            ortcheck.check(write(HEALTHY), scheduler=cluster.stdout.readline().decode().strip())
        cluster.kill()


def test_without_pygraphviz_only_the_drawings_are_lost(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert ortcheck.check(write(WRONG_VALUES), python=runtime(TODAY), samples=1, no_fix=True).exit_status == 1
    page = Path("model.ortcheck/report.html").read_text()
    assert "Install pygraphviz" in page and "MatmulTransposeFusion" in page


def test_a_long_run_tells_a_log_its_steps(capsys, monkeypatch):
    with progress.shown() as show:
        show("a short run")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    written = ""
    with progress.shown() as show:
        show("a long\nrun")
        while not written:
            time.sleep(0.01)
            written = capsys.readouterr().err
    assert written.rstrip("\n").endswith(" s] a long\\nrun")


@pytest.mark.parametrize("saves_weights_apart", [True, False])
def test_a_graph_that_does_not_fit_in_one_file_is_still_judged_or_a_note_says_not(monkeypatch, saves_weights_apart):
    ask = protocol.WorkerClient.ask

    def with_one_file_failing(self, *arguments, save_to=None, **keywords):
        if save_to and not (saves_weights_apart and keywords.get("save_weights_to")):
            save_to = save_to.parent / "missing" / save_to.name
        return ask(self, *arguments, save_to=save_to, **keywords)

    monkeypatch.setattr(protocol.WorkerClient, "ask", with_one_file_failing)
    source = text(f"""g (float[1,4] x) => (float[1,128] y) <float[128,4] w = {numbers(512)}>
        {{ t = Transpose(w) m = MatMul(x, t) y = Relu(m) }}""")
    (result,) = ortcheck.check(write(source), **QUICK).results
    assert (result.verdict, bool(result.profiles)) == ("pass", saves_weights_apart)
    assert any("Only the outputs were compared" in note for note in result.notes) != saves_weights_apart
