"""Compares a converted file with the reference that it was made from, finds where they part, and grafts a fix."""
