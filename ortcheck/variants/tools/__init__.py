"""Holds one module for each offline tool; `ortcheck.variants.tool` explains how to add one.

Modules whose names start with `_` are helpers, not tools.
"""
