"""Finds the fastest session options with which a model still gives the right results (`ortcheck tune`)."""
