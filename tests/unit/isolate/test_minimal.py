from hypothesis import given
from hypothesis import strategies as st

from ortcheck.isolate.blame import fewest_steps
from ortcheck.isolate.minimal import first, minimal

ITEMS = list(range(24))
subsets = st.frozensets(st.sampled_from(ITEMS), min_size=1, max_size=4)


@given(st.integers(0, 24), st.functions(like=lambda part: None, returns=st.booleans(), pure=True))
def test_minimal_under_any_predicate(size, coin):
    def holds(part):
        return part == ITEMS[:size] or coin(tuple(part))

    found = minimal(ITEMS[:size], holds)
    assert holds(found)
    assert not any(holds([other for other in found if other != item]) for item in found)


@given(subsets)
def test_minimal_finds_exactly_what_is_needed(needed):
    assert minimal(ITEMS, lambda part: needed <= set(part)) == sorted(needed)


@given(st.integers(1, 500), st.functions(like=lambda number: None, returns=st.booleans(), pure=True))
def test_first_finds_a_boundary_under_any_predicate(count, coin):
    def holds(number):
        return number == count or (number > 0 and coin(number))

    found = first(count, holds)
    assert holds(found)
    assert not holds(found - 1)


@given(st.lists(subsets, max_size=4))
def test_blame_names_a_minimal_repair_and_prefers_the_last_single_one(ways):
    steps = [f"{number:02}" for number in ITEMS]

    def repairs(without):
        return any(way <= set(map(int, without)) for way in ways)

    found = fewest_steps([steps[:5], steps], repairs)
    assert bool(found) == bool(ways)
    assert not found or (repairs(found) and not any(repairs(set(found) - {step}) for step in found))
    if singles := [step for step in steps if repairs([step])]:
        assert fewest_steps([steps], repairs) == singles[-1:]


def test_blame_finds_a_repair_that_leaving_out_everything_would_hide():
    assert fewest_steps([["a", "b", "c"]], lambda without: without == ["b"]) == ["b"]


def test_blame_names_no_step_for_what_needs_no_repair():
    assert fewest_steps([["a", "b"]], lambda without: True) == []
