"""From a mismatch to its culprits, its nodes and a small model that shows it."""
