"""Exports a PyTorch module to ONNX and verifies that the file's outputs match PyTorch's.

This package is the only part of ortcheck that needs PyTorch.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("ortcheck.torch needs PyTorch; install ortcheck with its `torch` extra.", name="torch")

from ortcheck.torch.api import export

__all__ = ["export"]
