"""Checks the model's outputs against outputs recorded from the source framework (`--expected`)."""
