"""Sparse tensors survive the edits of a graph."""

import numpy as np
import pytest
from graphs import branches, hold, load, pruned, run, weights_of
from models import text
from onnx import parser

from ortcheck.graph import cut, sparse, unfold


def test_a_sparse_initializer_of_a_branch_survives_cutting_and_unfolding(ort):
    proto = parser.parse_model(
        text(f"g (float[8] x, bool c) => (float[] y) {{ {branches('a = Add(x, w)', 'b = Neg(x)')} }}")
    )
    hold(proto.graph.node[0].attribute[0].g, pruned("w", weights_of(8)), "initializer")
    model = load(ort, proto)
    assert cut.boundary(model, [0]) == (["c", "x"], ["y"])
    unfolded = unfold.with_branches(model, {"y": True})
    assert run(ort, unfolded, x=np.zeros(8, "f4"), c=np.array(True))["y"].tolist() == weights_of(8).tolist()


@pytest.mark.parametrize("by_coordinates", [False, True])
def test_cropping_a_sparse_tensor_keeps_its_corner(ort, by_coordinates):
    proto = parser.parse_model(text("g (float x) => (float[] y) { y = Add(x, w) }"))
    hold(proto.graph, pruned("w", weights_of(6, 9), by_coordinates=by_coordinates), "initializer")
    sparse.crop(proto.graph.sparse_initializer[0], [6, 4], ort.folder)
    assert run(ort, load(ort, proto), x=np.zeros((), "f4"))["y"].tolist() == weights_of(6, 9)[:, :4].tolist()
