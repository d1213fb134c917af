"""Checks ONNX Runtime's optimization levels, or the session options that the user ships."""
