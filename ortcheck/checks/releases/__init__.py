"""Compares a model's results on one release of ONNX Runtime with its results on the next."""
