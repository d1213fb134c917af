"""Provides the samples of a check: reads the user's inputs, or generates inputs from the graph."""
