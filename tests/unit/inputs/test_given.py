"""Reading the user's samples in each form."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from models import text, write
from onnx import numpy_helper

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


def test_a_batch_axis_that_does_not_lead_is_found_by_its_name(ort):
    np.save("x.npy", np.ones((2, 1, 3), "f4"))
    np.save("y.npy", np.ones((2, 3), "f4"))
    model = load(write(RELU.replace("N,3", "T,batch,3")), ort.folder)
    (expected,) = given.read(model, [Path("x.npy")], [Path("y.npy")]).expected.values()
    assert expected["y"].shape == (2, 1, 3)
