"""Bad input gets one line with the cause and the next step, and nothing is written."""

import pickle
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import HEALTHY, text, write
from refusal import refused

import ortcheck

X = np.ones((2, 4), "f4")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (onnx.parser.parse_model(HEALTHY).SerializeToString()[:90], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04\0\0archive/data.pkl", "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        (b"\x14\0\0\0ORTM\0\0", ".ort format"),
        (b'<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (', "not valid ONNX text"),
        (b"just some words\n", "not an ONNX model"),
        pytest.param(b"#" * 100_000 + b"\n# Settings\nsize: 3\n", "not an ONNX model", id="banner"),
        pytest.param(b"# a # b \r\n \n" * 50_000, "not an ONNX model", id="comments"),
        pytest.param(b"<ir_version: 8> g (" + b"seq(" * 100_000, "nests too deeply", id="nested types"),
    ],
)
def test_a_file_that_is_no_model(content, cause):
    if content is not None:
        Path("model.onnx").write_bytes(content)
    assert cause in refused("model.onnx")


@pytest.mark.parametrize(
    ("location", "size", "cause"),
    [("gone.bin", 48, "needs its external data"), ("../w.bin", 48, "outside its folder"), ("w.bin", 7, "truncated")],
)
def test_external_data_that_is_not_there(location, size, cause):
    model = onnx.parser.parse_model(HEALTHY)
    weight = model.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    for path in ("w.bin", "inner/w.bin"):
        Path(path).write_bytes(bytes(size))
    assert cause in refused("inner/model.onnx")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": X}, "did you mean 'x'?"),
        ({"x": X.T}, "has shape [4,2], but the model takes [N,4]"),
        ({"x": X.astype("i8") + 2**40 + 1}, "is int64, but the model takes float32"),
        ({"x": X.astype("f8") * 1e300}, "outside the range of the model's type"),
        ({"arr_0": X, "arr_1": X}, "2 unnamed arrays"),
        ({"x": np.array([{}], object)}, "pickled objects"),
        ({}, "holds no arrays"),
    ],
)
def test_inputs_that_do_not_fit(arrays, cause):
    np.savez("in.npz", **arrays)
    assert cause in refused(write(HEALTHY), "--inputs", "in.npz")


def test_data_files_that_cannot_be_read():
    Path("cut.npz").write_bytes(b"PK\x03\x04 and no more")
    for name in ("words.csv", "words.txt"):
        Path(name).write_text("x = 1, 2")
    with zipfile.ZipFile("tensors.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps([1]))
    for name, cause in (
        ("no.npz", "does not exist"),
        ("cut.npz", "damaged"),
        ("words.csv", "unknown"),
        ("words.txt", "no input of the model takes token ids"),
        ("tensors.pt", "PyTorch"),
    ):
        assert cause in refused(write(HEALTHY), "--inputs", name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--dim", "n=3"], "no input has a dimension named 'n'"),
        (["--shape", "xx:2x4"], "did you mean 'x'?"),
        (["--shape", "x:2x5"], "is declared [N,4]"),
        (["--python", "./nowhere"], "cannot run"),
        (["--python", "false"], "did not start"),
        (["--tool", "transformers", "--model-type", "bret"], "did you mean 'bert'?"),
        (["--provider", "cudo"], "did you mean 'cuda'?"),
        (["--custom-ops", "model.onnx"], "as a custom operator library"),
    ],
)
def test_bad_options(words, cause):
    assert cause in refused(write(HEALTHY), *words)


DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        pytest.param("--session", DEEP, "nested too deeply", id="deep session"),
        pytest.param("--inputs", DEEP, "damaged", id="deep inputs"),
        ("--inputs", '[{"x": [[1, 2], [3]]}]', "'x' holds a null, or rows of unequal length"),
        ("--inputs", '[{"x": null}]', "'x' holds a null"),
        ("--inputs", '[{"x": [1, 2],}]', "line 1 column"),
        ("--inputs", '[{"x": {"values": 3}}]', "damaged"),
        ("--inputs", "[[1, 2, 3]]", "has shape [1,3]"),
        ("--inputs", '{"lst": [["runner", [{"outputs": 1}]]]}', "damaged"),
        ("--inputs", '[{"x": [[1, 2, 3, 1e300]]}]', "outside the range of the model's type"),
        ("--inputs", '[{"x": [["a", "b", "c", "d"]]}]', "the model takes float32"),
    ],
)
def test_json_that_cannot_be_used(option, content, cause):
    Path("given.json").write_text(content)
    assert cause in refused(write(HEALTHY), option, "given.json")


@pytest.mark.parametrize("form", ["%s", "[%s]"], ids=["object", "list"])
@pytest.mark.parametrize(("y", "verdict"), [("[-1, 2.5]", "pass"), ("[1, 2.5]", "broken")])
def test_json_as_people_type_it(form, y, verdict):
    Path("x.json").write_text(form % '{"x": [1, -2.5]}')
    Path("y.json").write_text(form % f'{{"y": {y}}}')
    path = write(text("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert ortcheck.check(path, inputs="x.json", expected="y.json").results[0].verdict == verdict


@pytest.mark.parametrize("array", [np.array([[b"a", b"b", b"c"]]), np.zeros((2, 3), "f4,f4")])
def test_expected_outputs_that_are_no_numbers(array):
    np.save("x.npy", X)
    np.save("y.npy", array)
    assert "the model gives float32" in refused(write(HEALTHY), "--inputs", "x.npy", "--expected", "y.npy")


def test_an_interpreter_without_onnxruntime():
    venv.create("bare")
    assert "with numpy and onnxruntime" in refused(write(HEALTHY), "--python", "bare/bin/python")


@pytest.mark.parametrize(
    ("source", "lack"),
    [
        (text("g (float[1] x) => (float[1] y) { y = Neg(x) }", 99), "the opset"),
        (text("g (float[1] x) => (float[1] y) { y = Neg(x) }").replace("version: 8", "version: 99"), "the IR version"),
        (text("g (float[1] x) => (float[1] y) { y = own.Op(x) }", domains=', "own": 1'), "a custom operator"),
        (text("g (complex64[1] x) => (complex64[1] y) { y = Transpose(x) }"), "a kernel"),
    ],
)
def test_what_the_runtime_lacks_is_unchecked(source, lack):
    report = ortcheck.check(write(source))
    assert (report.exit_status, report.results[0].verdict, report.results[0].lacks) == (3, "unchecked", lack)


def test_an_output_that_cannot_be_read_is_not_a_pass():
    report = ortcheck.check(write(text("g (float[2] x) => (bfloat16[2] y) { y = Cast<to=16>(x) }")))
    assert (report.exit_status, "cast it" in report.results[0].reason) == (3, True)
