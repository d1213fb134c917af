"""Measures the difference between two results, and defines the limits on that difference."""
