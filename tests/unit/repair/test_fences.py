"""A fence changes no value, and says where it stands."""

import numpy as np
import onnx
import pytest
from graphs import branches, load
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from models import text
from onnx import checker, helper

from ortcheck.graph import tags, walk
from ortcheck.repair.edits import edited
from ortcheck.repair.fences import Fence, FenceKind
from ortcheck.rules import Evidence

some = settings(max_examples=6)


def run(ort, model, **values):
    return Evidence(ort, ()).run(model, values)["y"]


@pytest.mark.parametrize("kind", FenceKind)
@pytest.mark.parametrize("opset", [11, 17])
@some
@given(x=arrays("f4", array_shapes(min_dims=0, max_dims=3, min_side=0)), is_output=st.booleans())
def test_a_fence_preserves_every_bit(ort, kind, opset, x, is_output):
    dims = f"[{','.join('?' * x.ndim)}]" if x.ndim else ""
    model = load(ort, text(f"g (float{dims} x) => (float{dims} y) {{ y = Identity(x) }}", opset))
    fenced = edited(model, [Fence(0, 0, kind, is_output)])
    checker.check_model(fenced.proto)
    assert len(fenced.proto.graph.node) > 2
    y = run(ort, fenced, x=x)
    assert (y.shape, y.tobytes()) == (x.shape, x.tobytes())


def test_a_fence_is_annotated_with_the_type_in_its_own_branch(ort):
    choice = branches("h = Relu(x) [fenced] a = Neg(h)", "h = Shape(x) b = Cast<to=1>(h)")
    model = load(ort, text(f"g (float[3] x, bool c) => (float[] y) {{ {choice} }}"))
    tag = next(tags.of(node) for node in walk.all_nodes(model.proto) if node.name == "fenced")
    after = edited(model, [Fence(tag, 0, FenceKind.RESHAPE)], [model])
    (annotation,) = walk.attribute(after.proto.graph.node[0], "then_branch").value_info
    assert annotation.type == helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [3])
    assert run(ort, after, x=np.float32([1, -2, 3]), c=np.array(True)).tolist() == [-1, 0, -3]


def test_a_fence_is_described_by_its_kind_and_its_place(ort):
    model = load(ort, text("g (float[2] x) => (float[2] y) { [flip] y = Neg(x) }"))
    assert Fence(0, 0, FenceKind.RESHAPE).describe(model) == "inserted a no-op before flip (Reshape on input 0)"
    described = {Fence(0, 0, kind, is_output=True).describe(model) for kind in FenceKind}
    assert len(described) == len(FenceKind)
    assert all("no-op after flip" in words and words.endswith("on output 0)") for words in described)
