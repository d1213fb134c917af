"""What a release offered, and what users stored with it, keeps working. Nothing in `formats/` is ever edited."""

import json
import shutil
from pathlib import Path

from models import TODAY, WRONG_SHAPE, write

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


def test_a_report_of_format_1_can_be_accepted_and_is_not_lost_to_a_new_one(runtime):
    Path("out").mkdir()
    shutil.copy(FORMAT_1 / "report.json", "out")
    options = {"samples": 2, "python": runtime(TODAY), "tool": "none", "accept": FORMAT_1 / "report.json"}
    assert ortcheck.check(write(WRONG_SHAPE), out="out", **options).exit_status == 0
    assert Path("out/earlier-1.ortcheck/report.json").read_bytes() == (FORMAT_1 / "report.json").read_bytes()
