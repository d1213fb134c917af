"""What `ortcheck.check` refuses before any model runs."""

import numpy as np
import onnx
import pytest
from models import HEALTHY, write

import ortcheck


def test_what_is_neither_a_model_nor_arrays_is_refused():
    with pytest.raises(TypeError, match="ModelProto"):
        ortcheck.check(onnx.parser.parse_model(HEALTHY).graph)
    with pytest.raises(ValueError, match="both as paths and as arrays"):
        ortcheck.check(write(HEALTHY), inputs=[{"x": np.zeros((100, 4), "f4")}, "more.npz"])
