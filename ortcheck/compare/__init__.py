"""Decides whether a candidate run of a model gives the same results as a baseline run.

Start at `comparison.py` for the types and at `judge.py` for the algorithm.
`docs/internals/comparison.md` has the method.
"""
