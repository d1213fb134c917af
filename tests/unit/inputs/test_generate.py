"""Generated samples keep to the sizes, arguments and divisors that the graph allows."""

import numpy as np
import pytest
from generated import INTEGERS, failing_sizes, generator, runs
from models import attention, numbers, write

from ortcheck.config.settings import Settings
from ortcheck.graph.load import load
from ortcheck.inputs.forecast import ShapePropagation
from ortcheck.inputs.generated.generator import Generator


def test_both_axes_of_an_image_shrink_to_fit_a_table_of_patches(ort):
    source = f"""g (float[1,1,H,W] x) => (float[N] y)
        <{INTEGERS}, float[6] table = {numbers(6)}, int64[1] flat = {{-1}}> {{
        patches = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x) h = Reshape(patches, flat)
        length = Shape(h) rows = Slice(table, first, length) y = Add(h, rows) }}"""
    drawn = generator(ort, source).draw()
    assert {sample.origin for sample in drawn.rejected} <= {"edge"}
    assert max(outputs["y"].size for outputs in drawn.accepted.values()) == 6


def test_positions_counted_from_a_mask_stay_inside_their_table(ort):
    source = f"""g (int64[B,T] mask) => (float[B,T] y) <{INTEGERS}, float[7] table = {numbers(7)}>
        {{ places = CumSum(mask, one) y = Gather(table, places) }}"""
    assert max(run["mask"].shape[1] for run in runs(ort, source)) == 6


@pytest.mark.parametrize(
    ("inputs", "body", "ties"),
    [
        ("float[B,T,3] a, float[B,S,1] b", "y = Mul(a, b)", [("a1", "b1")]),
        ("float[B,T,3] a, float[N,S,2] b", "y = Concat<axis=2>(a, b)", [("a0", "b0"), ("a1", "b1")]),
        ("float[M,K] a, float[L,N] b", "y = MatMul(a, b)", [("a1", "b0")]),
        ("float[M,K] a, float[N,L] b", "y = Gemm<transB=1>(a, b)", [("a1", "b1")]),
        ("float[B,T,U] a, float[B,V,S] b", 'y = Einsum<equation="btu,but->b">(a, b)', [("a1", "b2"), ("a2", "b1")]),
        ("float[B,H,W] a", "t = Transpose<perm=[0,2,1]>(a) y = Concat<axis=0>(a, t)", [("a1", "a2")]),
        (
            "float[2,P] a, float[2,Q] b, float[2,R] c, float[2,S] d",
            "u = Concat<axis=0>(a, b) v = Concat<axis=0>(c, d) y = Concat<axis=0>(v, u)",
            [("a1", "b1"), ("b1", "c1"), ("c1", "d1")],
        ),
    ],
    ids=["broadcast", "concat", "matmul", "gemm", "crossed", "square", "chain"],
)
def test_axes_that_must_be_equal_are_and_still_vary(ort, inputs, body, ties):
    found = runs(ort, f"g ({inputs}) => (float[] y) {{ {body} }}")
    for one, other in ties:
        sizes = {tuple(run[name].shape[int(axis)] for name, axis in (one, other)) for run in found}
        assert all(left == right for left, right in sizes)
        assert len(sizes) >= 3


def test_two_groups_of_tied_axes_keep_different_sizes(ort):
    source = """g (float[B,T,U] a, float[B,V,S] b) => (float[] y)
        { t = Transpose<perm=[0,2,1]>(b) y = Add(a, t) }"""
    assert runs(ort, source)[0]["y"].shape == (2, 5, 7)


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("h = Concat<axis=2>(a, b)", lambda run: run["a"].shape[2] + run["b"].shape[2]),
        ("h = MaxPool<kernel_shape=[4], strides=[4]>(a)", lambda run: run["a"].shape[2] // 4),
    ],
    ids=["sum", "stride"],
)
def test_an_axis_follows_the_length_that_is_computed_from_others(ort, body, length):
    source = f"g (float[1,1,P] a, float[1,1,Q] b, float[1,1,R] c) => (float[] y) {{ {body} y = Concat<axis=1>(h, c) }}"
    assert all(run["c"].shape[2] == length(run) for run in runs(ort, source))


def test_an_axis_follows_the_one_that_the_user_sized(ort):
    found = runs(ort, "g (float[2,T] a, float[2,S] b) => (float[] y) { y = Add(a, b) }", dim={"S": [7]})
    assert {run["a"].shape for run in found} == {(2, 7)}


def test_a_size_that_was_frozen_into_a_constant_is_still_reported_beside_a_tie(ort):
    inventor = generator(
        ort,
        f"""g (float[T,C] a, float[S,C] b) => (float[] y) <float[8] frozen = {numbers(8)}>
        {{ both = Add(a, b) y = Add(both, frozen) }}""",
    )
    inventor.draw()
    assert failing_sizes(inventor) == {"C": [16, 9, 2, 3]}


def test_a_size_that_was_frozen_into_a_part_of_a_target_is_found(ort):
    source = """g (float[B,T] x) => (float[] y) <int64[1] frozen = {37}>
        { batch = Shape<end=1>(x) target = Concat<axis=0>(batch, frozen) y = Reshape(x, target) }"""
    accepted = generator(ort, source).draw().accepted
    assert {outputs["y"].shape[1] for outputs in accepted.values()} == {37}


def test_an_axis_on_one_side_of_a_reshape_alone_is_still_reported(ort):
    source = """g (float[B,C,T] x) => (float[] y) <int64[2] outer = {0,2}>
        { shape = Shape(x) target = Gather(shape, outer) y = Reshape(x, target) }"""
    inventor = generator(ort, source)
    inventor.draw()
    assert failing_sizes(inventor) == {"C": [2, 3]}


def test_a_target_fits_the_weights_after_it(ort):
    source = f"""g (float[1,35,6] x, int64[4] p) => (float[1,1,H,W] y) <float[1,6,3,3] w = {numbers(54)}>
        {{ h = Reshape(x, p) y = Conv(h, w) }}"""
    assert {run["y"].shape for run in runs(ort, source)} <= {(1, 1, 3, 5), (1, 1, 5, 3)}


def test_arguments_give_the_shapes_that_the_file_declares(ort):
    source = """g (float[20,10,5] x, int64[2] starts, int64[2] ends, int64[2] axes) => (float[3,10,2] y)
        { y = Slice(x, starts, ends, axes) }"""
    assert {run["y"].shape for run in runs(ort, source)} == {(3, 10, 2)}


def test_a_sample_that_onnx_forbids_is_never_used(ort):
    """Three rows cannot go to different places of a shorter input, though ONNX Runtime would take them."""
    source = "g (float[N] x, int64[3,1] p, float[3] q) => (float[N] y) { y = ScatterND(x, p, q) }"
    inventor = generator(ort, source)
    samples = [*inventor.draw().accepted, *inventor.unseen(1)]
    assert {len(np.unique(sample.values["p"])) for sample in samples} == {3}
    assert failing_sizes(inventor) == {}


def test_a_malformed_node_beside_an_argument_is_left_for_the_runtime_to_refuse(ort):
    source = "g (float[4] x, int64[2] p, bool c) => (float[] y) { h = If(c) y = Reshape(h, p) }"
    assert generator(ort, source).draw().failure.kind == "load-error"


def test_the_log_gives_each_role_and_why_a_sample_was_rejected(ort, caplog):
    source = f"""g (int64[N] t) => (float[N] y) <float[5] table = {numbers(5)}>
        {{ h = Gather(table, t) y = Add(h, table) }}"""
    with caplog.at_level("DEBUG", "ortcheck"):
        generator(ort, source).draw()
    assert "the role of input t: ids below 5" in caplog.messages
    assert "accepted sample 1: t [5]" in caplog.messages
    assert any(line.startswith("rejected sample 2: t [8]: ") and "Add" in line for line in caplog.messages)


def test_an_ordinary_model_takes_one_trial_and_no_forecast(ort, monkeypatch):
    trials, run = [], ort.run
    monkeypatch.setattr(ort, "run", lambda *arguments: trials.append(arguments) or run(*arguments))
    monkeypatch.delattr(ShapePropagation, "steps")
    Generator(load(write(attention()), ort.folder), ort, Settings()).draw()
    assert len(trials) == 1
