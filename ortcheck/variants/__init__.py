"""Whatever rewrites a model, behind one interface."""
