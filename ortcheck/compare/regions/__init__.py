"""Compare two graphs region by region, so that a fault is measured where it arises."""
