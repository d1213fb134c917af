"""Compares two graphs region by region, so that an error is measured where it arises."""
