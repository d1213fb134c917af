"""Checks ONNX Runtime's graph optimization levels, or the session options that the user ships."""
