"""Measure how far two results are apart, and define the limits that they are held to."""
