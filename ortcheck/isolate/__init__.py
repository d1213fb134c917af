"""From a mismatch to a fault: locate it, blame a step, and reduce the model. Start at `search.py` and `fault.py`."""
