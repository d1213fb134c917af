"""Trace a mismatch to its cause: locate the nodes, blame an optimizer, and reduce the model to a reproducer.

`search.py` finds all faults of a model, and `fault.py` isolates a single mismatch.
"""
