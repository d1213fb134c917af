"""Compares a converted model with its `--reference` file, locates where they diverge, and builds a fix.

The "converted" model is the file under test, and the "reference" is the file that it was made from. The fix replaces
the wrong parts of the converted model with the reference's nodes.
"""
