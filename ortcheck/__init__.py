"""Find the ONNX Runtime optimization that breaks a model, and write a model that works."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortcheck.api import check
    from ortcheck.results import Report

__all__ = ["Report", "check"]
_HOMES = {"Report": "results", "check": "api"}


def __getattr__(name: str) -> Any:
    """Lazily, so that `ortcheck --help` need not import onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ortcheck' has no attribute {name!r}")
    return getattr(import_module(f"ortcheck.{_HOMES[name]}"), name)
