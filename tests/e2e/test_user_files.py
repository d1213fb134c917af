"""The forms in which users keep their models and data."""

import base64
import io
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


def polygraphy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def store(form):
    """Two samples where the form can hold several; the paths of the inputs and of the outputs."""
    for side, arrays in (("input", {"b": B, "a": A}), ("output", {"y": B + A})):
        Path(side).mkdir()
        if form == "named":
            np.savez(f"{side}/1.npz", **dict(reversed(arrays.items())))
        elif form == "in order":
            np.savez_compressed(f"{side}/1.npz", *arrays.values())
        elif form == "npy":
            for name, array in arrays.items():
                np.save(f"{side}/{name}.npy", array)
        elif form == "test data":
            Path(f"{side}/test_data_set_0").mkdir()
            for number, array in enumerate(arrays.values()):
                Path(f"{side}/test_data_set_0/{side}_{number}.pb").write_bytes(
                    numpy_helper.from_array(array).SerializeToString()
                )
        else:
            run = {name: polygraphy(array) for name, array in arrays.items()}
            lazy = {name: {"values": array, "polygraphy_class": "LazyArray"} for name, array in run.items()}
            document = [run] if side == "input" else {"lst": [["runner", [{"outputs": lazy}]]]}
            Path(f"{side}.json").write_text(json.dumps(document), "utf-8-sig")
    return [[Path(side + ".json" * (form == "polygraphy"))] for side in ("input", "output")]


@pytest.mark.parametrize("form", ["named", "in order", "npy", "test data", "polygraphy"])
def test_every_form_of_data_gives_the_same_sample(ort, form):
    found = given.read(load(write(SUM), ort.folder), *store(form))
    (sample,) = found.samples
    assert {name: array.tolist() for name, array in sample.values.items()} == {"a": [3, 4], "b": [0.5, 1.5]}
    assert found.expected[sample]["y"].tolist() == [3.5, 5.5]


def test_a_folder_is_read_in_natural_order(ort):
    Path("data").mkdir()
    for number in (10, 9):
        np.save(f"data/{number}.npy", np.full(2, number, "f4"))
    model = load(write(text("g (float[2] x) => (float[2] y) { y = Neg(x) }")), ort.folder)
    assert [sample.values["x"][0] for sample in given.read(model, [Path("data")], []).samples] == [9, 10]


RELU = text("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
X, Y = np.float32([[1, -2, 3]]), np.float32([[1, 0, 3]])


def only_pair(found):
    """The one sample's inputs and expected outputs, as lists."""
    (sample,) = found.samples
    return {name: array.tolist() for name, array in (sample.values | found.expected[sample]).items()}


@pytest.mark.parametrize(
    "names", ["input output", "x y", "input_0 output_0", "cat_in cat_out", "input golden", "image expected"]
)
def test_one_folder_holds_the_inputs_and_the_outputs(ort, names):
    Path("pair").mkdir()
    for name, array in zip(names.split(), (X, Y), strict=True):
        np.save(f"pair/{name}.npy", array)
    found = given.read(load(write(RELU), ort.folder), [Path("pair")], [Path("pair").absolute()])
    assert only_pair(found) == {"x": X.tolist(), "y": Y.tolist()}


@pytest.mark.parametrize("names", ["b a y", "input_0 input_1 output_0", "archive"])
def test_one_place_holds_several_inputs_and_the_output(ort, names):
    Path("pair").mkdir()
    if names == "archive":
        np.savez("pair/all.npz", a=A, b=B, y=A + B)
    else:
        for name, array in zip(names.split(), (B, A, A + B), strict=True):
            np.save(f"pair/{name}.npy", array)
    found = given.read(load(write(SUM), ort.folder), [Path("pair")], [Path("pair")])
    assert only_pair(found) == {"a": [3, 4], "b": [0.5, 1.5], "y": [3.5, 5.5]}


def test_files_that_may_be_either_are_all_samples_or_are_refused(ort):
    Path("data").mkdir()
    for name in ("first", "second"):
        np.save(f"data/{name}.npy", X)
    model = load(write(RELU), ort.folder)
    with pytest.raises(ValueError, match="cannot tell whether"):
        given.read(model, [Path("data")], [Path("data")])
    for name in ("in_focus", "zoomed_out"):
        np.save(f"data/{name}.npy", X)
    assert len(given.read(model, [Path("data")], []).samples) == 4


@pytest.mark.parametrize(("want", "verdict"), [(Y[0], "pass"), (X[0], "broken"), (Y.T, "broken")])
def test_expected_outputs_may_lack_a_batch_axis_of_1(want, verdict):
    np.save("x.npy", X)
    np.save("y.npy", want)
    assert ortcheck.check(write(RELU), inputs="x.npy", expected="y.npy").results[0].verdict == verdict


def test_a_batch_axis_that_does_not_lead_is_found_by_its_name(ort):
    np.save("x.npy", np.ones((2, 1, 3), "f4"))
    np.save("y.npy", np.ones((2, 3), "f4"))
    model = load(write(RELU.replace("N,3", "T,batch,3")), ort.folder)
    (expected,) = given.read(model, [Path("x.npy")], [Path("y.npy")]).expected.values()
    assert expected["y"].shape == (2, 1, 3)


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
    assert not folder.exists()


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
