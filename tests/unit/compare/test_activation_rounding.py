"""The limit on a MatMulNBits that may round its input to 8 bits."""

import numpy as np
import onnx
import pytest
from models import integers, numbers, text

from ortcheck.compare.rounding import activations
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample

LAYER = text(
    f"""g (float[4,64] x) => (float[4,8] y) <uint8[8,2,16] w = {integers(256, 0, 255)}, float[16] s = {numbers(16)}>
    {{ y = com.microsoft.MatMulNBits<K=64, N=8, bits=4, block_size=32, accuracy_level=4>(x, w, s) }}""",
    domains=', "com.microsoft": 1',
)


@pytest.mark.parametrize(("factor", "is_explained"), [(1, True), (1.1, False), (0, False), (np.nan, False)])
def test_rounding_explains_the_kernels_result_but_no_wrong_one(ort, factor, is_explained):
    model = Model(onnx.parser.parse_model(LAYER), ort.folder)
    sample = Sample("", {"x": np.random.default_rng(0).standard_normal((4, 64), "f4")})
    sample.values["x"][1] = 0
    got = ort.run(model, [sample]).outputs(sample)["y"] * np.float32(factor)
    assert activations.RoundingLimit(ort, model, [sample]).explains(sample, "y", got) == is_explained
