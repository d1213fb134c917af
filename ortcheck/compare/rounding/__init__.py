"""Estimates how much rounding error a correct result may have."""
