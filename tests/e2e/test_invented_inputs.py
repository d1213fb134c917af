"""Invented samples are valid inputs: their divisors, lengths, arguments and tied axes."""

import numpy as np
import pytest
from models import attention, numbers, text, write

import ortcheck
from ortcheck.config.settings import Settings, interpret
from ortcheck.graph.load import load
from ortcheck.inputs.forecast import Forecast
from ortcheck.inputs.generate import Generator

INTEGERS = "int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64[1] first = {0}, int64[1] second = {1}"


def generator(ort, source, opset=18, **options):
    return Generator(load(write(text(source, opset)), ort.folder), ort, Settings(**interpret(options)))


def runs(ort, source, **options):
    """The inputs and outputs of the ordinary samples, all of which must run, at every size of the survey too."""
    inventor = generator(ort, source, **options)
    drawn = inventor.draw()
    assert drawn.failure is None
    assert [failure.summary for sample, failure in drawn.rejected.items() if sample.origin != "edge"] == []
    assert failing_sizes(inventor) == {}
    found = [{**sample.values, **outputs} for sample, outputs in drawn.accepted.items() if sample.origin != "edge"]
    assert len(found) == 12
    return found


def failing_sizes(inventor):
    """What the warning about sizes would list."""
    survey = inventor.survey()
    found = {axis: [n for n, s in by_size.items() if s in survey.rejected] for axis, by_size in survey.sizes.items()}
    return {axis: sizes for axis, sizes in found.items() if sizes}


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("int8[300] a", "d = Cast<to=7>(a)"),
        ("int64[300] a, int64[300] b", "d = Sub(a, b)"),
        ("int64[300] a, int64[300] b", "gap = Sub(a, b) d = Max(gap, zero)"),
        ("int64[300] a, int64[300] b", "d = Div(a, b)"),
        ("int64[300] a", "d = Mod(a, three)"),
        ("int64 a", "d = Sub(a, one)"),
        ("int64[300,2] a", "low = Gather<axis=1>(a, zero) high = Gather<axis=1>(a, one) d = Sub(high, low)"),
        ("float[300] a", "d = Cast<to=7>(a)"),
        ("bool[300,2] a", "n = Cast<to=7>(a) d = ReduceSum<keepdims=0>(n, second)"),
    ],
    ids=["bytes", "difference", "clipped", "quotient", "remainder", "count", "columns", "floats", "flags"],
)
def test_no_integer_divisor_is_zero(ort, operator, inputs, body):
    source = f"""g (int64[300] total, {inputs}) => (int64[300] y, int64[] d) <{INTEGERS}>
        {{ {body} y = {operator}(total, d) }}"""
    assert all(run["d"].all() for run in runs(ort, source))
    assert all(outputs["d"].all() for outputs in generator(ort, source).draw().accepted.values())


def test_a_divisor_that_is_always_zero_is_named_as_the_reason():
    source = text("g (int64[4] a) => (int64[4] y) { d = Sub(a, a) y = Mod(a, d) }")
    (result,) = ortcheck.check(write(source), tool="none").results
    assert result.verdict == "unchecked"
    assert "an integer divisor of 0" in result.reason


LOOKUPS = {
    "gather": "places = Range(zero, length, one) rows = Gather(table, places)",
    "offset": "end = Add(length, three) places = Range(three, end, one) rows = Gather(table, places)",
    "slice": "rows = Slice(table, first, lengths)",
    "expand": """cut = Slice(buffer, first, lengths) target = Shape<end=2>(h) places = Expand(cut, target)
        rows = Gather(table, places)""",
}


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lengths_stay_inside_a_table_of_positions(ort, lookup, stride):
    source = f"""g (float[B,2,T] x) => (float[B,F,2] y)
        <{INTEGERS}, float[9,2] table = {numbers(18)}, int64[9] buffer = {{0,1,2,3,4,5,6,7,8}}> {{
        pooled = MaxPool<kernel_shape=[{stride}], strides=[{stride}]>(x) h = Transpose<perm=[0,2,1]>(pooled)
        lengths = Shape<start=1, end=2>(h) length = Squeeze(lengths) {LOOKUPS[lookup]} y = Add(h, rows) }}"""
    lengths = {run["y"].shape[1] for run in runs(ort, source.replace(" x)", " audio)").replace("(x)", "(audio)"))}
    assert len(lengths) > 1
    assert max(lengths) <= (6 if lookup == "offset" else 9)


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


def test_an_axis_on_one_side_of_a_reshape_alone_is_still_reported(ort):
    source = """g (float[B,C,T] x) => (float[] y) <int64[2] outer = {0,2}>
        { shape = Shape(x) target = Gather(shape, outer) y = Reshape(x, target) }"""
    inventor = generator(ort, source)
    inventor.draw()
    assert failing_sizes(inventor) == {"C": [2, 3]}


ARGUMENTS = {
    "reshape": ("int64[3] p", "h = Reshape(x, p) y = MatMul(h, w)", lambda r: r["y"].size == r["x"].size // 3),
    "reshape, any rank": ("int64[R] p", "y = Reshape(x, p)", lambda r: r["y"].size == r["x"].size),
    "reshape, in parts": (
        "int32[1] p, int32 q",
        """v = Unsqueeze(q, first) parts = Concat<axis=0>(p, v) wide = Cast<to=7>(parts)
            target = Concat<axis=0>(second, wide) y = Reshape(x, target)""",
        lambda r: r["y"].shape[0] == 1 and r["y"].size == r["x"].size,
    ),
    "expand": ("int64[4] p", "y = Expand(x, p)", lambda r: r["y"].shape == tuple(r["p"]) and r["p"][0] > 1),
    "constant": (
        "int64[3] p",
        "h = ConstantOfShape(p) y = Concat<axis=0>(h, x)",
        lambda r: tuple(r["p"][1:]) == r["x"].shape[1:],
    ),
    "sizes": ("int64[3] p", 'y = Resize<mode="linear">(x, , , p)', lambda r: r["y"].shape == tuple(r["p"])),
    "tile": ("int64[3] p", "y = Tile(x, p)", lambda r: r["p"].min() >= 1),
    "pad": ("int64[6] p", 'y = Pad<mode="reflect">(x, p)', lambda r: (r["p"] < np.tile(r["x"].shape, 2)).all()),
    "pad, axes": ("int64[4] p, int64[2] q", "y = Pad(x, p, , q)", lambda r: len(set(r["q"] % 3)) == 2),
    "squeeze": ("int64[1] p", "h = Unsqueeze(x, second) y = Squeeze(h, p)", lambda r: r["y"].ndim == 3),
    "unsqueeze": ("int64[2] p", "y = Unsqueeze(x, p)", lambda r: len(set(r["p"] % 5)) == 2),
    "reduce": ("int64[2] p", "y = ReduceMax(x, p)", lambda r: len(set(r["p"] % 3)) == 2),
    "cumsum": ("int32 p", "y = CumSum(x, p)", lambda r: np.allclose(r["y"], r["x"].cumsum(r["p"]), atol=1e-4)),
    "slice": (
        "int64[2] p, int64[2] q, int64[2] axes, int64[2] steps",
        "y = Slice(x, p, q, axes, steps)",
        lambda r: r["y"].size and r["steps"].all() and len(set(r["axes"] % 3)) == 2,
    ),
    "split": ("int64[3] p", "y, u, v = Split<axis=2>(x, p)", lambda r: r["p"].sum() == 6 and r["p"].min() > 0),
    "topk": ("int64[1] p", "y, i = TopK<axis=1>(x, p)", lambda r: 1 <= r["p"][0] <= r["x"].shape[1]),
    "topk, computed": (
        "int64[1] p",
        "k = Mul(p, three) y, i = TopK(x, k)",
        lambda r: r["y"].shape[2] in (3, 6),
    ),
    "col2im": ("int64[2] p, int64[2] q", "y = Col2Im(x, p, q)", lambda r: np.prod(r["p"] - r["q"] + 1) == 6),
    "range": ("float p, float q, float step", "y = Range(p, q, step)", lambda r: r["y"].size > 0),
    "onehot": ("int64[4] p, float depth, float[2] q", "y = OneHot(p, depth, q)", lambda r: r["depth"] >= 10),
    "gathernd": ("int64[5,2] p", "y = GatherND(x, p)", lambda r: (r["p"] < r["x"].shape[:2]).all()),
    "scatternd": (
        "int64[4,3] p, float[4] q",
        "y = ScatterND(x, p, q)",
        lambda r: np.array_equal(r["y"][tuple(r["p"].T)], r["q"]),
    ),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_an_input_that_carries_an_argument_gets_a_valid_one(ort, kind):
    inputs, body, holds = ARGUMENTS[kind]
    source = f"g (float[B,T,6] x, {inputs}) => (float[] y) <{INTEGERS}, float[3,1] w = {numbers(3)}> {{ {body} }}"
    assert all(holds(run) for run in runs(ort, source))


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


def test_an_ordinary_model_takes_one_trial_and_no_forecast(ort, monkeypatch):
    trials, run = [], ort.run
    monkeypatch.setattr(ort, "run", lambda *arguments: trials.append(arguments) or run(*arguments))
    monkeypatch.delattr(Forecast, "steps")
    Generator(load(write(attention()), ort.folder), ort, Settings()).draw()
    assert len(trials) == 1


def test_a_model_with_all_of_these_passes_without_a_warning():
    source = text(f"""g (float[T] x, float[S] gain, int64[S] start, int64[S] end, int64[1] k) => (float[K] y)
        <{INTEGERS}, float[8] table = {numbers(8)}> {{
        length = Shape(x) rows = Slice(table, first, length) placed = Add(x, rows) scaled = Mul(placed, gain)
        span = Sub(end, start) rate = Div(end, span) real = Cast<to=1>(rate) sum = Add(scaled, real)
        y, where = TopK(sum, k) }}""")
    (result,) = ortcheck.check(write(source), tool="none", strict=True).results
    assert (result.verdict, result.findings) == ("pass", [])
