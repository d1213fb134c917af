"""Decides whether a difference is a fault or rounding. `docs/judge.md` explains the method."""
