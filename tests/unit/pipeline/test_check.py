import pickle
from pathlib import Path

import pytest
from models import write
from toys import TWO_FAULTS, Careless, Swapper

from ortcheck.checks.task import Task
from ortcheck.config.session_options import DEFAULTS
from ortcheck.config.settings import Settings, tool_names
from ortcheck.graph.load import load
from ortcheck.pipeline import running
from ortcheck.pipeline.check import check
from ortcheck.results import Kind, Level, Stage, Verdict
from ortcheck.variants import tool


def task_for(ort, **settings):
    return Task.open(write(TWO_FAULTS), ort, Settings(samples=2, **{"tool": ("none",), **settings}), Path("out"))


def test_the_levels_get_a_model_and_session_options_both_proved_on_new_samples(ort, monkeypatch):
    monkeypatch.setattr(Task, "sessions", property(lambda task: [Careless(ort, task.model, task.shipped or DEFAULTS)]))
    result = check(task_for(ort))
    finding, (fix,) = result.findings[0], result.fixes
    words = (result.verdict, finding.stage, finding.kind, finding.level)
    assert (words, list(map(type, words))) == (("fault", "session", "values", "all"), [Verdict, Stage, Kind, Level])
    assert [drawing.title for drawing in finding.drawings][1:] == ["After the optimizer", "After the fix"]
    assert (fix.new_samples, fix.session.disabled_optimizers, fix.unfixed) == (4, ["cos_of_abs", "sin_of_neg"], [])
    assert all(Path("out", name).exists() for name in (f"{finding.reproducer}/repro.py", fix.model, fix.session_file))


@pytest.fixture
def swapper(monkeypatch):
    monkeypatch.setattr("ortcheck.checks.tools.check.selected", lambda *_: [Swapper])
    return {"tool": ("toys",)}


def test_a_tool_gets_its_result_without_the_faulty_step(ort, swapper):
    (fix,) = check(task_for(ort, **swapper)).fixes
    assert (fix.session, fix.edits) == (None, ["left out Sin"])
    assert "Sin" in load(Path("out", fix.model), ort.folder).operators


def test_a_fix_that_is_not_proved_is_not_written(ort, swapper, monkeypatch):
    monkeypatch.setattr("ortcheck.isolate.search.Search.repaired", lambda self, variant: variant.without(["Exp"]))
    result = check(task_for(ort, **swapper))
    assert (result.verdict, result.fixes, list(Path("out").glob("*.onnx"))) == ("fault", [], [])
    assert any("failed verification" in note for note in result.notes)


@pytest.mark.parametrize("left_out", running.CHECKS)
def test_the_other_checks_run_without_any_one_of_them(ort, monkeypatch, left_out):
    monkeypatch.setattr(running, "CHECKS", [kind for kind in running.CHECKS if kind is not left_out])
    assert check(task_for(ort, reference=write(TWO_FAULTS, "reference.onnx"))).verdict == "pass"


def test_each_file_among_the_tools_is_a_tool_and_a_stage():
    assert {"onnxruntime-tools", "onnxsim", "transformers"} <= set(tool_names())
    for name in tool_names():
        assert tool.named(name).name() == name == pickle.loads(pickle.dumps(Stage(name)))
