"""Exports a PyTorch module to an ONNX file that is proved to match it. The only part of ortcheck that needs torch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("ortcheck.torch needs PyTorch; install ortcheck with its `torch` extra.", name="torch")

from ortcheck.torch.api import export

__all__ = ["export"]
