"""Generated samples are valid inputs: their divisors, lengths, arguments and tied axes."""

import numpy as np
import pytest
from generated import INTEGERS, generator, runs
from models import numbers, text, write

import ortcheck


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


def test_a_model_with_all_of_these_passes_without_a_warning():
    source = text(f"""g (float[T] x, float[S] gain, int64[S] start, int64[S] end, int64[1] k) => (float[K] y)
        <{INTEGERS}, float[8] table = {numbers(8)}> {{
        length = Shape(x) rows = Slice(table, first, length) placed = Add(x, rows) scaled = Mul(placed, gain)
        span = Sub(end, start) rate = Div(end, span) real = Cast<to=1>(rate) sum = Add(scaled, real)
        y, where = TopK(sum, k) }}""")
    (result,) = ortcheck.check(write(source), tool="none", strict=True).results
    assert (result.verdict, result.findings) == ("pass", [])
