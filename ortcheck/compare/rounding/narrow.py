"""Measures whether a provider computes float32 products with fewer bits, as with TF32, float16 or bfloat16."""

import numpy as np
from onnx import numpy_helper, parser

from ortcheck.compare.metrics.difference import worst_output
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_PRODUCTS = """
<ir_version: 7, opset_import: ["": 13]>
products (float[1,64,16,64] x) => (float[1,64,16,64] m, float[1,64,16,64] c) { m = MatMul(x, w) c = Conv(x, k) }
"""
_RANDOM = np.random.default_rng(0)
_SAMPLE = Sample("", {"x": _RANDOM.standard_normal((1, 64, 16, 64), np.float32)})
_WEIGHT = _RANDOM.standard_normal((64, 64), np.float32)
_NARROW = 2e-5  # of the peak; float32 gives 3e-7 here, and eleven bits give 3e-4


def is_narrow(runtime: Runtime, provider: Provider) -> bool:
    """The runtime remembers the two trials, so asking again is free."""
    proto = parser.parse_model(_PRODUCTS)
    for name, value in {"w": _WEIGHT, "k": _WEIGHT.reshape(64, 64, 1, 1)}.items():
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    model = Model(proto, runtime.folder)
    want = runtime.run(model, [_SAMPLE]).outputs(_SAMPLE)
    got = runtime.run(model, [_SAMPLE], SessionOptions(provider=provider)).outputs(_SAMPLE)
    return want is not None and got is not None and worst_output(want, got)[1].size > _NARROW
