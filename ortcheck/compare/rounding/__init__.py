"""Estimate the rounding error that a correct result may have."""
