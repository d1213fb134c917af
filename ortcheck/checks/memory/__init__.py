"""Checks that graph optimization does not make the session much larger."""
