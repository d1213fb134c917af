"""One function for each language, which returns the lines of code that create a session.

JSON's string escapes are valid in C++, C#, Java and JavaScript, so `json.dumps` writes their string literals.
"""

import json
from typing import NamedTuple

from ortcheck.config.provider import WEBGPU, Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.results import Level
from ortcheck.runtime import worker, worker_providers

DISABLE_KEY = "optimization.disable_specified_optimizers"


class _LevelNames(NamedTuple):
    """The name of an optimization level in Java and JavaScript. The other languages use `worker.LEVELS`."""

    java: str
    javascript: str


_LEVELS = {
    Level.DISABLE: _LevelNames("NO_OPT", "disabled"),
    Level.BASIC: _LevelNames("BASIC_OPT", "basic"),
    Level.EXTENDED: _LevelNames("EXTENDED_OPT", "extended"),
    Level.LAYOUT: _LevelNames("LAYOUT_OPT", "layout"),
    Level.ALL: _LevelNames("ALL_OPT", "all"),
}


def disable_value(options: SessionOptions) -> str:
    """Return the value of the config entry `DISABLE_KEY`, which lists the optimizers to disable."""
    return ";".join(sorted(options.disabled))  # not the comma that ONNX Runtime's header names


def python(options: SessionOptions, model: str, library: str | None) -> list[str]:
    """Return the Python snippet. It disables optimizers by keyword, which older releases support too."""
    lines = [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.{worker.LEVELS[options.level]}",
    ]
    if options.threads:
        lines.append(f"options.intra_op_num_threads = {options.threads}")
    if options.inter_op_threads:
        lines.append(f"options.inter_op_num_threads = {options.inter_op_threads}")
    if options.is_parallel:
        lines.append("options.execution_mode = ort.ExecutionMode.ORT_PARALLEL")
    if not options.has_mem_pattern:
        lines.append("options.enable_mem_pattern = False")
    if not options.has_arena:
        lines.append("options.enable_cpu_mem_arena = False")
    # If a provider fails to start, the session is created again without the keyword, but with the config entries.
    for key, value in config_entries(options).items() if options.provider.is_device else sorted(options.config):
        lines.append(f"options.add_session_config_entry({key!a}, {value!a})")
    if library:
        lines.append(f"options.register_custom_ops_library({library!a})")

    lines += python_setup(options.provider)
    arguments = f"{model!a}, options"
    if options.provider.plugin:
        lines.append(f"options.add_provider_for_devices([device], {options.provider.options!a})")
    else:
        arguments += f", providers=[{python_provider(options.provider)}]"
    if options.disabled:
        arguments += f", disabled_optimizers={sorted(options.disabled)!a}"
    lines.append(f"session = ort.InferenceSession({arguments})")
    if options.disabled:
        lines.append("session.disable_fallback()  # a fall-back would forget disabled_optimizers")
    return lines


def python_setup(provider: Provider) -> list[str]:
    """Return the Python lines that load a provider once per process. For a plugin, they define `device`."""
    lines = []
    if provider.uses_cuda:
        lines += ['if hasattr(ort, "preload_dlls"):', "    ort.preload_dlls()  # the CUDA libraries that pip installed"]
    if provider.plugin:
        lines += [
            f"import {provider.plugin} as plugin",
            f"ort.register_execution_provider_library({provider.name!a}, plugin.get_library_path())  # only once",
            f"device = next(device for device in ort.get_ep_devices() if device.ep_name == {provider.name!a})",
        ]
    return lines


def python_provider(provider: Provider) -> str:
    """Return the Python literals for a built-in provider, as the items of `InferenceSession`'s `providers`."""
    return ", ".join(map(ascii, worker_providers.provider_list(provider.name, provider.options)))


def cpp(options: SessionOptions, model: str, library: str | None) -> list[str]:
    """Return the C++ snippet, for `onnxruntime_cxx_api.h`."""
    lines = [
        "Ort::SessionOptions options;",
        f"options.SetGraphOptimizationLevel({worker.LEVELS[options.level]});",
    ]
    if options.threads:
        lines.append(f"options.SetIntraOpNumThreads({options.threads});")
    if options.inter_op_threads:
        lines.append(f"options.SetInterOpNumThreads({options.inter_op_threads});")
    if options.is_parallel:
        lines.append("options.SetExecutionMode(ORT_PARALLEL);")
    if not options.has_mem_pattern:
        lines.append("options.DisableMemPattern();")
    if not options.has_arena:
        lines.append("options.DisableCpuMemArena();")
    for key, value in config_entries(options).items():
        lines.append(f"options.AddConfigEntry({json.dumps(key)}, {json.dumps(value)});")
    if library:
        lines.append(f"options.RegisterCustomOpsLibrary(ORT_TSTR({json.dumps(library)}));")
    lines.append(f"Ort::Session session(env, ORT_TSTR({json.dumps(model)}), options);")
    return lines


def csharp(options: SessionOptions, model: str, library: str | None) -> list[str]:
    """Return the C# snippet, for `Microsoft.ML.OnnxRuntime`."""
    lines = [
        "using var options = new SessionOptions();",
        f"options.GraphOptimizationLevel = GraphOptimizationLevel.{worker.LEVELS[options.level]};",
    ]
    if options.threads:
        lines.append(f"options.IntraOpNumThreads = {options.threads};")
    if options.inter_op_threads:
        lines.append(f"options.InterOpNumThreads = {options.inter_op_threads};")
    if options.is_parallel:
        lines.append("options.ExecutionMode = ExecutionMode.ORT_PARALLEL;")
    if not options.has_mem_pattern:
        lines.append("options.EnableMemoryPattern = false;")
    if not options.has_arena:
        lines.append("options.EnableCpuMemArena = false;")
    for key, value in config_entries(options).items():
        lines.append(f"options.AddSessionConfigEntry({json.dumps(key)}, {json.dumps(value)});")
    if library:
        lines.append(f"options.RegisterCustomOpLibrary({json.dumps(library)});")
    lines.append(f"using var session = new InferenceSession({json.dumps(model)}, options);")
    return lines


def java(options: SessionOptions, model: str, library: str | None) -> list[str]:
    """Return the Java snippet, for `ai.onnxruntime`."""
    lines = [
        "var options = new OrtSession.SessionOptions();",
        f"options.setOptimizationLevel(OrtSession.SessionOptions.OptLevel.{_LEVELS[options.level].java});",
    ]
    if options.threads:
        lines.append(f"options.setIntraOpNumThreads({options.threads});")
    if options.inter_op_threads:
        lines.append(f"options.setInterOpNumThreads({options.inter_op_threads});")
    if options.is_parallel:
        lines.append("options.setExecutionMode(OrtSession.SessionOptions.ExecutionMode.PARALLEL);")
    if not options.has_mem_pattern:
        lines.append("options.setMemoryPatternOptimization(false);")
    if not options.has_arena:
        lines.append("options.setCPUArenaAllocator(false);")
    for key, value in config_entries(options).items():
        lines.append(f"options.addConfigEntry({json.dumps(key)}, {json.dumps(value)});")
    if library:
        lines.append(f"options.registerCustomOpLibrary({json.dumps(library)});")
    lines.append(f"OrtSession session = OrtEnvironment.getEnvironment().createSession({json.dumps(model)}, options);")
    return lines


def javascript(options: SessionOptions, model: str, library: str | None) -> list[str]:
    """Return the JavaScript snippet, for onnxruntime-web and onnxruntime-node. They cannot load a `library`."""
    lines = ['import * as ort from "onnxruntime-web/webgpu";'] if options.provider.name == WEBGPU else []
    if config_entries(options):
        lines.append("// onnxruntime-node ignores `extra` before 1.21; there, ship the fixed model.")
    if library:
        lines.append(f"// Use a build that has the custom operators of {json.dumps(library)}.")
    lines.append(f"const session = await ort.InferenceSession.create({json.dumps(model)}, {{")
    lines.append(f'  graphOptimizationLevel: "{_LEVELS[options.level].javascript}",')
    if options.provider.name == WEBGPU:
        provider: dict[str, object] = {"name": "webgpu"}
        if options.provider.nodes_on_cpu:
            provider["forceCpuNodeNames"] = options.provider.nodes_on_cpu
        lines.append(f"  executionProviders: [{json.dumps(provider)}],")
    if options.threads:
        lines.append(f"  intraOpNumThreads: {options.threads},")
    if options.inter_op_threads:
        lines.append(f"  interOpNumThreads: {options.inter_op_threads},")
    if options.is_parallel:
        lines.append('  executionMode: "parallel",')
    if not options.has_mem_pattern:
        lines.append("  enableMemPattern: false,")
    if not options.has_arena:
        lines.append("  enableCpuMemArena: false,")
    if config := config_entries(options):
        lines.append(f"  extra: {json.dumps(_nested(config))},")
    lines.append("});")
    return lines


def config_entries(options: SessionOptions) -> dict[str, str]:
    """Return the session config entries, including the entry that disables optimizers."""
    config = dict(sorted(options.config))
    if options.disabled:
        config[DISABLE_KEY] = disable_value(options)
    return config


def javascript_level(level: Level) -> str:
    """Return the name of an optimization level in JavaScript."""
    return _LEVELS[level].javascript


def _nested(config: dict[str, str]) -> dict[str, dict[str, str]]:
    """Convert config entries from `a.b = c` to the `{a: {b: c}}` form that JavaScript takes."""
    groups: dict[str, dict[str, str]] = {}
    for key, value in config.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = value
    return groups
