"""Expanding the calls of local functions."""

import numpy as np
import onnx
from graphs import FUNCTION, LOCAL, load, run
from models import text

from ortcheck.graph import inline


def test_expansion_passes_on_attributes_and_defaults(ort):
    source = f"""g (float[1] x) => (float[1] y) {{ t = local.Outer(x) y = local.Outer<slope=0.25>(t) }}
        {FUNCTION} Outer <slope> (x) => (y) {{ [call] t = local.Inner<alpha: float = @slope>(x) y = Identity(t) }}
        {FUNCTION} Inner <alpha: float = 0.5> (x) => (y) {{ [leak] y = LeakyRelu<alpha: float = @alpha>(x) }}"""
    model = load(ort, text(source, domains=LOCAL))
    expanded = inline.expand(model.proto).proto
    onnx.checker.check_model(expanded)
    assert not expanded.functions
    assert run(ort, model.derive(expanded), x=np.float32([-8]))["y"].tolist() == [-1]
