"""One model on one runtime, step by step. Start at `check.py`."""
