"""Configure a session's execution provider, whether built in or a plugin. This must run on Python 3.8."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

CPU = "CPUExecutionProvider"
_PLUGIN_PREFIXES = ("onnxruntime_ep_", "onnxruntime_qnn")
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"


def plugins() -> dict[str, str]:
    """Map the name of each plugin execution provider to the installed package that provides it."""
    modules = sorted(found.name for found in pkgutil.iter_modules() if found.name.startswith(_PLUGIN_PREFIXES))
    packages = {}
    for module in modules:
        for name in _providers_in(module):
            packages[name] = module
    return packages


def attach(options: Any, name: str, provider_options: dict[str, str]) -> dict[str, Any]:
    """Return the `InferenceSession` keyword arguments that select the execution provider `name`.

    No keyword can select a plugin, so a plugin is added to the session `options` instead, and the result is empty.
    """
    import onnxruntime as ort

    if name != CPU:
        if hasattr(ort, "preload_dlls"):  # loads the CUDA libraries that pip installed
            ort.preload_dlls()
        device = _plugin_device(name)
        if device:
            options.add_provider_for_devices([device], provider_options)
            return {}
    return {"providers": provider_list(name, provider_options)}


def provider_list(name: str, provider_options: dict[str, str]) -> list[Any]:
    """Return the `providers` argument for a built-in provider. TensorRT leaves the nodes that it lacks to CUDA."""
    # Old releases do not accept provider options, so pass them only if there are any.
    providers: list[Any] = [(name, provider_options) if provider_options else name]
    if name == _TENSORRT:
        device = {key: value for key, value in provider_options.items() if key == "device_id"}
        providers.append((_CUDA, device))
    return providers


def _providers_in(module: str) -> list[str]:
    """Return the provider names in a plugin package, or an empty list if the package is broken."""
    try:
        return list(importlib.import_module(module).get_ep_names())
    except (ImportError, OSError, AttributeError):
        return []


def _plugin_device(name: str) -> Any:
    """Return the first device of a plugin provider, registering the plugin unless the application already has.

    Returns None if the provider is built in or not installed.
    """
    import onnxruntime as ort

    device = _registered_device(name)
    if device or name in ort.get_available_providers():
        return device
    module = plugins().get(name)
    if module is None:
        return None
    _register(name, module)
    device = _registered_device(name)
    if device is None:
        raise RuntimeError(f"{module} finds no device on this machine")
    return device


def _registered_device(name: str) -> Any:
    """Return the first device of an already registered plugin provider, or None if there is none."""
    import onnxruntime as ort

    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    for device in devices:
        if device.ep_name == name and "library_path" in device.ep_metadata:
            return device
    return None


@functools.lru_cache(maxsize=None)  # a second registration is an error
def _register(name: str, module: str) -> None:
    import onnxruntime as ort

    if not hasattr(ort, "register_execution_provider_library"):
        raise RuntimeError(f"onnxruntime {ort.__version__} is too old for plugins such as {module}")
    ort.register_execution_provider_library(name, importlib.import_module(module).get_library_path())
