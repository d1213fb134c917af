"""Any choice of float16 nodes gives a valid model, and ranges are measured in every scope."""

import numpy as np
import onnx
import pytest
from graphs import load
from halves import HARMED, X, around
from hypothesis import given, settings
from hypothesis import strategies as st
from models import numbers, text

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import Rounded

SAMPLE = Sample("", X)
VARIED = text(f"""g (float[N,8] x) => (float[N,8] y, float[N,8] h, float[1,1,4,4] grown)
    <float[8,8] w = {numbers(64, 0, 0.3)}, float[4] scales = {{1, 1, 2, 2}}, float[1,1,2,2] image = {{1, 2, 3, 4}}> {{
    h = MatMul(x, w)
    size = Shape(h)
    ones = ConstantOfShape<value=float[1] {{1}}>(size)
    whole = Cast<to=7>(ones)
    again = Cast<to=1>(whole)
    list = SequenceConstruct(h, again)
    first = Constant<value=int64 {{0}}>()
    item = SequenceAt(list, first)
    trips = Constant<value=int64 {{2}}>()
    y = Loop(trips, "", item) <body = b (int64 i, bool go, float[N,8] state) => (bool on, float[N,8] next) {{
        on = Identity(go)
        turned = MatMul(state, w)
        next = If(go) <then_branch = t () => (float[N,8] a) {{ a = Add(turned, h) }},
                       else_branch = e () => (float[N,8] b) {{ b = Mul(turned, again) }}> }}>
    grown = Resize(image, "", scales) }}""")


def conversion_of(ort, source):
    return Float16Conversion.of_float32(load(ort, source), ort, [SAMPLE], None, blocked=())


@settings(max_examples=15)
@given(data=st.data())
def test_any_mix_is_valid_has_the_interface_and_can_be_widened_again(ort, data):
    conversion = conversion_of(ort, VARIED)
    mixed = conversion.keeping(data.draw(st.sets(st.sampled_from(sorted(conversion.half)))))
    onnx.checker.check_model(mixed.proto, full_check=True)
    original = conversion.wide.proto.graph
    assert (mixed.proto.graph.input, mixed.proto.graph.output) == (original.input, original.output)
    assert conversion.judge.judge(Rounded(ort, mixed), [SAMPLE], 0.005).agreement == "same"

    widened = Float16Conversion.of_float16(mixed, ort, [SAMPLE], None).wide
    onnx.checker.check_model(widened.proto, full_check=True)
    assert conversion.judge.judge(Rounded(ort, widened), [SAMPLE], 0.005).agreement == "same"


def test_nothing_is_rounded_between_float32_nodes_nor_in_a_constant_that_they_share(ort):
    conversion = conversion_of(ort, around("p = Mul(h, million) q = Div(p, million) t = Min(q, million) z = Neg(t)"))
    rounded = Rounded(ort, conversion.keeping(["p", "q"]))
    assert conversion.judge.judge(rounded, [SAMPLE], 0.005).agreement == "same"
    assert conversion.judge.judge(Rounded(ort, conversion.keeping(["p"])), [SAMPLE]).agreement == "different"


def test_ranges_are_those_of_the_float32_run_in_loops_and_branches_too(ort):
    conversion = conversion_of(ort, VARIED)
    w = onnx.numpy_helper.to_array(conversion.network.constants["w"])
    h = X["x"] @ w
    turned = np.abs([h @ w, (h @ w + h) @ w])
    ranges = conversion.ranges
    assert (ranges["turned"].peak, ranges["turned"].least) == pytest.approx((turned.max(), turned.min()), rel=1e-2)
    assert ranges["a"].peak == ranges["next"].peak
    assert "b" not in ranges


def test_a_loop_without_trips_has_no_range(ort):
    ranges = conversion_of(ort, HARMED["in a loop"][0].replace("int64 {2}", "int64 {0}")).ranges
    assert "h" in ranges and "a_square" not in ranges
