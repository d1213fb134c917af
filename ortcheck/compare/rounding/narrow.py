"""Detects whether an execution provider computes float32 MatMul and Conv in TF32, float16 or bfloat16."""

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
# The max relative error that separates the two cases. On this model float32 gives 3e-7, and the 11 significant bits of
# TF32 or float16 give 3e-4.
_NARROW = 2e-5


def is_narrow(runtime: Runtime, provider: Provider) -> bool:
    """Return True if the provider computes a float32 MatMul or Conv with reduced precision.

    A small test model runs on the CPU and on the provider. The runtime caches both runs, so calling this again is
    cheap.
    """
    proto = parser.parse_model(_PRODUCTS)
    for name, value in {"w": _WEIGHT, "k": _WEIGHT.reshape(64, 64, 1, 1)}.items():
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    model = Model(proto, runtime.folder)
    want = runtime.run(model, [_SAMPLE]).outputs(_SAMPLE)
    got = runtime.run(model, [_SAMPLE], SessionOptions(provider=provider)).outputs(_SAMPLE)
    return want is not None and got is not None and worst_output(want, got)[1].size > _NARROW
