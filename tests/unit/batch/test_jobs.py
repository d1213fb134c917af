"""Which jobs a run has, and where their files go."""

from pathlib import Path

from ortcheck.batch import jobs
from ortcheck.config.settings import Settings


def subfolders(names, settings):
    return [job.subfolder for job in jobs.plan({Path(name): settings for name in names}, Path("root"))]


def test_only_several_models_or_runtimes_get_subfolders():
    two_runtimes = Settings(python=("old", "new"))
    assert subfolders(["a.onnx"], Settings()) == [""]
    assert subfolders(["a.onnx"], two_runtimes) == ["python-1", "python-2"]
    assert subfolders(["a.onnx", "b.onnx"], two_runtimes) == ["a/python-1", "a/python-2", "b/python-1", "b/python-2"]


def test_subfolders_collide_neither_with_each_other_nor_with_the_report():
    names = ["x/m.onnx", "X-m.onnx", "report.json.onnx"]
    assert subfolders(names, Settings()) == ["x-m", "X-m_", "report.json_"]
