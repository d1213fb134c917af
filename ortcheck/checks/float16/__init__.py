"""Checks a model in float16, finds the nodes that must stay in float32, and builds a mixed-precision fix."""
