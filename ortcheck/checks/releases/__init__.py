"""Compares one release of ONNX Runtime with the next."""
