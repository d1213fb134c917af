"""PyTorch modules for tests. Import it only once torch is known to be there."""

import numpy as np
import onnxruntime
import torch
from torch import nn

AXES = {"x": {0: "batch", 1: "length"}}


class Function(nn.Module):
    """`function(x, *parts)` as a module."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def assert_matches(module, path, *inputs):
    """Under plain ONNX Runtime, on inputs that the export never saw."""
    session = onnxruntime.InferenceSession(path)
    for x in inputs:
        (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        with torch.no_grad():
            want = module(x).numpy()
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
