import contextlib
import pickle
from pathlib import Path

from models import write
from toys import TWO_FAULTS, Careless

from ortcheck.config.settings import Settings, tool_names
from ortcheck.pipeline import check, levels
from ortcheck.pipeline.task import Task
from ortcheck.report.result import build_result
from ortcheck.results import Kind, Level, Stage, Verdict
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.runner import Runtime
from ortcheck.variants import session, tool


def test_the_report_is_built_with_no_runtime_left_to_run_anything(tmp_path, monkeypatch):
    def careless(task):
        return [
            Careless(task.runtime, task.subject.model, session.levels(task.runtime, task.subject.model)[-1].options)
        ]

    monkeypatch.setattr(levels, "levels_to_check", careless)
    with contextlib.closing(Runtime(trial_pool(None, 2), tmp_path)) as runtime:
        checked = check.run_steps(Task.open(write(TWO_FAULTS), runtime, Settings(samples=1), Path("out")))
    result = build_result(checked, Path("out"))
    finding = result.findings[0]
    assert (result.verdict, finding.stage, finding.kind, finding.level) == ("fault", "session", "values", "all")
    assert [type(word) for word in (result.verdict, finding.stage, finding.kind, finding.level)] == [
        Verdict,
        Stage,
        Kind,
        Level,
    ]
    assert [drawing.title for drawing in finding.drawings][1:] == ["After the optimizer", "After the fix"]
    assert Path("out", finding.reproducer, "repro.py").exists()
    assert Path("out", result.fixes[0].session_file).exists()


def test_each_file_among_the_tools_is_a_tool_and_a_stage():
    assert {"onnxruntime-tools", "onnxsim", "transformers"} <= set(tool_names())
    for name in tool_names():
        assert tool.named(name).name() == name == pickle.loads(pickle.dumps(Stage(name)))
