"""Load, cut, edit and save ONNX graphs. Nothing here runs a model."""
