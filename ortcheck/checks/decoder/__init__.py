"""The check that a decoder gives the same results step by step, with its cache, as in one pass."""
