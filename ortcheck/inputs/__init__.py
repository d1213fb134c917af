"""Reads the user's samples, or invents some from the graph."""
