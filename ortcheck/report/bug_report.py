"""Write the reproducer folder of one fault, ready to attach to an upstream bug report.

The folder holds the reduced model, its inputs, a script and the issue text. It includes the user's real values only
where the fault needs them.
"""

import json
import math
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import compare_outputs, worst_output
from ortcheck.config.provider import short_name
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.report import notation, shareable
from ortcheck.report.fault_runs import FaultRuns
from ortcheck.report.render import templates
from ortcheck.report.render.snippets import languages
from ortcheck.results import OPTIMIZED_MODEL, REDUCED_MODEL, Finding, Level
from ortcheck.runtime import worker
from ortcheck.runtime.targets import WEB, Machine
from ortcheck.runtime.trial import Failure, Values

# The names that ONNX Runtime's issue form uses.
_ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64", "i686": "X86", "x86": "X86"}
_SYSTEMS = {"Darwin": "Mac"}
_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def write(folder: Path, fault: Fault, fault_runs: FaultRuns, finding: Finding) -> list[str]:
    """Write the reproducer of a fault to `folder`. Return the names of the tensors that hold the user's real values."""
    case = fault.case
    (sample,) = case.samples
    want = fault_runs.baseline.outputs(sample) or {}
    got = fault_runs.faulty.outcome.result(sample)
    names = shareable.plain_names(case.model)
    inputs = {new: case.values[old] for old, new in names.items() if old in case.values}
    outputs = {names.get(name, name): value for name, value in want.items()}
    real_values = [names.get(name, name) for name in fault.real_values or ()]

    shareable.write_model(folder / REDUCED_MODEL, case.model, names)
    if optimized := _optimized(fault_runs):
        shareable.write_model(folder / OPTIMIZED_MODEL, optimized, names)
    shareable.write_npz(folder / "inputs.npz", inputs)
    shareable.write_test_data(folder / "test_data_set_0", inputs, outputs)

    facts = _facts(fault_runs, finding)
    provider = fault_runs.candidate.options.provider
    machine = fault_runs.candidate.runtime.machine(provider.name) if provider.is_target else None
    script_name = "repro.js" if provider.name == WEB else "repro.py"
    if provider.name == WEB:
        tensors = {"inputs": _as_json(inputs), "expected": _as_json(outputs)}
        (folder / "tensors.json").write_text(json.dumps(tensors), "utf-8")
    elif machine:  # the script cannot compute the host's outputs there
        shareable.write_npz(folder / "expected.npz", outputs)
    version = machine.version if machine else fault_runs.candidate.runtime.version
    script = templates.text(
        f"{script_name}.jinja",
        **facts,
        sequences={name: len(value) for name, value in inputs.items() if isinstance(value, list)},
        outputs=list(outputs),
        most_peak=_ordinary_peak(want, got),
        tolerance=_tolerance(fault, want, got),
    )
    issue = templates.text(
        "issue.md.jinja",
        **facts,
        observed=_observed(want, got),
        operators=sorted(tags.operators(case.model.proto, fault.nodes) or case.model.operators),
        real=real_values,
        can_switch_off=fault.can_switch_off,
        listing=notation.equations(case.model, names),
        version=version,
        is_release=re.fullmatch(r"\d+\.\d+\.\d+", version),
        **_platform(machine),
    )
    (folder / script_name).write_text(script, "utf-8")
    (folder / "issue.md").write_text(issue, "utf-8")
    return real_values


def _platform(machine: Machine | None) -> dict[str, str]:
    """Describe the machine that has the fault, in the words of ONNX Runtime's issue form."""
    if machine and machine.name == WEB:
        return {"system": "Web Browser", "system_version": "Node.js", "architecture": "WASM"}
    architecture = machine.pool.greeting["machine"] if machine else platform.machine()
    emulated = f", under qemu with -cpu {machine.emulated_cpu}" if machine and machine.emulated_cpu else ""
    return {
        "system": _SYSTEMS.get(platform.system(), platform.system()),
        "system_version": _system_version() + emulated,
        "architecture": _ARCHITECTURES.get(architecture.lower(), "Other / Unknown"),
    }


def _as_json(values: Values) -> dict[str, Any]:
    """Convert tensors to the form that `repro.js` reads, with their elements as text. Other values are left out."""
    tensors = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            bits = value.view(np.uint16) if value.dtype == np.float16 else value  # JavaScript has no float16 array
            elements = [str(item) for item in (bits.astype(int) if bits.dtype == bool else bits).ravel().tolist()]
            dtype = "string" if value.dtype.kind in "OU" else value.dtype.name
            tensors[name] = {"type": dtype, "dims": value.shape, "data": elements}
    return tensors


def _optimized(fault_runs: FaultRuns) -> Model | None:
    """Return the offline tool's output, or else the optimized graph that the runtime saved. None if there is none."""
    if fault_runs.candidate.script() is None:
        is_optimized = fault_runs.candidate.level is not Level.DISABLE
        return fault_runs.faulty.outcome.graph if is_optimized or fault_runs.candidate.is_on_cpu else None
    return fault_runs.product if isinstance(fault_runs.product, Model) else None


def _facts(fault_runs: FaultRuns, finding: Finding) -> dict[str, Any]:
    """Return the template variables that `repro.py` and `issue.md` share."""
    candidate = fault_runs.candidate
    library = candidate.runtime.custom_ops
    provider = candidate.options.provider
    return {
        "finding": finding,
        "runtime": candidate.runtime,
        "library": library.name if library and _has_custom_operator(candidate.model) else None,
        "is_cpu": not provider.is_device,
        "target": provider.name if provider.is_target else None,
        "javascript_level": languages.javascript_level(finding.level),
        "javascript_config": languages.config_entries(candidate.options),
        "provider": provider,
        "provider_name": short_name(provider.name),
        "provider_setup": languages.python_setup(provider),
        "provider_item": languages.python_provider(provider),
        "level": worker.LEVELS[finding.level],
        "disabled": sorted(candidate.options.disabled),
        "config": dict(sorted(candidate.options.config)),
        "recipe": candidate.script(),
        "has_optimized": _optimized(fault_runs) is not None,
    }


def _observed(want: Values, got: Values | Failure) -> str:
    """Describe the failure, or else the output with the largest difference."""
    if isinstance(got, Failure):
        return got.summary
    output, difference = worst_output(want, got)
    return f"{output} {difference}"


def _tolerance(fault: Fault, want: Values, got: Values | Failure) -> float:
    """Choose the tolerance of `repro.py`: above rounding error, so that a fixed runtime passes, and below the fault."""
    error = math.inf if isinstance(got, Failure) else worst_output(want, got)[1].size
    above_rounding = max(fault.case.visible_error, 8 * fault.mismatch.noise)
    below_fault = error / 4 or fault.case.visible_error
    return float(f"{min(above_rounding, below_fault):.1g}")


def _ordinary_peak(want: Values, got: Values | Failure) -> float | None:
    """Return the scale of the ordinary values of an output that also has huge ones. None if no output has both.

    A tolerance relative to the huge values would hide the error from `repro.py`.
    """
    differences = () if isinstance(got, Failure) else compare_outputs(want, got).values()
    scales = [difference.scale for difference in differences if difference.overall < difference.peak]
    return float(f"{min(scales):.2g}") if scales else None


def _has_custom_operator(model: Model) -> bool:
    """Return True if the model uses an operator that needs a custom operator library."""
    functions = {walk.key(function) for function in model.proto.functions}
    operators = (node for node in walk.all_nodes(model.proto) if walk.callee(node) not in functions)
    return any(node.domain not in _BUILT_IN_DOMAINS for node in operators)


def _system_version() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.platform(terse=True)
