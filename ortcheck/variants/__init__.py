"""Defines variants, the ways to run a model: with session options, after an offline tool, or from stored outputs."""
