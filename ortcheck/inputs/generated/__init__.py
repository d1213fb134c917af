"""Generate inputs from the graph alone."""
