"""From faults to fixes: edits, the search for the fewest, and the one proof. Start at `repair.py`."""
