"""Each rewrite preserves values."""

import numpy as np
import pytest
from graphs import RULES, load
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from models import text

from ortcheck.repair.edits import Rewrite, edited
from ortcheck.rules import Evidence
from ortcheck.runtime.trial import Failure, Sample

some = settings(max_examples=8)


def floats(shape):
    return arrays("f4", shape, elements=st.floats(-8, 8, width=32))


def run(ort, model, **values):
    return Evidence(ort, ()).run(model, values)["y"]


def rewritten(name, model, evidence):
    sites = list(RULES[name].pattern(model, evidence))
    assert sites
    return edited(model, [Rewrite(RULES[name], site) for site in sites])


@some
@given(st.integers(1, 4).flatmap(lambda batch: floats((batch, 3, 4))))
def test_swapping_the_bias_preserves_values(ort, x):
    model = load(ort, RULES["bias_gelu_operand_order"].example)
    after = rewritten("bias_gelu_operand_order", model, Evidence(ort, ()))
    assert after.proto != model.proto
    np.testing.assert_array_equal(run(ort, after, x=x), run(ort, model, x=x))


@some
@given(st.integers(2, 5).flatmap(lambda batch: floats((5, batch, 4))))
def test_relaxing_annotations_preserves_values(ort, x):
    model = load(ort, RULES["stale_shape_annotations"].example)
    after = rewritten("stale_shape_annotations", model, Evidence(ort, [Sample("", {"x": x})]))
    assert [dim.dim_value for dim in after.proto.graph.value_info[-1].type.tensor_type.shape.dim] == [5, 0, 4]
    np.testing.assert_array_equal(run(ort, after, x=x), run(ort, model, x=x))


@some
@given(st.integers(3, 8), floats((2, 4)))
def test_products_give_the_power_and_leave_no_constant_over(ort, exponent, x):
    source = f"g (float[2,4] x) => (float[2] y) <float n = {{{exponent}}}>"
    model = load(ort, text(source + "{ p = Pow(x, n) y = ReduceMean<axes=[1], keepdims=0>(p) }"))
    after = rewritten("layer_norm_exponent", model, Evidence(ort, ()))
    assert (after.operators, len(after.proto.graph.initializer)) == ({"Mul", "ReduceMean"}, 0)
    powers = x.astype("f8") ** exponent
    np.testing.assert_allclose(run(ort, after, x=x), powers.mean(1), atol=1e-6 * np.abs(powers).max() + 1e-30)


@pytest.mark.parametrize(
    ("inputs", "exponent"),
    [("", "float n = {2}"), ("", "float n = {3.5}"), ("", "float[1,1,1] n = {4}"), (", float n", "float n = {4}")],
)
def test_a_square_a_fraction_a_higher_rank_and_an_input_stay_powers(ort, inputs, exponent):
    model = load(
        ort, text(f"g (float[2,4] x{inputs}) => (float[] y) <{exponent}> {{ p = Pow(x, n) y = ReduceMean(p) }}")
    )
    assert not list(RULES["layer_norm_exponent"].pattern(model, Evidence(ort, ())))


def test_true_annotations_are_not_stale(ort):
    model = load(ort, RULES["stale_shape_annotations"].example)
    evidence = Evidence(ort, [Sample("", {"x": np.ones((5, 1, 4), "f4")})])
    assert not list(RULES["stale_shape_annotations"].pattern(model, evidence))


@some
@given(floats(5), floats(2))
def test_casting_indices_gives_the_scatter_that_was_meant(ort, x, updates):
    after = rewritten(
        "scatter_nd_int32_indices", load(ort, RULES["scatter_nd_int32_indices"].example), Evidence(ort, ())
    )
    want = x.copy()
    want[[3, 0]] = updates
    np.testing.assert_array_equal(run(ort, after, x=x, updates=updates), want)


@some
@given(st.integers(1, 3), st.integers(4, 6), st.sampled_from([(1, 3, 2, 2), (3, 4), (1, 12), (1, -1)]), st.data())
def test_a_repaired_reshape_keeps_the_frozen_size_and_takes_others(ort, frozen, other, shape, data):
    target = [shape[0] * frozen, *shape[1:]]
    assume(shape[0] == 1 or frozen > 1)
    last = target[-1] if target[-1] > 0 else 12
    model = load(
        ort,
        text(f"""g (float[N,3,4] x) => (float[] y)
        <int64[{len(target)}] target = {{{str(target)[1:-1]}}}, float[{last}] zeros = {{{", ".join("0" * last)}}}>
        {{ r = Reshape(x, target) y = Add(r, zeros) }}"""),
    )
    works, fails = (Sample("", {"x": data.draw(floats((size, 3, 4)))}) for size in (frozen, other))
    after = rewritten("frozen_reshape", model, Evidence(ort, [works], {fails: Failure("run-error", "")}))
    np.testing.assert_array_equal(run(ort, after, **works.values), run(ort, model, **works.values))
    np.testing.assert_array_equal(
        run(ort, after, **fails.values), fails.values["x"].reshape(shape[0] * other, *shape[1:])
    )
