"""What a release offered, and what users stored with it, keeps working. Nothing in `formats/` is ever edited."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
from models import HEALTHY, TODAY, WRONG_SHAPE, write

import ortcheck
from ortcheck.cli.commands import app
from ortcheck.config import project
from ortcheck.config.settings import Settings

FORMAT_1 = Path(__file__).parent.parent / "formats/1"
COMMON = "inputs shape dim samples seed atol rtol python ort provider custom-ops out json timeout"
RELEASED = {
    "check": f"{COMMON} expected tool model-type session strict no-fix junit markdown jobs scheduler version",
    "tune": COMMON,
    "optimizers": "python ort",
    "view": "",
}


@pytest.mark.parametrize("command", RELEASED)
def test_each_released_flag_is_still_there(command):
    flags = {flag for parameter in app.commands[command].params for flag in parameter.opts}
    assert flags >= {f"--{name}" for name in RELEASED[command].split()}


def test_each_released_keyword_is_still_there():
    keywords = set(RELEASED["check"].replace("-", "_").split()) - {"json", "version"}
    assert inspect.signature(ortcheck.check).parameters.keys() >= {"model", *keywords}
    assert list(inspect.signature(ortcheck.session).parameters)[:2] == ["model", "options"]


def test_settings_of_format_1_mean_the_same():
    here = Path(shutil.copy(FORMAT_1 / "settings.toml", "pyproject.toml")).absolute().parent
    common = {"samples": 3, "seed": 7, "atol": 1e-4, "rtol": 1e-3, "provider": "cpu", "model_type": "bert"}
    common |= {"tool": ("transformers", "onnxsim"), "strict": True, "no_fix": True, "jobs": 3, "timeout": 30}
    assert project.find().settings(Path("other.onnx"), {}) == Settings(**common, ort=("1.23", "1.30..latest"))
    assert project.find().settings(Path("models/a.onnx"), {}) == Settings(
        **common,
        inputs=(here / "data/in.npz",),
        expected=(here / "data/out.npz",),
        shape={"input:0": (1, 128)},
        dim={"batch": (1, 8), "length": (16,)},
        python=("python3",),
        custom_ops=here / "ops.so",
        session=here / "session.json",
    )


def fields(value, path=""):
    """Every place in a document, with the type of what is there."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")} | {path}
    return {path, f"{path}: {type(value).__name__}"}


def test_a_report_has_every_field_of_format_1(runtime):
    report = ortcheck.check(write(WRONG_SHAPE), samples=2, python=runtime(TODAY), tool="onnxsim")
    released = json.loads((FORMAT_1 / "report.json").read_text())
    for tool in released["results"][0]["tools"]:
        tool["fusions"] = []  # which there are is up to onnxsim
    assert fields(released) - fields(report.to_dict()) == set()


def test_a_folder_of_format_1_is_known_as_ours_and_replaced():
    Path("out").mkdir()
    for name in json.loads(Path(shutil.copy(FORMAT_1 / "report.json", "out")).read_text())["files"]:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).touch()
    assert Path("out/model.fixed.onnx").exists()
    ortcheck.check(write(HEALTHY), out="out")
    assert {path.name for path in Path("out").rglob("*")} == {"report.json", "report.html"}
