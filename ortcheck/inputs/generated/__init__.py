"""Generates model inputs from the graph alone, without any data from the user."""
