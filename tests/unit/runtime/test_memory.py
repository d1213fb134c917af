"""Trials share the memory."""

import threading

import pytest
from models import HEALTHY, write

from ortcheck.runtime import memory


@pytest.mark.parametrize(("free", "side_by_side"), [(1 << 30, True), (300, False)])
def test_trials_wait_for_each_other_where_memory_is_short(monkeypatch, free, side_by_side):
    monkeypatch.setattr(memory, "_available", lambda: free)
    budget = memory.MemoryBudget()
    path = write(HEALTHY)
    entered = threading.Event()

    def second_trial():
        with budget.room_for(path):
            entered.set()

    with budget.room_for(path):
        threading.Thread(target=second_trial).start()
        assert entered.wait(30 if side_by_side else 0.5) == side_by_side
    assert entered.wait(30)
