"""Describe the machine that a check ran on, and each `--target`."""

from ortcheck.report.render import states
from ortcheck.results import RuntimeInfo, TargetRun


def host(runtime: RuntimeInfo) -> str:
    """Name the host's CPU and its features, as `AMD EPYC 7R13 (AVX2)`."""
    return f"{runtime.cpu} ({', '.join(runtime.cpu_features)})" if runtime.cpu_features else runtime.cpu or ""


def outcome(target: TargetRun) -> str:
    """Say what a target ran on, and how each optimization level did there."""
    if target.name == "web":
        machine = f"onnxruntime-web {target.version} under Node"
    else:
        cpu = f"qemu's {target.emulated_cpu}" if target.emulated_cpu else "this machine's CPU"
        machine = f"onnxruntime {target.version} on {cpu}, with {', '.join(target.cpu_features)}"
    levels = ", ".join(f"{level} {states.LABELS[state]}" for level, state in target.levels.items())
    text = f"Target {target.name} ({machine}): {levels or 'nothing could be compared'}."
    if not target.is_on_whole_model:
        text += " The whole model was loaded there, and one copy of each repeated block was run."
    return text
