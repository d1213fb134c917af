"""Edits that cure a model, and the proof that they do."""
