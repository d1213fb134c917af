"""Noise in one place excuses nothing in another, and a tie that falls the other way is no fault."""

import numpy as np
import pytest
from models import LOSSY, LOSSY_CONSTANTS, NORM_CONSTANTS, TODAY, check_text, norm, numbers, text

X = np.random.default_rng(0).standard_normal((64, 32), "f4")
SMALL_X = X[:8, :8]
SOBEL = "float[1,1,3,3] sobel = {1,0,-1, 2,0,-2, 1,0,-1}"


@pytest.mark.parametrize("noisy", [np.full((4, 8), 0.7), 1e5 + X[8:12, :8]], ids=["padding", "far from zero"])
@pytest.mark.parametrize(("exponent", "verdict"), [("two", "pass"), ("four", "fault")])
def test_noisy_rows_do_not_excuse_the_others(runtime, noisy, exponent, verdict):
    source = text(f"""g (float[8,8] x) => (float[8,8] y) <{NORM_CONSTANTS}, float tiny = {{1e-12}}>
        {{ a = Abs(x) {norm("a", "y", exponent, "tiny")} }}""")
    x = np.vstack([SMALL_X[:4], noisy]).astype("f4")
    assert check_text(source, runtime(TODAY), {"x": x}).verdict == verdict


def test_one_column_of_ties_does_not_excuse_a_lost_sign_of_zero(runtime):
    source = text(f"""g (float[8,8] x) => (float[8,8] y) <{NORM_CONSTANTS}, float zero = {{0}},
        float[8] faint = {{1e-7,1,1,1,1,1,1,1}}, float[8] none = {{0,0,0,0,0,0,0,0}}> {{
        {norm("x", "h").replace("gain", "faint").replace("shift", "none")}
        above = Greater(h, zero) step = Cast<to=1>(above)
        r = Relu(x) n = Neg(r) s = Add(n, zero) t = Mul(s, ten) i = Reciprocal(t) a = Atan(i) y = Add(a, step) }}""")
    assert check_text(source, runtime(TODAY), {"x": SMALL_X}).verdict == "fault"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_ranking_of_saturated_scores_may_break_its_ties_either_way(runtime, seed):
    source = text(f"""g (float[N,8] x) => (int64[N,5] y)
        <{NORM_CONSTANTS}, float[8,80] w = {numbers(640, 3, 4)}, int64[1] k = {{5}}>
        {{ {norm("x", "h")} m = MatMul(h, w) s = Sigmoid(m) top, y = TopK(s, k) }}""")
    assert check_text(source, runtime(TODAY), seed=seed).verdict == "pass"


@pytest.mark.parametrize("pixels", [np.full((16, 16), 201), 3000 + (X[:16, :16] > 0)], ids=["flat", "nearly flat"])
def test_whole_numbers_that_cancel_exactly_need_not_once_a_scale_is_folded_in(runtime, pixels):
    source = text(f"""g (uint16[1,1,16,16] x) => (float[1,1,14,14] y) <{SOBEL}, float scale = {{0.001}}>
        {{ c = Cast<to=1>(x) edges = Conv(c, sobel) y = Mul(edges, scale) }}""")
    assert check_text(source, runtime(TODAY), {"x": pixels.astype("u2")[None, None]}).verdict == "pass"


@pytest.mark.parametrize(
    "body",
    [
        f"u = Relu(early) {norm('u', 'h')} t = Tanh(x) sum = Add(h, t) y = Greater(sum, two)",
        f"""y = If(yes) <
            then_branch = a () => (bool[N,8] p) {{ u = Log(early) {norm("u", "h")} p = Greater(h, two) }},
            else_branch = b () => (bool[N,8] q) {{ q = Greater(x, two) }}>""",
    ],
    ids=["zeros beside a residual", "NaN inside a branch"],
)
def test_a_rewrite_that_no_sample_reaches_is_untested_though_the_outputs_vary(runtime, body):
    source = text(f"""g (float[N,8] x) => (bool[N,8] y) <{NORM_CONSTANTS}, float epoch = {{1e6}}>
        {{ early = Sub(x, epoch) top = ReduceMax<keepdims=0>(x) yes = Less(top, epoch) {body} }}""")
    result = check_text(source, runtime(TODAY))
    assert (result.verdict, "never tested" in result.reason) == ("unchecked", True)


def test_one_dead_layer_among_living_ones_is_no_reason_for_doubt(runtime):
    source = text(f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}, float far = {{1e6}}> {{
        {norm("x", "a")} below = Sub(a, far) dead = Relu(below) {norm("dead", "b")}
        t = Tanh(b) sum = Mul(a, t) {norm("sum", "y")} }}""")
    assert check_text(source, runtime(TODAY)).verdict == "pass"


@pytest.mark.parametrize(
    ("element", "ending"),
    [("uint8", "s = Add(i, first) y = Cast<to=2>(s)"), ("float", "s = Add(i, first) y = Cast<to=1>(s)")],
)
def test_class_ids_in_another_type_are_still_labels_to_a_trade_off(runtime, element, ending):
    source = text(f"""g (float[N,32] x) => ({element}[N,1] y) <{LOSSY_CONSTANTS}, int64 first = {{200}}>
        {{ {LOSSY} i = ArgMax<axis=1>(m) {ending} }}""")
    assert check_text(source, runtime(TODAY), {"x": X}).verdict == "pass"
    spoilt = X.copy()
    spoilt[:, 0] = 1e4  # the rest of each row is rounded to zero
    assert check_text(source, runtime(TODAY), {"x": spoilt}).verdict == "fault"


def test_float16_in_a_branch_that_a_loop_never_takes_does_not_loosen_it(runtime):
    """This release fuses the norm with its default epsilon, which is off by a few parts in ten thousand."""
    faint = f"small = Mul(s, tenth) {norm('small', 'h')}".replace("Add(h_var, eps)", "Add(tiny, h_var)")
    source = text(f"""g (float[8,8] x, bool yes) => (float[8,8] y)
        <{NORM_CONSTANTS}, float tenth = {{0.1}}, float tiny = {{1e-12}}, int64 trips = {{2}}, bool on = {{1}}> {{
        y = Loop(trips, on, x) <body = step (int64 i, bool c, float[8,8] s) => (bool c2, float[8,8] s2) {{
            c2 = Identity(c)
            s2 = If(yes) <then_branch = a () => (float[8,8] h) {{ {faint} }},
                else_branch = b () => (float[8,8] e) {{ n = Cast<to=10>(s) e = Cast<to=1>(n) }}> }}> }}""")
    inputs = {"x": SMALL_X, "yes": np.array(True)}
    assert check_text(source, runtime("1.27.0"), inputs).verdict == "fault"
    assert check_text(source, runtime(TODAY), inputs).verdict == "pass"
