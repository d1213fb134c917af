"""Defines the user's settings, and reads the files that store them.

Users keep these files, so every later release must still be able to read them.
"""
