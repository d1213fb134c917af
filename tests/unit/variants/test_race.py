"""When one timing beats another."""

from ortcheck.variants.race import Timing


def test_a_gain_within_the_noise_is_none():
    slow = Timing((10, 11, 12, 10, 11))
    assert Timing((8, 9, 8, 9, 9)).beats(slow)
    assert not Timing((8, 9, 8, 9, 10.5)).beats(slow)
    assert not Timing((9.99,) * 5).beats(Timing((10,) * 5))
