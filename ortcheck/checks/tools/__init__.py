"""Checks offline optimizers, such as ONNX Runtime's transformer optimizer and onnxsim."""
