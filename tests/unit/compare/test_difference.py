import numpy as np
import pytest

from ortcheck.compare.metrics.difference import close, difference_of

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("huge", [[1e6], [-1e9] * 500, [1e2, 1e3, 1e4, 1e5, 1e6], [3e38]])
def test_huge_values_do_not_inflate_the_scale_of_the_others(huge):
    want = np.array([*np.linspace(-2, 2, 20), *huge], "f4")
    got = want.copy()
    got[3] += 0.5
    assert 0.249 < difference_of(want, got).peak <= 0.5


@pytest.mark.parametrize("size", [10, 100, 10_000])
def test_large_values_that_cross_zero_share_one_scale(size):
    """Their rounding errors are as large near zero as at the peak."""
    for _ in range(200):
        want = 3000 * RANDOM.standard_normal(size)
        assert difference_of(want, want + 0.01).peak == pytest.approx(0.01 / np.abs(want).max())


@pytest.mark.parametrize(
    ("dtype", "atol", "rtol", "is_close"),
    [
        ("int64", 0, 0.1, False),
        ("int64", 1, 0, False),
        ("uint16", 0, 0.1, False),
        ("uint8", 1, 0, True),
        ("float32", 0, 0.1, True),
    ],
)
def test_a_tolerance_covers_amounts_and_never_ids(dtype, atol, rtol, is_close):
    assert close(np.array([200], dtype), np.array([201], dtype), atol, rtol) == is_close


@pytest.mark.parametrize(
    ("want", "got", "loss"),
    [
        ([True] * 4, [True, True, True, False], 0.25),
        ([50000] * 4, [50000, 50000, 50001, 50001], 0.5),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), 0.5),
        ([1.0] * 1000, [1.0] * 999 + [np.nan], np.inf),
        (np.uint8([100, 100]), np.uint8([101, 99]), 0.01),
    ],
)
def test_the_loss_of_labels_is_the_share_that_changes(want, got, loss):
    assert difference_of(np.array(want), np.array(got)).loss == pytest.approx(loss)


@pytest.mark.parametrize(
    ("want", "got", "flips", "peak"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], 0, 0),
        ([1, 2, np.nan], [1, 2, 0], 1, 0),
        ([1, np.inf], [1, -np.inf], 1, 0),
        ([2, -3e38], [2.5, -3e38], 0, 0.25),
        ([2, -3e38], [2, 0], 1, 0),
        ([1e-20, 2e-20], [1e-20, 3e-20], 0, 0.5),
    ],
)
def test_special_values_neither_hide_an_error_nor_make_one(want, got, flips, peak):
    difference = difference_of(np.array(want, "f4"), np.array(got, "f4"))
    assert (difference.flips, difference.peak) == (flips, pytest.approx(peak))
