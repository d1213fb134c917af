"""Find the ONNX Runtime optimization that breaks a model, and write a model that works."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortcheck.api import Report, check, session

__all__ = ["Report", "check", "session"]


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that `ortcheck --help` does not load onnx."""
    if name == "torch":
        return import_module("ortcheck.torch")
    if name not in __all__:
        raise AttributeError(f"module 'ortcheck' has no attribute {name!r}")
    return getattr(import_module("ortcheck.api"), name)
