"""One check of one model on one runtime. `check.py` reads top to bottom."""
