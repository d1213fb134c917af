"""Finds problems that a model has even with optimization disabled, such as export mistakes and wrong kernels."""
