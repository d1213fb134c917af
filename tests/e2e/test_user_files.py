"""The forms in which users keep their models and data."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import outside
import pytest
from models import TODAY, WRONG_VALUES, text, write
from onnx import numpy_helper

import ortcheck
from ortcheck.graph import save
from ortcheck.graph.load import load
from ortcheck.inputs import given

SUM = text("g (float[N] b, int64[N] a) => (float[N] y) { f = Cast<to=1>(a) y = Add(b, f) }")
B, A = np.array([0.5, 1.5], "f4"), np.array([3, 4])


RELU = text("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
X, Y = np.float32([[1, -2, 3]]), np.float32([[1, 0, 3]])


def only_pair(found):
    """The one sample's inputs and expected outputs, as lists."""
    (sample,) = found.samples
    return {name: array.tolist() for name, array in (sample.values | found.expected[sample]).items()}


@pytest.mark.parametrize(("want", "verdict"), [(Y[0], "pass"), (X[0], "broken"), (Y.T, "broken")])
def test_expected_outputs_may_lack_a_batch_axis_of_1(want, verdict):
    np.save("x.npy", X)
    np.save("y.npy", want)
    assert ortcheck.check(write(RELU), inputs="x.npy", expected="y.npy").results[0].verdict == verdict


@pytest.mark.parametrize(("last", "verdict"), [("é", "pass"), ("éé", "broken")])
def test_byte_strings_are_text(last, verdict):
    np.save("x.npy", np.array([b"a", "é".encode()]))
    np.save("y.npy", np.array([b"a", last.encode()]))
    path = write(text("g (string[N] x) => (string[N] y) { y = Identity(x) }"))
    assert ortcheck.check(path, inputs="x.npy", expected="y.npy").results[0].verdict == verdict


def test_plain_json_lists_take_the_types_of_the_model(ort):
    Path("both.json").write_text('[{"b": [1, 2], "a": [3.0, 4], "y": [4, 6]}]')
    found = given.read(load(write(SUM), ort.folder), [Path("both.json")], [Path("both.json")])
    assert only_pair(found) == {"a": [3, 4], "b": [1, 2], "y": [4, 6]}
    assert {name: array.dtype for name, array in found.samples[0].values.items()} == {"a": "i8", "b": "f4"}
    assert ortcheck.check("model.onnx", inputs="both.json", expected="both.json").exit_status == 0


@pytest.mark.parametrize("name", [b"caf\xe9.onnx", b"caf\xe9/model.onnx"])
def test_a_name_that_is_not_utf_8_reaches_every_report(runtime, name):
    path, data = Path(os.fsdecode(name)), os.fsdecode(b"\xff.npz")
    np.savez(data, x=np.arange(32, dtype="f4").reshape(8, 4), v=np.arange(8, dtype="f4"))
    write(WRONG_VALUES, path)
    done = outside.command(path, "--inputs", data, "--python", runtime(TODAY), "--junit", "r.xml", "--markdown", "r.md")
    assert (done.returncode, done.stdout.split()[0], done.stderr) == (1, "FAULT", "")
    folder = Path(f"{path.stem}.ortcheck")
    (result,) = json.loads((folder / "report.json").read_text("utf-8"))["results"]
    assert (result["model"], result["fixes"][0]["model"]) == (str(path), "model.fixed.onnx")
    assert ElementTree.parse("r.xml").find("*/testcase").get("classname").startswith("caf")
    assert "caf" in Path("r.md").read_text("utf-8") and "caf" in (folder / "report.html").read_text("utf-8")
    assert ortcheck.check(write(RELU, path)).exit_status == 0
    assert [path.name for path in folder.iterdir()] == ["earlier-1.ortcheck"]


def test_neighbour_types_are_cast_with_a_note():
    np.savez("in.npz", b=B.astype("f8"), a=A.astype("i4"))
    (result,) = ortcheck.check(write(SUM), inputs="in.npz").results
    assert result.verdict == "pass"
    assert result.notes == ["Input 'b' was cast from float64 to float32.", "Input 'a' was cast from int32 to int64."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_onnx_text_is_a_model(encoding):
    Path("model.onnxtxt").write_text(SUM, encoding, newline="\r\n")
    assert ortcheck.check("model.onnxtxt").results[0].verdict == "pass"


def test_external_data_behind_the_links_of_a_hugging_face_cache(runtime):
    model = onnx.parser.parse_model(
        WRONG_VALUES.replace("[4] y)", "[4] y, float[8,5000] z)").replace("}", "z = MatMul(x, w) }")
    )
    model.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).random((4, 5000), "f4"), "w"))
    blobs, snapshot = Path("modèle caché/blobs"), Path("modèle caché/snapshots/main")
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, blob in (("model.onnx", "1f"), ("model.onnx_data", "2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (result,) = ortcheck.check(snapshot / "model.onnx", python=runtime(TODAY), out="out").results
    assert (result.verdict, result.findings[0].culprits) == ("fault", ["MatmulTransposeFusion"])
    Path("out").rename("moved")
    assert outside.run(runtime(TODAY), "moved/model.fixed.onnx", {"x": np.ones((8, 4), "f4"), "v": np.ones(8, "f4")})


def test_a_fix_too_large_for_one_file_loads_after_its_folder_is_moved(runtime, monkeypatch):
    monkeypatch.setattr(save, "ONE_FILE", 1000)
    source = "g (float[8,4] x, float[8] v) => (float[8192] y) { t = Transpose(x) m = MatMul(t, v) y = MatMul(m, w) }"
    model, random = onnx.parser.parse_model(text(source)), np.random.default_rng(0)
    model.graph.initializer.append(numpy_helper.from_array(random.standard_normal((4, 8192), "f4"), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    feeds = {"x": random.standard_normal((8, 4), "f4"), "v": random.standard_normal(8, "f4")}
    want = outside.run(runtime(TODAY), "model.onnx", feeds, level="disable")
    ortcheck.check("model.onnx", python=runtime(TODAY), tool="none", samples=1)
    Path("weights").unlink()
    moved = Path("model.ortcheck").rename("moved")
    assert (moved / "model.fixed.onnx").stat().st_size < 4 * 8192 < (moved / "model.fixed.onnx.data").stat().st_size
    assert outside.agree(want, outside.run(runtime(TODAY), moved / "model.fixed.onnx", feeds))
