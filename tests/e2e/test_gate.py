"""Many models, many releases, and stored settings."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import outside
import pytest
from models import CRASH, HEALTHY, TODAY, WRONG_SHAPE, numbers, text, write

import ortcheck
from ortcheck.rules import bias_gelu_operand_order
from ortcheck.runtime import releases

NEW_OPSET = text("g (float[1] x) => (float[1] y) { y = Neg(x) }", 99)


@pytest.fixture
def zoo():
    for name, source in {"a/model": HEALTHY, "b/model": WRONG_SHAPE, "c": NEW_OPSET}.items():
        write(source, f"zoo/{name}.onnx")
    for name in ("bad.onnx", ".hidden/x.onnx", "old.ortcheck/x.onnx"):
        Path("zoo", name).parent.mkdir(exist_ok=True)
        Path("zoo", name).touch()
    return "zoo"


def test_a_folder_has_one_summary_and_a_bad_file_stops_nothing(runtime, zoo):
    done = outside.command(f"./{zoo}", "--python", runtime(TODAY), "--junit", "ci/r.xml", "--markdown", "r.md")
    assert done.returncode == 1
    assert "1 with a fault, 1 refused, 1 unchecked, 1 passed" in done.stdout
    report = json.loads(Path("results.ortcheck/report.json").read_text())
    assert [result["verdict"] for result in report["results"]] == ["pass", "fault", "unchecked"]
    assert Path("results.ortcheck", report["results"][1]["fixes"][0]["model"]).exists()
    suite = ElementTree.parse("ci/r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert "DivMulFusion" in suite.find("*/failure").get("message")
    assert "DivMulFusion" in Path("r.md").read_text()


def test_exit_statuses_are_ordered(zoo):
    names = ["zoo/a/model.onnx", "zoo/c.onnx", "zoo/bad.onnx"]
    assert [ortcheck.check(names[:count]).exit_status for count in (1, 2, 3)] == [0, 3, 2]


def test_one_fixed_model_serves_runtimes_with_different_faults(runtime):
    source = CRASH.replace("x) =>", "x, float[5,N,4] s) =>").replace("8] y)", "8] y, float[5,N,2] z)")
    source = source.replace("<float", f"<float[4,2] w = {numbers(8)}, float[2] b = {{1, 2}}, float[5,1,4] t, float")
    source = source.replace("{ [L]", "{ t = Neg(s) m = MatMul(t, w) z = Add(m, b) [L]")
    pythons = [runtime("1.17.3"), runtime(TODAY)]
    report = ortcheck.check(write(source), ort=f"1.17.3,{TODAY}", tool="none", samples=2, out="out")
    assert [result.findings[0].culprits for result in report.results] == [["AttentionFusion"], ["MatMulAddFusion"]]
    assert {(r.fixes[0].model, *r.fixes[0].proved_on) for r in report.results} == {
        ("model.fixed.onnx", "1.17.3", TODAY)
    }
    feeds = {"x": np.random.default_rng(0).random((2, 4, 8), "f4"), "s": np.ones((5, 3, 4), "f4")}
    for python in pythons:
        reference = outside.run(python, "model.onnx", feeds, level="disable")
        assert outside.agree(reference, outside.run(python, "out/model.fixed.onnx", feeds))


def test_a_range_skips_what_cannot_load_and_names_the_upgrade(runtime):
    for release in ("1.2", "1.3", "1.4"):
        runtime(release)
    source = bias_gelu_operand_order.EXAMPLE.replace("version: 6", "version: 7").replace('"": 11', '"": 12')
    report = ortcheck.check(write(source), ort="1.2..1.4", tool="none", no_fix=True, samples=1)
    assert [(result.runtime.version, result.verdict) for result in report.results] == [
        ("1.3.0", "fault"),
        ("1.4.0", "pass"),
    ]
    assert "Upgrade to 1.4.0" in report.notes[0]
    assert "cannot load or run the model: 1.2.0" in report.notes[0]


def test_the_cache_is_shared_heals_and_needs_no_network(runtime, monkeypatch, tmp_path):
    runtime("1.4.0")
    monkeypatch.setattr(releases, "cache", lambda: tmp_path / "cache")
    (tmp_path / "cache/1.4.0/bin").mkdir(parents=True)
    (tmp_path / "cache/1.4.0/bin/python").touch()  # as an interrupted install leaves it
    with ThreadPoolExecutor(2) as threads:
        (python,) = set(threads.map(releases.install, ["1.4", "1.4.0"]))
    subprocess.run([python, "-c", "import onnxruntime; assert onnxruntime.__version__ == '1.4.0'"], check=True)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    assert releases.install("1.4") == python
    assert ortcheck.check(write(HEALTHY), ort="1.5").exit_status == 3


def test_a_library_of_custom_operators():
    extensions = pytest.importorskip("onnxruntime_extensions", reason="needs onnxruntime-extensions")
    source = "g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"
    path = write(text(source, domains=', "ai.onnx.contrib": 1'))
    assert "--custom-ops" in ortcheck.check(path).results[0].reason
    assert ortcheck.check(path, custom_ops=extensions.get_library_path()).exit_status == 0


def test_the_fixes_and_the_reproducer_of_a_model_with_a_custom_operator_run(runtime):
    extensions = pytest.importorskip("onnxruntime_extensions", reason="needs onnxruntime-extensions")
    library, python = Path(extensions.get_library_path()), runtime(TODAY)
    source = """g (float[8,4] x, float[8] v, string[1] s) => (float[4] y, string[1] u)
        { u = ai.onnx.contrib.StringUpper(s) t = Transpose(x) y = MatMul(t, v) }"""
    path = write(text(source, domains=', "ai.onnx.contrib": 1'))
    (result,) = ortcheck.check(path, custom_ops=library, python=python, samples=1).results
    done = subprocess.run([python, "model.ortcheck/findings/1/repro.py"], capture_output=True, text=True, check=False)
    assert "Not equal to tolerance" in done.stderr  # its nodes need no library
    Path(library.name).symlink_to(library)
    subprocess.run([python, "-c", result.fixes[0].snippets["Python"]], check=True)
    Path("own.json").write_text("{}")
    assert len(ortcheck.session(path, "own.json", custom_ops=library).get_outputs()) == 2


def test_a_pattern_that_matches_no_file_is_named():
    write(HEALTHY, "models/a.onnx"), write(HEALTHY, "other/deep/b.onnx")
    patterns = ("models/*.onnx", "other/*.onnx", "modls/*.onnx", "models")
    Path("pyproject.toml").write_text("".join(f'[tool.ortcheck.models."{p}"]\nstrict = true\n' for p in patterns))
    assert [note.split("'")[1] for note in ortcheck.check("models/a.onnx").notes] == ["modls/*.onnx", "models"]


def test_a_cluster_gives_the_same_verdicts_though_it_loses_a_worker(runtime, zoo):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    options = {"python": runtime(TODAY), "no_fix": True}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            for _ in range(600):
                if busy := [address for address, tasks in client.processing().items() if tasks]:
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    killed.append(busy[0])
                    return
                time.sleep(0.05)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        remote = ortcheck.check(zoo, scheduler=cluster.scheduler_address, **options)
        killer.join()
    assert killed
    assert Path("results.ortcheck", remote.results[1].findings[0].reproducer, "model.onnx").exists()
    shutil.rmtree("results.ortcheck")
    assert remote.results == ortcheck.check(zoo, **options).results
