"""Values come out of their file as they went in."""

import json

import ml_dtypes
import numpy as np
import pytest

from ortcheck.runtime.worker_values import read_values, write_values

ARRAYS = {
    "scalar": np.array(2.5, "f4"),
    "empty": np.zeros((0, 3), "i8"),
    "transposed": np.arange(6, dtype="f2").reshape(2, 3).T,
    "flags": np.array([True, False, True]),
    "strings": np.array([["a", "ü"], ["", "long"]], object),
    "mapped": np.arange(1 << 20, dtype="f8"),
}


def round_trip(values):
    index = write_values("values", values)
    return read_values(json.loads(json.dumps(index)))


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_its_type_shape_and_values(name):
    read = round_trip({"x": ARRAYS[name]})
    np.testing.assert_array_equal(read["x"], ARRAYS[name], strict=True)


def test_an_array_after_an_odd_number_of_bytes_is_aligned():
    read = round_trip({"odd": np.ones(3, "u1"), "wide": np.array([1.5, 2.5])})
    assert read["wide"].flags.aligned
    assert read["wide"].tolist() == [1.5, 2.5]


def test_sequences_maps_and_empty_optionals():
    read = round_trip({"sequence": [np.arange(2), np.arange(3)], "maps": [{7: 0.5, 9: 0.25}], "optional": None})
    assert [item.tolist() for item in read["sequence"]] == [[0, 1], [0, 1, 2]]
    assert read["maps"] == [{7: 0.5, 9: 0.25}]
    assert read["optional"] is None


def test_a_type_that_numpy_lacks_travels_as_its_bits():
    read = round_trip({"x": np.array([1, -2], ml_dtypes.bfloat16)})
    np.testing.assert_array_equal(read["x"], np.array([0x3F80, 0xC000], "u2"), strict=True)
