"""What `ortcheck.check` refuses before any model runs."""

import numpy as np
import onnx
import pytest
from models import HEALTHY, write

import ortcheck


def test_loaded_models_and_arrays_are_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"onnx\.save"):
        ortcheck.check(onnx.parser.parse_model(HEALTHY))
    with pytest.raises(ValueError, match=r"numpy\.savez"):
        ortcheck.check(write(HEALTHY), inputs={"x": np.zeros((100, 4), "f4")})
