"""Runs models in child processes, under any interpreter's ONNX Runtime.

Start at `runner.Runtime`. The files with `worker` in their names run in those processes, where there is no ortcheck.
"""
