"""Checks the offline optimizers."""
