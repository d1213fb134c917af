"""What a release offered, and what users stored with it, keeps working. Nothing in `formats/` is ever edited."""

import json
import shutil
from pathlib import Path

from models import HEALTHY, TODAY, WRONG_SHAPE, write

import ortcheck

FORMAT_1 = Path(__file__).parent.parent / "formats/1"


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
