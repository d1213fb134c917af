"""Run models in child processes, using the ONNX Runtime installed in any Python interpreter.

The entry point is `runner.Runtime`. Files with `worker` in their names run inside the worker processes, where ortcheck
itself may not be installed.
"""
