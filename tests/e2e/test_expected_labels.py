"""Against `--expected`, rounding may flip a few labels or pixels, and nothing else may."""

import numpy as np
import pytest
from models import TODAY, text, write

import ortcheck

SCORES = np.random.default_rng(0).standard_normal((1, 2, 64, 64), "f4")
SCORES[0, :, 0, 0] = 1e-7, -1e-7  # a near tie between the classes, and with a threshold of 0
SCORES[0, :, 0, 1] = 1, -1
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


@pytest.mark.parametrize(("count", "step", "want"), [(2, 1, "pass"), (2, 2, "broken"), (500, 1, "broken")])
def test_only_a_few_pixels_may_be_off_by_one(runtime, count, step, want):
    expected = (np.abs(SCORES) * np.float32(20)).astype("u1")
    expected.flat[:count] += step
    assert verdict(runtime, "uint8[1,2,64,64]", "a = Abs(x) m = Mul(a, gain) y = Cast<to=2>(m)", expected) == want
