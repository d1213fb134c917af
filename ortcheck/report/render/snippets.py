"""Code that applies session options without ortcheck."""

import json
import re

from ortcheck.config.session_file import SessionFile
from ortcheck.results import CPU

DISABLE_KEY = "optimization.disable_specified_optimizers"
_FIRST_WITH_KEY = (1, 18)
_LEVELS = {  # as C++, C# and Python call them; Java; JavaScript
    "disable": ("ORT_DISABLE_ALL", "NO_OPT", "disabled"),
    "basic": ("ORT_ENABLE_BASIC", "BASIC_OPT", "basic"),
    "extended": ("ORT_ENABLE_EXTENDED", "EXTENDED_OPT", "extended"),
    "layout": ("ORT_ENABLE_LAYOUT", "LAYOUT_OPT", "layout"),
    "all": ("ORT_ENABLE_ALL", "ALL_OPT", "all"),
}


def snippets(session: SessionFile, model: str, library: str | None = None) -> dict[str, str]:
    """By language. JSON's escapes make a string literal in each of the four that are not Python."""
    level, java_level, js_level = _LEVELS[session.options.level]
    config, threads, path = dict(sorted(session.options.config)), session.options.threads, json.dumps(model)
    if sorted(session.options.disabled):
        config[DISABLE_KEY] = ";".join(
            sorted(session.options.disabled)
        )  # not the comma that ONNX Runtime's header names
    entries = [f"{json.dumps(key)}, {json.dumps(value)}" for key, value in config.items()]
    libraries = [json.dumps(library)] if library else []
    cpp = [
        "Ort::SessionOptions options;",
        f"options.SetGraphOptimizationLevel({level});",
        *[f"options.SetIntraOpNumThreads({threads});"] * bool(threads),
        *(f"options.AddConfigEntry({entry});" for entry in entries),
        *(f"options.RegisterCustomOpsLibrary(ORT_TSTR({name}));" for name in libraries),
        f"Ort::Session session(env, ORT_TSTR({path}), options);",
    ]
    csharp = [
        "using var options = new SessionOptions();",
        f"options.GraphOptimizationLevel = GraphOptimizationLevel.{level};",
        *[f"options.IntraOpNumThreads = {threads};"] * bool(threads),
        *(f"options.AddSessionConfigEntry({entry});" for entry in entries),
        *(f"options.RegisterCustomOpLibrary({name});" for name in libraries),
        f"using var session = new InferenceSession({path}, options);",
    ]
    java = [
        "var options = new OrtSession.SessionOptions();",
        f"options.setOptimizationLevel(OrtSession.SessionOptions.OptLevel.{java_level});",
        *[f"options.setIntraOpNumThreads({threads});"] * bool(threads),
        *(f"options.addConfigEntry({entry});" for entry in entries),
        *(f"options.registerCustomOpLibrary({name});" for name in libraries),
        f"OrtSession session = OrtEnvironment.getEnvironment().createSession({path}, options);",
    ]
    javascript = [
        *(f"// Use a build that has the custom operators of {name}." for name in libraries),
        f"const session = await ort.InferenceSession.create({path}, {{",
        f'  graphOptimizationLevel: "{js_level}",',
        *[f"  intraOpNumThreads: {threads},"] * bool(threads),
        *[f"  extra: {json.dumps(_nested(config))},"] * bool(config),
        "});",
    ]
    others = {"C++": cpp, "C#": csharp, "Java": java, "JavaScript": javascript}
    remarks = [f"// {remark}" for remark in _remarks(session)]
    return {"Python": _python(session, model, library)} | {
        name: "\n".join(remarks + lines) + "\n" for name, lines in others.items()
    }


def _python(session: SessionFile, model: str, library: str | None) -> str:
    provider = (
        (session.options.provider.name, session.options.provider.options)
        if session.options.provider.options
        else session.options.provider.name
    )
    disabled = f", disabled_optimizers={sorted(session.options.disabled)!a}" * bool(sorted(session.options.disabled))
    lines = [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.{_LEVELS[session.options.level][0]}",
        *[f"options.intra_op_num_threads = {session.options.threads}"] * bool(session.options.threads),
        *(f"options.add_session_config_entry({key!a}, {value!a})" for key, value in sorted(session.options.config)),
        *[f"options.register_custom_ops_library({library!a})"] * bool(library),
        f"session = ort.InferenceSession({model!a}, options, providers=[{provider!a}]{disabled})",
        *["session.disable_fallback()  # a fall-back would forget disabled_optimizers"] * bool(disabled),
    ]
    return "\n".join(lines) + "\n"


def _remarks(session: SessionFile) -> list[str]:
    release = tuple(map(int, re.findall(r"\d+", session.runtime or "")[:2]))
    remarks = [f"Also append the provider {json.dumps(session.options.provider.name)}."] * (
        session.options.provider.name != CPU
    )
    if sorted(session.options.disabled) and release and release < _FIRST_WITH_KEY:
        remarks.append(f"ONNX Runtime {release[0]}.{release[1]} is too old for {DISABLE_KEY} and ignores it.")
        remarks.append("Use 1.18 or later, or ship the fixed model.")
    return remarks


def _nested(config: dict[str, str]) -> dict[str, object]:
    """JavaScript takes `a.b = c` as `{a: {b: c}}`."""
    groups: dict[str, dict[str, str]] = {}
    for key, value in config.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = value
    return dict(groups)
