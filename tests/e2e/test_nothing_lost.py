"""ortcheck removes and replaces only what it can prove that it wrote, and leaves nothing else behind."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, WRONG_SHAPE, WRONG_VALUES, write

import ortcheck
from ortcheck.batch import jobs
from ortcheck.report import record

ASIDE = "earlier-1.ortcheck"
QUICK = {"samples": 1, "tool": "none"}


@pytest.fixture(scope="module")
def faulty(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    ortcheck.check(write(WRONG_SHAPE, folder / "model.onnx"), python=runtime(TODAY), out=folder / "out", **QUICK)
    return folder / "out"


@pytest.fixture
def out(faulty):
    """The results of a fault."""
    return Path(shutil.copytree(faulty, "out"))


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in record.listing(Path(folder))}


def pass_into(out):
    assert ortcheck.check(write(HEALTHY), out=out, **QUICK).exit_status == 0


def test_another_model_in_the_same_folder_moves_the_fixes_aside(out):
    before = contents(out)
    report = ortcheck.check(write(HEALTHY), out=out, **QUICK)
    assert {path.name for path in out.iterdir()} == {"report.json", "report.html", ASIDE}
    assert contents(out / ASIDE) == {name: before[name] for name in ("model.fixed.onnx", "session.json", "report.json")}
    assert str(out / ASIDE) in str(report)


def test_files_that_only_have_the_names_of_results_stay():
    Path("mine").mkdir()
    for name in ("tuning.json", "session.json", "model.fixed.onnx"):
        Path("mine", name).write_text('{"level": "basic"}')
    before = contents("mine")
    pass_into("mine")
    pass_into("mine")
    done = outside.command("tune", "model.onnx", "--out", "mine")
    assert (done.returncode, "not written by ortcheck" in done.stderr) == (2, True)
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
    with pytest.raises(ValueError, match="not written by ortcheck"):
        pass_into("model.ortcheck")
    assert contents("model.ortcheck") == before


def test_results_that_the_user_changed_stay(out):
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
    pass_into(out)
    assert all((out / name).read_text() == "mine" for name in added)


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_an_edited_report_is_moved_aside(out, name):
    edited = (out / name).read_bytes().replace(b"DivMulFusion", b"my remark")
    (out / name).write_bytes(edited)
    pass_into(out)
    assert (out / ASIDE / name).read_bytes() == edited


def test_a_new_reproducer_goes_beside_one_that_was_worked_on(runtime, faulty):
    shutil.copytree(faulty, "out")
    Path("out/findings/1/issue.md").write_text("my draft")
    (result,) = ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY), out="out", **QUICK).results
    assert result.findings[0].reproducer == "findings/1.new"
    assert Path("out/findings/1.new/repro.py").exists()
    assert Path("out/findings/1/issue.md").read_text() == "my draft"


def test_a_new_fix_goes_beside_a_file_of_the_users(runtime):
    Path("out").mkdir()
    Path("out/model.fixed.onnx").write_text("mine")
    for _ in range(2):
        (result,) = ortcheck.check(write(WRONG_SHAPE), python=runtime(TODAY), out="out", **QUICK).results
        assert result.fixes[0].model == "new/model.fixed.onnx" and Path("out/new/model.fixed.onnx").exists()
    assert Path("out/model.fixed.onnx").read_text() == "mine"
    assert not Path("out", ASIDE).exists()


@pytest.fixture
def check(runtime):
    """Checks a faulty model, whose first results are in `model.ortcheck`."""

    def run(model="model.onnx", **options):
        return ortcheck.check(model, **{"python": runtime(TODAY), **QUICK, **options})

    run(write(WRONG_SHAPE))
    return run


FIXED = Path("model.ortcheck/model.fixed.onnx")


def test_a_fix_outlives_the_runs_that_make_no_newer_one(runtime, check, tune):
    fixed = FIXED.read_bytes()
    for run in (
        lambda: check(no_fix=True),
        lambda: tune("model.onnx", "--samples", "1", "--python", runtime(TODAY)),
        lambda: check(session="model.ortcheck/session.json", out="model.ortcheck"),
        lambda: tune("model.onnx", "--samples", "1", "--python", runtime(TODAY)),
        lambda: check(onnx.load(FIXED)),
        lambda: check(FIXED, out="model.ortcheck"),
    ):
        run()
        assert FIXED.read_bytes() == fixed and Path("model.ortcheck/session.json").exists()

    tuned = Path("model.ortcheck/session.json").read_bytes()
    (fix,) = check().results[0].fixes
    assert (fix.model, fix.session_file) == ("model.fixed.onnx", "session.json")
    assert tuned in [path.read_bytes() for path in Path("model.ortcheck").rglob("session.json")]


def test_a_rerun_replaces_the_fix_for_the_same_model(check):
    assert check(seed=1).notes == []
    assert not Path("model.ortcheck", ASIDE).exists()


def test_a_fix_for_another_release_is_moved_aside(runtime, check):
    before = Path("model.ortcheck/session.json").read_bytes()
    assert ASIDE in str(check(python=runtime("1.27.0")))
    assert Path("model.ortcheck", ASIDE, "session.json").read_bytes() == before


def test_two_models_that_differ_only_in_their_external_data_do_not_share_a_fix(check):
    for folder, scale in (("a", 1), ("b", 2)):
        model = onnx.parser.parse_model(WRONG_VALUES)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(600, scale, "f4"), "table"))
        model.graph.node.append(onnx.helper.make_node("Neg", ["table"], ["negated"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info("negated", 1, [600]))
        Path(folder).mkdir()
        onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="weights")
    check("a/model.onnx", out="shared")
    fixed = Path("shared", FIXED.name).read_bytes()
    check("b/model.onnx", out="shared", no_fix=True)
    assert not Path("shared", FIXED.name).exists() and Path("shared", ASIDE, FIXED.name).read_bytes() == fixed


def test_a_broken_link_named_like_a_version_is_refused():
    write(HEALTHY, "models/model.onnx")
    Path("models/v3.1").symlink_to("missing")
    with pytest.raises(ValueError, match="is broken"):
        ortcheck.check("./models", **QUICK)


@pytest.mark.parametrize("new_export", [HEALTHY, WRONG_VALUES])
def test_the_fix_for_an_earlier_export_is_moved_aside(check, new_export):
    fixed = FIXED.read_bytes()
    report = check(write(new_export))
    assert Path("model.ortcheck", ASIDE, FIXED.name).read_bytes() == fixed
    assert FIXED.exists() == (new_export is WRONG_VALUES) and ASIDE in str(report)


@pytest.mark.parametrize("in_memory", [False, True])
def test_two_models_of_one_name_get_a_folder_each(check, in_memory):
    before = contents("model.ortcheck")
    assert check(write(HEALTHY, "a/model.onnx")).notes == []
    other = write(WRONG_VALUES, "b/model.onnx")
    for _ in range(2):
        report = check(onnx.load(other) if in_memory else other)
        assert report.folder == Path("model-2.ortcheck") and "model-2.ortcheck" in str(report)
    assert contents("model.ortcheck") == before


def test_a_linked_subfolder_is_searched_once():
    models = [write(HEALTHY, "zoo/a.onnx"), Path("zoo/more/b.onnx")]
    write(HEALTHY, "store/b.onnx")
    for name, target in {"zoo/more": "../store", "zoo/up": "..", "store/back": "../zoo"}.items():
        Path(name).symlink_to(target)
    assert jobs.find_models([Path("zoo")], None) == models
    Path("zoo/unmounted").symlink_to("../nowhere")
    with pytest.raises(ValueError, match=r"link .* is broken"):
        jobs.find_models([Path("zoo")], None)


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
    assert "The --junit file was not written" in Path("r.md").read_text()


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
