"""When one timing beats another, and when the machine was too busy to tell."""

from ortcheck.variants.race import Timing


def test_a_gain_within_the_noise_is_none():
    slow = Timing((10, 11, 12, 10, 11))
    assert Timing((8, 9, 8, 9, 9)).beats(slow)
    assert not Timing((8, 9, 8, 9, 10.5)).beats(slow)
    assert not Timing((9.99,) * 5).beats(Timing((10,) * 5))


def test_rounds_that_differ_widely_decide_nothing_unless_one_side_wins_all():
    busy = Timing((10, 35, 12, 40, 11))
    assert busy.is_too_noisy_beside(Timing((12, 13, 12, 13, 12)))
    assert not busy.is_too_noisy_beside(Timing((2, 3, 2, 6, 2)))
    assert not Timing((12, 13, 12, 13, 12)).is_too_noisy_beside(Timing((12, 12, 13, 13, 12)))
