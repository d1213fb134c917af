"""ortcheck removes and replaces only what it can prove that it wrote, and leaves nothing else behind."""

import json
import os
import shutil
import time
from pathlib import Path

import outside
import pytest
from models import HEALTHY, TODAY, WRONG_SHAPE, write

import ortcheck
from ortcheck.batch import jobs
from ortcheck.report import record

QUICK = {"samples": 1, "tool": "none"}


@pytest.fixture(scope="module")
def faulty(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    ortcheck.check(write(WRONG_SHAPE, folder / "model.onnx"), python=runtime(TODAY), out=folder / "out", **QUICK)
    return folder / "out"


@pytest.fixture(params=["with hashes", "of release 0.1.0"])
def out(request, faulty):
    """The results of a fault."""
    folder = Path(shutil.copytree(faulty, "out"))
    if request.param != "with hashes":
        remove_hashes(folder / "report.json")
    return folder


def remove_hashes(path):
    written, content = path.stat(), json.loads(path.read_text())
    del content["digests"], content["seal"]
    path.write_text(json.dumps(content))
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in record.listing(Path(folder))}


def pass_into(out):
    assert ortcheck.check(write(HEALTHY), out=out, **QUICK).exit_status == 0


def test_a_rerun_replaces_all_of_its_own_results(out):
    pass_into(out)
    assert {path.name for path in out.iterdir()} == {"report.json", "report.html"}


def test_files_that_only_have_the_names_of_results_stay():
    Path("mine").mkdir()
    for name in ("tuning.json", "session.json", "model.fixed.onnx"):
        Path("mine", name).write_text('{"level": "basic"}')
    before = contents("mine")
    pass_into("mine")
    pass_into("mine")
    done = outside.command("tune", "model.onnx", "--out", "mine")
    assert (done.returncode, "not ortcheck's to replace" in done.stderr) == (2, True)
    assert contents("mine").items() > before.items()


@pytest.mark.parametrize(
    "report",
    [
        '{"files": ["data.csv"], "results": []}',
        '{"schema": 1, "files": ["data.csv", "report.html"], "results": [3], "errors": [], "notes": []}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_foreign_report_and_what_it_lists_stay(report):
    Path("model.ortcheck").mkdir()
    Path("model.ortcheck/report.json").write_text(report)
    Path("model.ortcheck/data.csv").write_text("1,2")
    before = contents("model.ortcheck")
    pass_into(None)
    with pytest.raises(ValueError, match="not ortcheck's to replace"):
        pass_into("model.ortcheck")
    assert contents("model.ortcheck") == before


def test_results_that_the_user_changed_stay(out):
    time.sleep(0.1)
    changed = ["findings/1/issue.md", "model.fixed.onnx", "session.json"]
    for name in changed:
        with (out / name).open("ab") as file:
            file.write(b"\n")
    before = contents(out)
    pass_into(out)
    after = contents(out)
    assert after.keys() == {*changed, "report.html", "report.json"}
    assert all(after[name] == before[name] for name in changed)


def test_older_options_and_links_in_place_of_results_stay(out):
    (out / "session.json").write_text('{"level": "basic"}')
    os.utime(out / "session.json", (0, 0))
    (out / "findings").rename(out / "kept")
    (out / "findings").symlink_to("kept")
    before = contents(out / "kept")
    pass_into(out)
    assert ((out / "session.json").read_text(), contents(out / "kept")) == ('{"level": "basic"}', before)


def test_a_name_added_to_a_report_proves_nothing(out):
    added = ["notes.txt", "findings/1/notes.txt", "../notes.txt"]
    for name in added:
        (out / name).write_text("mine")
    report = json.loads((out / "report.json").read_text())
    report["files"] += added
    (out / "report.json").write_text(json.dumps(report))
    assert not {out / name for name in added} & set(record.proved_files(out))


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_an_edited_report_stays(faulty, name):
    path = shutil.copytree(faulty, Path("out")) / name
    path.write_bytes(path.read_bytes().replace(b"DivMulFusion", b"my remark"))
    before = contents("out")
    with pytest.raises(ValueError, match="not ortcheck's to replace"):
        pass_into("out")
    assert contents("out") == before


def test_a_new_reproducer_goes_beside_one_that_was_worked_on(runtime, faulty):
    shutil.copytree(faulty, "out")
    Path("out/findings/1/issue.md").write_text("my draft")
    (result,) = ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY), out="out", **QUICK).results
    assert result.findings[0].reproducer == "findings/1.new"
    assert Path("out/findings/1.new/repro.py").exists()
    assert Path("out/findings/1/issue.md").read_text() == "my draft"


def test_a_file_in_the_way_of_a_fix_does_not_cost_the_verdict(runtime):
    Path("out").mkdir()
    Path("out/model.fixed.onnx").write_text("mine")
    done = outside.command(write(WRONG_SHAPE), "--python", runtime(TODAY), "--out", "out", "--junit", "r.xml")
    assert (done.returncode, "DivMulFusion" in done.stdout, "were not written" in done.stdout) == (1, True, True)
    assert "DivMulFusion" in Path("r.xml").read_text()
    assert contents("out") == {"model.fixed.onnx": b"mine"}


def test_the_results_of_tune_are_replaced_unless_edited():
    assert outside.command("tune", write(HEALTHY), "--samples", "1", "--out", "new").returncode == 0
    for name in ("old", "edited"):
        shutil.copytree("new", name)
    remove_hashes(Path("old/tuning.json"))
    Path("old/report.html").unlink()  # that release wrote none
    Path("edited/session.json").write_text("{}")
    for name, kept in (("new", set()), ("old", set()), ("edited", {"session.json"})):
        pass_into(name)
        assert contents(name).keys() == {"report.json", "report.html", *kept}


@pytest.mark.parametrize(
    "options",
    [
        {"junit": "new/report.json", "out": "new"},
        {"junit": "new", "out": "new/deeper"},
        {"markdown": "model.ortcheck/findings/1/issue.md"},
        {"markdown": "model.ortcheck/../model.ortcheck/session.json"},
        {"junit": "out/model.fixed.onnx"},
        {"junit": "link"},
        {"junit": "same", "markdown": "./same"},
        {"junit": "data/1.npz", "inputs": "data"},
    ],
)
def test_a_summary_overwrites_no_result_no_input_and_no_other_summary(faulty, options):
    shutil.copytree(faulty, "out")
    Path("link").symlink_to("out/report.json")
    write(HEALTHY)
    before = contents(".")
    with pytest.raises(ValueError, match=r"name another file|name a file for each"):
        ortcheck.check("model.onnx", **options)
    assert contents(".") == before


def test_a_summary_may_lie_beside_the_results():
    for _ in range(2):
        ortcheck.check(write(HEALTHY), out="out", junit="out/r.xml", markdown="out/r.md", **QUICK)
    assert contents("out").keys() == {"report.json", "report.html", "r.xml", "r.md"}


def test_a_summary_that_fails_at_the_end_is_a_note():
    report = ortcheck.check(write(HEALTHY), junit="/dev/full", markdown="r.md", **QUICK)
    assert report.exit_status == 0
    assert "The file of --junit was not written" in Path("r.md").read_text()


def test_results_below_a_checked_folder_are_no_models_but_the_users_own_are(out):
    mine = [write(HEALTHY, "a.onnx"), write(HEALTHY, out / "b.onnx")]
    assert jobs.find_models([Path()], Path("elsewhere")) == mine
    assert jobs.find_models([out], out) == mine[1:]
    assert out / "model.fixed.onnx" in jobs.find_models([out], Path("elsewhere"))


def test_no_lock_and_no_partial_folder_is_left():
    for name in ("tmp", "out/.partial-k3_x9a0b/results", "out/.partial-download/mine", "out/.partial-notes"):
        Path(name).mkdir(parents=True)
    Path("out/.ortcheck.lock").touch()
    environment = os.environ | {"TMPDIR": str(Path("tmp").absolute())}
    assert outside.command(write(HEALTHY), "--out", "out", "--junit", "r.xml", env=environment).returncode == 0
    left = {path.name for folder in (".", "out", "tmp") for path in Path(folder).glob("*") if path.name[0] == "."}
    assert (left, list(Path("tmp").iterdir())) == ({".partial-download", ".partial-notes"}, [])
