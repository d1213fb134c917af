"""Gives a session its execution provider, built in or a plugin. Like `worker.py`, this runs on Python 3.8."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

CPU = "CPUExecutionProvider"
_PLUGIN_PREFIX = "onnxruntime_ep_"


def plugins() -> dict[str, str]:
    """By the name of a provider, the installed package that has it."""
    modules = sorted(found.name for found in pkgutil.iter_modules() if found.name.startswith(_PLUGIN_PREFIX))
    return {name: module for module in modules for name in _providers_in(module)}


def attach(options: Any, name: str, provider_options: dict[str, str]) -> dict[str, Any]:
    """Returns the keywords for `InferenceSession`. A plugin goes into `options` instead, as no keyword finds it."""
    import onnxruntime as ort

    if name != CPU:
        if hasattr(ort, "preload_dlls"):  # it finds CUDA's libraries where pip has put them
            ort.preload_dlls()
        device = _plugin_device(name)
        if device:
            options.add_provider_for_devices([device], provider_options)
            return {}
    # Old releases know no provider options, so they are passed only if there are any.
    return {"providers": [(name, provider_options) if provider_options else name]}


def _providers_in(module: str) -> list[str]:
    """Nothing for a package that does not import, which must not spoil the others."""
    try:
        return list(importlib.import_module(module).get_ep_names())
    except (ImportError, OSError, AttributeError):
        return []


def _plugin_device(name: str) -> Any:
    """None if the provider is built in, or missing. The application may have registered the plugin itself."""
    import onnxruntime as ort

    device = _registered_device(name)
    if device or name in ort.get_available_providers():
        return device
    module = plugins().get(name)
    if module is None:
        return None
    _register(module)
    device = _registered_device(name)
    if device is None:
        raise RuntimeError(f"{module} finds no device on this machine")
    return device


def _registered_device(name: str) -> Any:
    import onnxruntime as ort

    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    return next((one for one in devices if one.ep_name == name and "library_path" in one.ep_metadata), None)


@functools.lru_cache(maxsize=None)  # a second registration is an error
def _register(module: str) -> None:
    import onnxruntime as ort

    if not hasattr(ort, "register_execution_provider_library"):
        raise RuntimeError(f"onnxruntime {ort.__version__} is too old for plugins such as {module}")
    ort.register_execution_provider_library(module, importlib.import_module(module).get_library_path())
