"""Samples as tokenizers, shells, other tools and Python callers hand them over."""

import json
from collections import UserDict
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import text, write
from onnx import numpy_helper

from ortcheck.config.settings import interpret
from ortcheck.graph.load import load
from ortcheck.inputs import given

MASKED = text("g (int64[B,S] input_ids, int64[B,S] mask) => (int64[B,S] y) { y = Mul(input_ids, mask) }")
RELU = text("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
LISTED = text("""g (seq(float[?]) parts, float[1] one) => (seq(float[?]) y) { y = SequenceInsert(parts, one) }""")
IDS, MASK = np.array([[3, 1, 4]]), np.array([[1, 1, 0]])
SAMPLE = {"input_ids": IDS.tolist(), "mask": MASK.tolist()}
X = np.float32([[1, -2, 3]])


@pytest.fixture
def read(ort):
    def read(source, inputs, expected=None):
        options = interpret({"inputs": inputs, "expected": expected})
        return given.read(load(write(source), ort.folder), options["inputs"], options.get("expected", ()))

    return read


def lists(found):
    return [{name: array.tolist() for name, array in sample.values.items()} for sample in found.samples]


def test_a_key_that_the_model_does_not_take_gets_a_note_and_a_misspelt_one_a_refusal(read):
    np.savez("all.npz", input_ids=IDS, mask=MASK, token_type_ids=0 * IDS, y=IDS * MASK)
    found = read(MASKED, "all.npz", "all.npz")
    assert (lists(found), ["'token_type_ids'" in note for note in found.notes]) == ([SAMPLE], [True])
    assert list(found.expected[found.samples[0]]) == ["y"]
    with pytest.raises(ValueError, match="no input 'masks'; did you mean 'mask'"):
        read(MASKED, {"input_ids": IDS, "masks": MASK})


@pytest.mark.parametrize("dtype", [bool, np.float64, np.float16, np.uint16, np.uint64])
def test_a_cast_that_loses_nothing_is_made(read, dtype):
    found = read(MASKED, {"input_ids": IDS, "mask": MASK.astype(dtype)})
    assert (lists(found), found.samples[0].values["mask"].dtype, len(found.notes)) == ([SAMPLE], np.int64, 1)


@pytest.mark.parametrize("value", [0.5, np.nan, np.uint64(2**63)])
def test_a_cast_that_loses_something_is_refused(read, value):
    with pytest.raises(ValueError, match="'mask' is"):
        read(MASKED, {"input_ids": IDS, "mask": np.full((1, 3), value)})


def test_an_integer_that_a_float_would_round_is_refused(read):
    with pytest.raises(ValueError, match="'x' is int64"):
        read(RELU, np.full((1, 3), 2**24 + 1))


@pytest.mark.parametrize(
    "names",
    [
        "a/input_ids.npy a/mask.npy b/input_ids.npy b/mask.npy",
        "a/input_ids.NPY b/input_ids.NPY a/mask.NPY b/mask.NPY",
        "a/input_0.pb a/input_1.PB b/input_0.pb b/input_1.PB",
    ],
)
def test_a_file_for_each_input_makes_one_sample(read, names):
    for path in map(Path, names.split()):
        path.parent.mkdir(exist_ok=True)
        array = (IDS if path.stem in ("input_ids", "input_0") else MASK) * (1 if path.parent.name == "a" else 2)
        with path.open("wb") as file:
            if path.suffix.lower() == ".pb":
                file.write(numpy_helper.from_array(array).SerializeToString())
            else:
                np.save(file, array)
    wanted = [SAMPLE, {"input_ids": (2 * IDS).tolist(), "mask": (2 * MASK).tolist()}]
    assert lists(read(MASKED, names.split())) == wanted
    assert lists(read(MASKED, ["a", "b"])) == wanted


def test_a_pattern_that_no_shell_expanded_and_a_folder_of_json(read):
    Path("d").mkdir()
    for number in (10, 9):
        Path(f"d/{number}.json").write_text(json.dumps((X + number).tolist()))
    assert lists(read(RELU, "d/*.json")) == lists(read(RELU, "d")) == [{"x": (X + n).tolist()} for n in (9, 10)]


def test_a_sequence_comes_from_its_pb_file_or_a_list(read):
    parts, one = [np.float32([1, 2]), np.float32([3])], np.float32([4])
    Path("test_data_set_0").mkdir()
    Path("test_data_set_0/input_0.pb").write_bytes(numpy_helper.from_list(parts).SerializeToString())
    onnx.save_tensor(numpy_helper.from_array(one), "test_data_set_0/input_1.pb")
    Path("test_data_set_0/output_0.pb").write_bytes(numpy_helper.from_list([*parts, one], "y").SerializeToString())
    for inputs, expected in ((".", "."), ({"parts": parts, "one": one}, {"y": [*parts, one]})):
        found = read(LISTED, inputs, expected)
        (sample,) = found.samples
        assert [part.tolist() for part in sample.values["parts"]] == [[1, 2], [3]]
        assert [part.tolist() for part in found.expected[sample]["y"]] == [[1, 2], [3], [4]]


@pytest.mark.parametrize(
    "inputs", [SAMPLE, [SAMPLE], UserDict(input_ids=IDS, mask=MASK), [IDS, MASK], (IDS, MASK), iter([SAMPLE])]
)
def test_one_sample_in_memory(read, inputs):
    found = read(MASKED, inputs, [IDS * MASK])
    assert (lists(found), found.notes) == ([SAMPLE], [])
    assert found.expected[found.samples[0]]["y"].tolist() == [[3, 1, 0]]


def test_for_a_model_with_one_input_each_array_is_a_sample(read):
    assert lists(read(RELU, X)) == [{"x": X.tolist()}]
    assert lists(read(RELU, [X, -X])) == [{"x": X.tolist()}, {"x": (-X).tolist()}]
    with pytest.raises(ValueError, match="'x' is not an array"):
        read(RELU, {"x": [[1, 2, 3], [4]]})


@pytest.mark.parametrize(
    ("inputs", "expected", "paired"),
    [
        ("d/in1 d/in10 d/in2", "e/out1 e/out2 e/out10", [0, 2, 1]),
        ("d/a d/B", "e/B e/a", [1, 0]),
        ("d/in1 d/in2", "e/out2 e/out1", [0, 1]),  # no shell did that
        ("d/in10 d/in2", "e/p e/q", [0, 1]),
    ],
)
def test_samples_get_their_own_outputs_however_a_shell_sorts_them(read, inputs, expected, paired):
    files = [[Path(f"{name}.npy") for name in side.split()] for side in (inputs, expected)]
    for side in files:
        side[0].parent.mkdir()
        for number, file in enumerate(side):
            np.save(file, np.full_like(X, number))
    found = read(RELU, *files)
    assert [found.expected[sample]["y"][0, 0] for sample in found.samples] == paired
