"""Helpers that the patterns in `rules/fusions/` use to find and rewrite fusion sites. Nothing here runs a model."""
