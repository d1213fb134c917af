"""Checks one model: runs the checks, decides the verdict, and writes and verifies the fixes."""
