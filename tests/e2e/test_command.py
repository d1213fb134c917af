"""The command line, the Python interface and the results folder."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, LOAD_ERROR, SAMPLES, TODAY, WRONG_SHAPE, WRONG_VALUES, write

import ortcheck
from ortcheck.runtime import pool


def without_timings(report):
    for fix in (fix for result in report["results"] for fix in result["fixes"]):
        fix.pop("milliseconds")
    return report


def test_json_is_the_same_report_from_every_door_for_any_jobs_and_start_method(runtime, monkeypatch):
    done = outside.command(write(LOAD_ERROR), "--python", runtime(TODAY), "--json", "--jobs", "1", "--no-fix")
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout) == json.loads(Path("model.ortcheck/report.json").read_text())
    first = without_timings(json.loads(done.stdout))
    assert without_timings(ortcheck.check("model.onnx", python=runtime(TODAY), jobs=3, no_fix=True).to_dict()) == first
    monkeypatch.setattr(pool, "START_METHOD", "spawn")
    assert without_timings(ortcheck.check("model.onnx", python=runtime(TODAY), no_fix=True).to_dict()) == first


def on_a_terminal(*options):
    """What a check of a healthy model writes to standard error, if that is a terminal."""
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "ortcheck", write(HEALTHY), *options]
    with subprocess.Popen(words, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the terminal has closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
        assert child.stdout.read().startswith(b"PASS")
    return shown


def test_progress_shows_on_a_terminal():
    shown = on_a_terminal()
    assert b"preparing" in shown or b"running" in shown


def test_the_log_takes_the_place_of_the_spinner():
    shown = on_a_terminal("--verbose")
    assert b"preparing" in shown
    assert b"\x1b" not in shown


def test_version_and_optimizers(runtime):
    import onnxruntime

    assert outside.command("--version").stdout.strip().endswith(f"onnxruntime {onnxruntime.__version__}")
    listed = outside.command("optimizers", "--python", runtime(TODAY)).stdout.split()
    order = ["basic", "DivMulFusion", "extended", "BiasGeluFusion", "layout", "NchwcTransformer", "all"]
    assert [word for word in listed if word in order] == order
    assert "cannot disable" in outside.command("optimizers", "--python", runtime("1.3.0")).stdout


@pytest.mark.parametrize("out", [None, "model.ortcheck"])
def test_a_second_run_replaces_only_what_ortcheck_wrote(runtime, out):
    ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY), out=out)
    Path("model.ortcheck/findings/mine.txt").write_text("keep")
    assert Path("model.ortcheck/model.fixed.onnx").exists()
    assert ortcheck.check(write(HEALTHY), python=runtime(TODAY), out=out).exit_status == 0
    left = {
        path.name for path in Path("model.ortcheck").rglob("*") if path.is_file() and "earlier" not in path.parent.name
    }
    assert left - {"report.html"} == ({"mine.txt", "report.json"} if out else {"mine.txt"})


def test_a_pass_leaves_the_fixes_of_another_model_of_that_name(runtime):
    ortcheck.check(write(WRONG_SHAPE, "a/model.onnx"), python=runtime(TODAY))
    assert ortcheck.check(write(HEALTHY, "b/model.onnx"), python=runtime(TODAY)).exit_status == 0
    assert Path("model.ortcheck/model.fixed.onnx").exists()


def test_a_pass_moves_aside_a_fix_whose_external_weights_have_changed(runtime):
    for numerator, status in ((1, 1), (2, 0)):
        model = onnx.parser.parse_model(WRONG_SHAPE)
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([[numerator]]), "one"))
        Path("weights").unlink(missing_ok=True)
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        assert ortcheck.check("model.onnx", python=runtime(TODAY)).exit_status == status
        assert Path("model.ortcheck/model.fixed.onnx").exists() == bool(status)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_reader_that_leaves_early_does_not_change_the_exit_status(form):
    words = [sys.executable, "-m", "ortcheck", write(HEALTHY), *form]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (outside.without_progress(child.stderr.read().decode()), child.wait()) == ("", 0)


def test_a_summary_goes_to_standard_output_that_is_a_file():
    with Path("log").open("w") as log:
        words = [sys.executable, "-m", "ortcheck", write(HEALTHY), "--markdown", "/dev/fd/1"]
        subprocess.run(words, stdout=log, check=True)
    assert Path("log").read_text().index("## ortcheck") < Path("log").read_text().index("PASS")


def test_a_fix_that_is_checked_in_its_own_folder_stays_and_locks_nothing(runtime):
    options = {"python": runtime(TODAY), "out": "out", "tool": "none"}
    ortcheck.check(write(WRONG_SHAPE), **options)
    before = Path("out/model.fixed.onnx").read_bytes()
    assert ortcheck.check("out/model.fixed.onnx", **options).exit_status == 0
    assert Path("out/model.fixed.onnx").read_bytes() == before
    assert ortcheck.check(write(WRONG_VALUES), **options).results[0].fixes[0].model == "model.fixed.onnx"
    assert Path("out/earlier-1.ortcheck/model.fixed.onnx").read_bytes() == before


def test_a_report_raises_a_readable_error(runtime):
    ortcheck.check(write(HEALTHY)).raise_for_status()
    with pytest.raises(AssertionError, match="DivMulFusion gives a wrong shape"):
        ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY), no_fix=True).raise_for_status()


def test_the_samples_are_what_their_script_builds():
    subprocess.run([sys.executable, SAMPLES / "build.py", "."], check=True)
    for path in SAMPLES.glob("*.onnx"):
        assert onnx.load(path.name).graph.node == onnx.load(path).graph.node
