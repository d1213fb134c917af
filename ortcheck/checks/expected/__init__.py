"""Checks the outputs against those of the source framework."""
