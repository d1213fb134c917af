"""Against `--expected`, rounding may flip a few labels or pixels, and nothing else may."""

import numpy as np
import pytest
from models import TODAY, text, write

import ortcheck

SCORES = np.random.default_rng(0).standard_normal((1, 2, 64, 64), "f4")
SCORES[0, :, 0, 0] = 1e-7, -1e-7  # a near tie between the classes, and with a threshold of 0
SCORES[0, :, 0, 1] = 1, -1
SCORES[0, 0, 0, 2] = 0.52
ENDS = {
    "argmax": ("int64[1,64,64]", "y = ArgMax<axis=1, keepdims=0>(x)", SCORES.argmax(1)),
    "argmin": (
        "uint8[1,1,64,64]",
        "k = ArgMin<axis=1>(x) y = Cast<to=2>(k)",
        SCORES.argmin(1, keepdims=True).astype("u1"),
    ),
    "threshold": ("bool[1,2,64,64]", "y = Greater(x, zero)", SCORES > 0),
    "float mask": ("float[1,2,64,64]", "k = Less(x, zero) y = Cast<to=1>(k)", (SCORES < 0).astype("f4")),
}


def verdict(runtime, output, nodes, expected):
    model = write(
        text(f"g (float[1,2,64,64] x) => ({output} y) <float zero = {{0}}, float gain = {{20}}> {{ {nodes} }}")
    )
    report = ortcheck.check(model, inputs={"x": SCORES}, expected={"y": expected}, python=runtime(TODAY), tool="none")
    return report.results[0].verdict


@pytest.mark.parametrize(("position", "want"), [(0, "pass"), (1, "broken")], ids=["near tie", "clear decision"])
@pytest.mark.parametrize("end", ENDS)
def test_one_changed_label_passes_only_at_a_near_tie(runtime, end, position, want):
    output, nodes, labels = ENDS[end]
    expected = labels.copy()
    expected.flat[position] = not labels.flat[position]
    assert verdict(runtime, output, nodes, expected) == want


@pytest.mark.parametrize(
    ("position", "pixel", "want"),
    [(1, 19, "pass"), (1, 21, "broken"), (2, 11, "broken")],
    ids=["tie", "beyond", "clear"],
)
def test_a_pixel_may_be_off_by_one_only_where_it_could_round_either_way(runtime, position, pixel, want):
    expected = (np.abs(SCORES) * np.float32(20)).astype("u1")
    expected.flat[position] = pixel
    assert verdict(runtime, "uint8[1,2,64,64]", "a = Abs(x) m = Mul(a, gain) y = Cast<to=2>(m)", expected) == want


def test_a_huge_score_does_not_make_other_decisions_near_ties(runtime):
    expected = SCORES > 0
    expected.flat[1] = False
    nodes = "r = Reciprocal(x) y = Greater(r, zero)"  # the scores next to zero become ten million
    assert verdict(runtime, "bool[1,2,64,64]", nodes, expected) == "broken"


def test_a_tie_between_whole_numbers_is_no_matter_of_rounding(runtime):
    whole = np.round(SCORES * np.float32(20))
    expected = whole > 20
    expected.flat[1] = True  # exactly 20
    assert (
        verdict(runtime, "bool[1,2,64,64]", "m = Mul(x, gain) r = Round(m) y = Greater(r, gain)", expected) == "broken"
    )
