"""Finds edits to a model that avoid its faults, and checks that a fix makes nothing worse. Start at `fewest.py`."""
