"""Runs models in child processes, under any interpreter's ONNX Runtime."""
