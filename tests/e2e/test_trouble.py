"""Signals, lost workers, full disks, endless loops and absurd models."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import outside
import psutil
import pytest
from models import HEALTHY, TODAY, WRONG_SHAPE, WRONG_VALUES, text, write

import ortcheck

ENDLESS = text("""g (float[1] x) => (float[1] y) <bool go = {1}> { y = Loop("", go, x) <
    body = b (int64 i, bool c, float[1] h) => (bool on, float[1] r) { on = Identity(c) r = Sin(h) }> }""")


def stuck_in_a_trial():
    """A running ortcheck, its workers, and the trials that they have started."""
    Path("tmp").mkdir()
    words = [sys.executable, "-m", "ortcheck", write(ENDLESS), "--json"]
    child = subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(Path("tmp").absolute())},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    for _ in range(1200):
        try:
            workers = psutil.Process(child.pid).children()
            if trials := [trial for worker in workers for trial in worker.children() if trial.cpu_times().user > 0.5]:
                return child, workers, trials
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    child.kill()
    pytest.fail("no trial started")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_worker_and_no_scratch_file(number):
    child, workers, trials = stuck_in_a_trial()
    child.send_signal(number)
    assert child.wait(30) == (-9 if number == signal.SIGKILL else 128 + number)
    _, alive = psutil.wait_procs([*workers, *trials], timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(Path("tmp").iterdir())


@pytest.mark.parametrize("victim", ["trial", "worker"])
def test_a_process_killed_for_memory_is_unchecked(victim):
    child, workers, trials = stuck_in_a_trial()
    for process in trials if victim == "trial" else workers:
        process.kill()
    (result,) = json.loads(child.communicate(timeout=60)[0])["results"]
    assert (child.returncode, result["findings"], "memory" in result["reason"]) == (3, [], True)


def test_an_endless_loop_is_stopped():
    (result,) = ortcheck.check(write(ENDLESS), timeout=0.5).results
    assert (result.verdict, "--timeout" in result.reason) == ("unchecked", True)


def limited(limit, amount):
    def apply():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(limit, (amount, amount))

    return {"preexec_fn": apply}


def test_a_full_temporary_folder_is_one_line_and_no_half_written_file(runtime):
    done = outside.command(write(WRONG_VALUES), "--python", runtime(TODAY), **limited(resource.RLIMIT_FSIZE, 100))
    assert (done.returncode, done.stderr.count("\n"), "free some space" in done.stderr) == (2, 1, True), done.stderr
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


def test_a_disk_too_full_for_the_results_still_gives_the_verdict(runtime):
    done = outside.command(write(WRONG_VALUES), "--python", runtime(TODAY), **limited(resource.RLIMIT_FSIZE, 8000))
    assert (done.returncode, done.stderr) == (1, "")
    assert "MatmulTransposeFusion" in done.stdout and "The results were not written" in done.stdout
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


def test_a_folder_that_cannot_be_written_is_one_line():
    done = outside.command(write(HEALTHY), "--out", "model.onnx/results")
    assert (done.returncode, done.stderr.count("\n"), "cannot write to" in done.stderr) == (2, 1, True)


def obey_permissions():
    ctypes.CDLL(None).prctl(24, 1)  # root loses CAP_DAC_OVERRIDE; anyone else never had it


def test_a_read_only_default_folder_costs_only_its_files(runtime):
    Path("locked").mkdir(0o555)
    words = ["--python", runtime(TODAY), "--json", "--junit", "../r.xml", "--markdown", "../r.md"]
    done = outside.command(write(WRONG_SHAPE).absolute(), *words, cwd="locked", preexec_fn=obey_permissions)
    report = json.loads(done.stdout)
    (finding,) = report["results"][0]["findings"]
    assert (done.returncode, finding["culprits"], finding["reproducer"]) == (1, ["DivMulFusion"], None)
    for told in (report["notes"][0], Path("r.xml").read_text(), Path("r.md").read_text()):
        assert "The results were not written: cannot write to model.ortcheck: Permission denied" in told
    assert 'failures="1"' in Path("r.xml").read_text()
    assert not list(Path("locked").iterdir())


@pytest.mark.parametrize("words", ["check --out locked", "check --out locked/a/b", "check --junit locked/r", "tune"])
def test_a_read_only_destination_is_refused_before_the_work(words):
    Path("locked").mkdir(0o555)
    Path("model.ortcheck").mkdir(0o555)
    done = outside.command(*words.split(), write(ENDLESS), preexec_fn=obey_permissions, timeout=60)
    assert (done.returncode, done.stderr.count("\n"), "Permission denied" in done.stderr) == (2, 1, True), done.stderr


@pytest.mark.parametrize(
    ("words", "redirection", "status", "is_told"),
    [
        ("model.onnx", ">&-", 0, False),
        ("model.onnx --json --markdown /dev/stdout", "<&- >&- 2>&-", 0, False),
        ("model.onnx", ">/dev/full", 0, True),
        ("model.onnx --json", ">/dev/full 2>/dev/full", 0, False),
        ("missing.onnx", "2>/dev/full", 2, False),
        ("missing.onnx", "2>&-", 2, False),
        ("--help", ">/dev/full", 0, True),
        ("optimizers", ">/dev/full", 0, True),
    ],
)
def test_a_closed_or_full_stream_does_not_change_the_exit_status(words, redirection, status, is_told):
    write(HEALTHY)
    script = f'"$0" -m ortcheck {words} {redirection}'
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True, check=False)
    line = "ortcheck: cannot write to standard output: No space left on device; send it elsewhere.\n"
    assert (done.returncode, done.stdout, outside.without_progress(done.stderr)) == (
        status,
        "",
        line if is_told else "",
    )


def test_two_runs_at_once_do_not_mix(runtime):
    words = [sys.executable, "-m", "ortcheck", "--python", runtime(TODAY), "--out", "out"]
    paths = [write(WRONG_SHAPE, "a.onnx"), write(WRONG_VALUES, "b.onnx")]
    children = [subprocess.Popen([*words, path], stdout=subprocess.DEVNULL) for path in paths]
    assert [child.wait() for child in children] == [1, 1]
    report = json.loads(Path("out/report.json").read_text())
    assert json.loads(Path("out/session.json").read_text())["sha256"] == report["results"][0]["sha256"]
    assert onnx.load("out/model.fixed.onnx").graph.input == onnx.load(report["results"][0]["model"]).graph.input
    assert {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()} == {
        "report.json",
        *report["files"],
        *(f"earlier-1.ortcheck/{name}" for name in ("model.fixed.onnx", "session.json", "report.json")),
    }


def test_an_absurd_input_is_refused_under_a_memory_cap():
    path = write(text("g (float[1000000,1000000] x) => (float[1000000,1000000] y) { y = Neg(x) }"))
    done = outside.command(path, **limited(resource.RLIMIT_AS, 4 << 30))
    assert (done.returncode, "too large" in done.stdout) == (3, True)


def test_a_trial_that_runs_out_of_memory_blames_no_one():
    source = "g (int64[1] n) => (float y) { big = ConstantOfShape(n) y = ReduceSum<keepdims=0>(big) }"
    np.savez("in.npz", n=np.array([1 << 34]))
    done = outside.command(write(text(source)), "--inputs", "in.npz", **limited(resource.RLIMIT_AS, 4 << 30))
    assert (done.returncode, "memory" in done.stdout) == (3, True)


@pytest.mark.parametrize("depth", [25, 200])
def test_nesting_past_the_limit_is_refused(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If(c) <then_branch = t () => (float[1] y{level}) {{ {body} }},
            else_branch = e () => (float[1] e{level}) {{ e{level} = Abs(x) }}>"""
    Path("model.onnxtxt").write_text(text(f"g (bool c, float[1] x) => (float[1] y{depth}) {{ {body} }}"))
    done = outside.command("model.onnxtxt", **limited(resource.RLIMIT_AS, 4 << 30))
    assert (done.returncode, "more than 24 deep" in done.stderr) == (2, True), done.stderr


LARGEST = text(f"g (float[{1 << 28}] x) => (float[{1 << 28}] y) {{ y = Neg(x) }}")


def test_an_input_at_the_size_limit_is_unchecked_under_a_memory_cap():
    done = outside.command(write(LARGEST), **limited(resource.RLIMIT_AS, 3 << 30))
    assert (done.returncode, "memory" in done.stdout, done.stderr) == (3, True, "")


def test_ctrl_c_stops_the_generating_of_samples():
    source = text("g (float[100000] x) => (float[100000] y) { y = Neg(x) }")
    words = [sys.executable, "-m", "ortcheck", write(source), "--samples", "10000", "--verbose"]
    default_interrupt = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **default_interrupt) as child:
        next(line for line in child.stderr if "running the unoptimized model" in line)
        child.send_signal(signal.SIGINT)
        assert "accepted" not in child.stderr.read()
    assert child.returncode == 130


def test_a_fault_is_announced_early_and_ctrl_c_then_writes_the_report(runtime):
    blocks = " ".join(
        f"a{i} = Mul(h{i}, gain) b{i} = Mul(a{i}, a{i}) c{i} = Sqrt(b{i}) h{i + 1} = Div(c{i}, gain)"
        for i in range(400)
    )
    path = write(text(f"g (float[2,8] h0) => (float[2,8] h400) <float gain = {{1000}}> {{ {blocks} }}"))
    words = [sys.executable, "-m", "ortcheck", path, "--tool", "float16", "--python", runtime(TODAY)]
    default_interrupt = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **default_interrupt
    ) as child:
        assert any(line.startswith("FAULT  model.onnx") for line in child.stderr)
        child.send_signal(signal.SIGINT)
        shown, _ = child.communicate()
    (result,) = json.loads(Path("model.ortcheck/report.json").read_text())["results"]
    assert (child.returncode, result["verdict"], result["fixes"]) == (1, "fault", [])
    assert shown.startswith("FAULT") and "stopped with Ctrl-C" in result["notes"][-1]
